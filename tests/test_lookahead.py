"""A mistake in a later stage is found before the first one trains."""

import sys

import pytest
import transformers
from common import metrics, save_random_model, train

from support.errors import UserError

BRIEF = ["stages.warm.steps=1", "stages.rl.steps=1", "stages.rl.capo.mode=off", "data.test=null"]
MISTAKES = {
    "fused MLPs": (["model={phi3}", "stages.rl.capo.mode=units"], "set capo.mode=layers"),
    "fused MLPs, at random": (["model={phi3}", "stages.rl.capo.mode=random"], "set capo.mode=layers"),
    "a window": (["model={gemma3_text}", "stages.rl.engine=tree"], "set engine=hf"),
    "no reference": (["stages.rl.reference={absent}"], "cannot load model"),
    "another tokenizer": (["stages.rl.reference={llama}"], "has another tokenizer"),
    "no routing": (["stages.rl.capo.mode=layers", "stages.rl.capo.file={absent}"], "check capo.file"),
    "no episodes": (["stages.rl.kind=sft", "stages.rl.demonstrations.file={absent}"], "check demonstrations"),
    "no judge": (["stages.rl.reward=judge"], "set roles.judge"),
    "no wandb": (["stages.rl.wandb=project"], "this needs wandb"),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    found = {name: save_random_model(folder / name, name) for name in ("phi3", "gemma3_text", "llama")}
    words = transformers.AutoTokenizer.from_pretrained(found["llama"])
    words.add_tokens(["<another>"])
    words.save_pretrained(found["llama"])
    return found | {"absent": folder / "absent"}


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_later_stages_mistake_is_refused_before_any_step(name, flags, paths, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    settings, fix = MISTAKES[name]
    settings = [setting.format(**paths) for setting in settings]
    with pytest.raises(UserError, match=f"^stage rl: .*{fix}"):
        train("smoke", f"out={tmp_path}", *BRIEF, *settings, *flags)
    assert not (tmp_path / "warm").exists()


def test_a_refused_run_starts_once_it_is_corrected(paths, tmp_path):
    with pytest.raises(UserError, match=r"^stage rl: cannot load model"):
        train("smoke", f"out={tmp_path}", *BRIEF, f"stages.rl.model={paths['absent']}")
    train("smoke", f"out={tmp_path}", *BRIEF)
    assert [row["stage"] for row in metrics(tmp_path)] == ["warm", "rl"]


def test_a_stage_may_name_what_an_earlier_one_will_write(tmp_path):
    later = ["kind=sft", f"model={tmp_path}/warm/model", f"demonstrations.file={tmp_path}/warm/episodes"]
    train("smoke", f"out={tmp_path}", *BRIEF, *(f"stages.rl.{setting}" for setting in later))
    assert [row["stage"] for row in metrics(tmp_path)] == ["warm", "rl"]


def test_a_finished_stage_no_longer_needs_the_model_that_it_started_from(tmp_path):
    start = tmp_path / "start"
    settings = [f"out={tmp_path / 'run'}", f"model={save_random_model(start)}", *BRIEF]
    train("smoke", *settings, "stages.rl=null")
    start.rename(tmp_path / "moved")
    train("smoke", *settings, "--resume")
    assert [row["stage"] for row in metrics(tmp_path / "run")] == ["warm", "rl"]


def test_a_model_that_the_harness_may_never_ask_for_gets_a_warning(paths, tmp_path, capsys):
    train("smoke", f"out={tmp_path}", *BRIEF, f"stages.rl.roles.reporter.model={paths['absent']}")
    assert "stage rl will fail if it uses roles.reporter.model: cannot load" in capsys.readouterr().err
    assert [row["stage"] for row in metrics(tmp_path)] == ["warm", "rl"]


@pytest.mark.parametrize("key", ["encoder", "reranker"])
def test_a_later_retrievers_model_gets_a_warning(key, paths, capsys):
    settings = ["stages.rl.retriever.kind=dense", f"stages.rl.retriever.encoder={paths['llama']}"]
    train("smoke", "--dry-run", *settings, f"stages.rl.retriever.{key}={paths['absent']}")
    assert f"stage rl will fail if it uses retriever.{key}" in capsys.readouterr().err


def test_a_dry_run_of_a_stage_that_starts_from_itself_ends(tmp_path):
    with pytest.raises(UserError, match="train that stage first"):
        train("smoke", f"out={tmp_path}", "stages.warm=null", "stages.rl.model=stage:rl", "--dry-run")
