"""What a release stored still opens once settings are added and formats move on."""

import json
import shutil

import pytest
from common import HOME, call_main, make_config, metrics, train

from nanocapo import ask
from nanocapo.errors import UserError
from nanocapo.records import Call, Episode, read_episodes, write_episodes
from nanocapo.run import folders
from nanocapo.storage import read_json, write_rows


def test_a_new_key_keeps_the_task_cache_and_a_changed_one_does_not(tmp_path):
    config = make_config()

    class Later(type(config)):
        added: int = 7

    later = Later(**config.model_dump())
    assert folders.task_cache(tmp_path, later) == folders.task_cache(tmp_path, config)
    assert folders.task_cache(tmp_path, make_config(seed=1)) != folders.task_cache(tmp_path, config)


def test_a_stage_that_has_trained_finds_its_task_cache_under_any_name(tmp_path):
    (tmp_path / "cache-0123abcd").mkdir()
    assert folders.task_cache(tmp_path, make_config()).name != "cache-0123abcd"
    (tmp_path / "checkpoints/step-000001").mkdir(parents=True)
    assert folders.task_cache(tmp_path, make_config()).name == "cache-0123abcd"


def test_a_newer_format_is_refused(tmp_path):
    write_rows(tmp_path / "new.jsonl", [{}], version=3)
    with pytest.raises(UserError, match="format version 3, not 2; upgrade nanocapo"):
        read_episodes(tmp_path / "new.jsonl")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run that release ec4c51d stopped after step 2, and the metrics and scores that it went on to."""
    shutil.copytree(HOME / "tests/stored/run", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_stored_run_resumes_as_its_own_release_would(stored):
    unset = "retriever={pooling: null, max_tokens: null}"  # as in the config that its user wrote
    train("run/config.yaml", "stages.rl.steps=4", unset, "--resume")
    expected = [json.loads(line) for line in (stored / "metrics-of-4-steps.jsonl").open()]
    assert len(metrics(stored / "run")) == len(expected) == 6
    for found, row in zip(metrics(stored / "run"), expected):
        assert found["stage"] == row.pop("stage")
        assert {name: found[name] for name in row} == pytest.approx(row, rel=1e-3, abs=1e-6)


def test_a_stored_runs_episodes_routing_and_model_open(stored, capsys):
    assert len(read_episodes("run/rl/episodes")) == 8
    train(
        "run/config.yaml",
        "out=new",
        "stages.rl.capo.file=run/rl/routing.json",
        "--from-stage=rl",
        "--from-run=run",
    )
    assert read_json(stored / "new/rl/routing.json") == read_json(stored / "run/rl/routing.json")
    call_main(ask, "run", "Who?")
    assert "answer" in capsys.readouterr().out


def test_notes_that_json_cannot_hold_are_named_as_the_cause(tmp_path):
    episode = Episode("q", "who?", notes={"seen": {"a", "b"}})
    with pytest.raises(UserError, match=r"type set .* env\.notes"):
        write_episodes(tmp_path / "episodes.jsonl", [episode])


def test_a_last_episode_needs_no_newline_but_must_be_whole(tmp_path):
    file = tmp_path / "episodes.jsonl"
    write_episodes(file, [Episode("a", "?"), Episode("b", "?")])
    file.write_text(file.read_text().rstrip())
    assert [episode.task_id for episode in read_episodes(file)] == ["a", "b"]
    file.write_text(file.read_text()[:-9])
    with pytest.raises(UserError, match=":2 is damaged"):
        read_episodes(file)


def test_an_episodes_file_grows_with_its_turns_and_not_their_square(tmp_path):
    def stored_bytes(turns):
        episode = Episode("1", "?")
        for turn in range(turns):
            messages = [{"role": "user", "content": f"{n}" * 200} for n in range(10, 11 + turn)]
            ids = [*range(1000, 1100 + 100 * turn), 7]  # a template may rewrite its end
            episode.calls.append(Call("agent", "agent", turn - 1 if turn else None, messages, prompt_ids=ids))
        write_episodes(tmp_path / "episodes.jsonl", [episode])
        assert read_episodes(tmp_path) == [episode]
        return (tmp_path / "episodes.jsonl").stat().st_size

    assert stored_bytes(30) < 10 * stored_bytes(3)
