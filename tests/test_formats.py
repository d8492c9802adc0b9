"""What a release stored still opens once settings are added and formats move on."""

import shutil

import pytest
import yaml
from common import call_main, make_config, train

from nanocapo import eval as eval_script
from nanocapo.errors import UserError
from nanocapo.records import Episode, read_episodes, write_episodes
from nanocapo.run import folders
from nanocapo.storage import digest, read_json, read_rows, write_json, write_rows


@pytest.mark.parametrize(
    "path",
    [
        ("data", "chunk_words"),
        ("budget", "observation"),
        ("retriever", "retries"),
        ("roles", "agent", "timeout"),
    ],
)
def test_an_evaluation_stored_before_a_key_was_added_reopens(smoke_run, tmp_path, path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    folder = (run / "rl/eval").rename(run / "rl/eval-0123abcd")
    section = stored = read_json(folder / "generation.json")
    for key in path[:-1]:
        section = section[key]
    del section[path[-1]]
    write_json(folder / "generation.json", stored)
    rows = [row | {"prediction": "stored"} for row in read_rows(folder / "predictions.jsonl")]
    write_rows(folder / "predictions.jsonl", rows)

    call_main(eval_script, "--config=smoke", f"out={run}")
    assert list(run.glob("rl/eval*")) == [folder]
    assert {row["prediction"] for row in read_rows(folder / "scores.jsonl")} == {"stored"}
    with pytest.raises(UserError, match="other settings"):
        call_main(eval_script, "--config=smoke", f"out={run}", "budget.observation=9", "--out", folder)


def test_a_new_key_keeps_the_task_cache_and_a_changed_one_does_not(tmp_path):
    config = make_config()

    class Later(type(config)):
        added: int = 7

    later = Later(**config.model_dump())
    assert folders.task_cache(tmp_path, later) == folders.task_cache(tmp_path, config)
    assert folders.task_cache(tmp_path, make_config(seed=1)) != folders.task_cache(tmp_path, config)


def test_a_resume_finds_the_task_cache_of_the_first_release(smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    saved = yaml.safe_load((run / "config.yaml").read_text())
    del saved["stages"]["rl"]["budget"]["observation"]  # as if it had been added since
    (run / "config.yaml").write_text(yaml.safe_dump(saved, sort_keys=False))
    spelled = {key: value for key, value in saved["stages"]["rl"].items() if key not in folders.MAY_CHANGE}
    write_json(run / f"rl/cache-{digest(spelled)[:8]}/work.json", {"value": 1})

    train("smoke", f"out={run}", "--resume")
    config = folders.load_stages(run / "config.yaml")["rl"]
    assert read_json(folders.task_cache(run / "rl", config) / "work.json") == {"value": 1}


def test_one_format_moves_on_alone(tmp_path, monkeypatch):
    write_episodes(tmp_path / "old.jsonl", [Episode("q", "who?")])
    monkeypatch.setattr(
        formats.EPISODES, "upgrades", (lambda row: row | {"question": row["question"].upper()},)
    )
    write_episodes(tmp_path / "new.jsonl", [Episode("q", "why?")])
    write_rows(tmp_path / "metrics", [{"step": 1}])
    assert [episode.question for episode in read_episodes(tmp_path)] == ["why?", "WHO?"]
    assert (tmp_path / "metrics").read_text() == '{"version": 1, "step": 1}\n'

    monkeypatch.undo()
    with pytest.raises(UserError, match="format version 2, not 1; upgrade nanocapo"):
        read_episodes(tmp_path / "new.jsonl")


def test_notes_that_json_cannot_hold_are_named_as_the_cause(tmp_path):
    episode = Episode("q", "who?", notes={"seen": {"a", "b"}})
    with pytest.raises(UserError, match=r"type set .* env\.notes"):
        write_episodes(tmp_path / "episodes.jsonl", [episode])
