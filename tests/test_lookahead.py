"""A mistake in a later stage is found before the first one trains."""

import sys
from unittest.mock import Mock

import pytest
import transformers
from common import LOT, metrics, save_random_model, train

from nanocapo import model as loading
from nanocapo.errors import UserError

BRIEF = ["stages.warm.steps=1", "stages.rl.steps=1", "stages.rl.capo.mode=off", "data.test=null"]
BRIEF += [f"stages.rl.reward={LOT}"]
MISTAKES = {
    "fused MLPs": (["model={phi3}", "stages.rl.capo.mode=units"], "set capo.mode=layers"),
    "fused MLPs, at random": (["model={phi3}", "stages.rl.capo.mode=random"], "set capo.mode=layers"),
    "a window": (["model={gemma3_text}", "stages.rl.engine=tree"], "set engine=hf"),
    "a reference's window": (["stages.rl.reference={gemma3_text}", "stages.rl.engine=tree"], "set engine=hf"),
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


@pytest.mark.parametrize("key", ["model", "reference"])
def test_a_model_that_is_not_there_stops_a_run_before_anything_is_set_aside(key, paths, tmp_path):
    train("smoke", f"out={tmp_path}", *BRIEF)
    again = ["smoke", f"out={tmp_path}", *BRIEF, f"stages.rl.{key}={paths['absent']}", "--from-stage=warm"]
    train(*again, "--dry-run")
    with pytest.raises(UserError, match=r"^stage rl: cannot load model"):
        train(*again)
    assert (tmp_path / "rl/model").is_dir() and not (tmp_path / "replaced.1").exists()


def test_a_reused_stage_counts_as_it_was_trained_and_a_redone_one_as_it_will_be(paths, tmp_path):
    train("smoke", f"out={tmp_path}", *BRIEF, f"model={paths['phi3']}", "stages.rl=null")
    units = ["smoke", f"out={tmp_path}", *BRIEF, "stages.rl.capo.mode=units", "--dry-run"]
    train(*units, "--from-stage=warm")
    with pytest.raises(UserError, match=r"set capo\.mode=layers"):
        train(*units, "--from-stage=rl")


def test_an_unused_adapter_is_not_merged(tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text("{}")
    monkeypatch.setattr(loading, "_merged_adapter", merge := Mock())
    train("smoke", f"roles.reporter.model={tmp_path}", "--dry-run")
    merge.assert_not_called()


def test_a_models_invalid_config_is_named_in_one_line(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "hidden_size": 32, "num_attention_heads": 5}'
    )
    with pytest.raises(UserError, match=r"^cannot load model .*multiple.*correct its config\.json$"):
        loading.load_config(str(tmp_path))


def test_a_stage_may_name_what_an_earlier_one_will_write(tmp_path):
    later = ["kind=sft", f"model={tmp_path}/warm/model", f"demonstrations.file={tmp_path}/warm/episodes"]
    train("smoke", f"out={tmp_path}", *BRIEF, *(f"stages.rl.{setting}" for setting in later))
    assert [row["stage"] for row in metrics(tmp_path)] == ["warm", "rl"]


@pytest.mark.parametrize("flag", ["--resume", "--from-stage=rl"])
def test_a_finished_stage_no_longer_needs_what_it_started_from(flag, tmp_path):
    start = tmp_path / "start"
    train("smoke", f"out={start}", *BRIEF, "stages.rl=null")
    settings = [f"out={tmp_path / 'run'}", *BRIEF, f"model={start}/warm/model"]
    settings.append(f"stages.warm.demonstrations.file={start}/warm/episodes")
    train("smoke", *settings, "stages.rl=null")
    start.rename(tmp_path / "moved")
    train("smoke", *settings, flag, "--dry-run")
    train("smoke", *settings, flag)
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
