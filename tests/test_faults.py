"""Kills, full disks, failing services and collapses."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
import torch.distributed.checkpoint.filesystem as checkpoint_files
from common import command, metrics, same_weights, train
from servers import openai_mock

from runtime import Runtime
from support.errors import ServiceError, UserError
from support.records import read_episodes
from support.run import folders
from support.run.monitor import collapses

KILLS = int(os.environ.get("KILLS", 3))


def start(run):
    """The smoke run as a process, once its imports are over."""
    arguments = command("train.py", "--config=smoke", f"out={run}", "--resume")
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    )
    process.stdout.readline()
    return process


def wait_for(process, run, pattern):
    while process.poll() is None and not any(run.glob(pattern)):
        time.sleep(0.001)


def assert_same_run(run, unbroken):
    assert metrics(run) == metrics(unbroken)
    for stage in ("warm", "rl"):
        assert same_weights(run / stage / "model", unbroken / stage / "model")
        for folder in ("episodes", "eval/episodes"):
            assert read_episodes(run / stage / folder) == read_episodes(unbroken / stage / folder)


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_run_killed_at_any_moment_resumes_bit_for_bit(smoke_run, tmp_path, seed):
    """Each kill comes soon after a landmark: mid-save, between stages, or at a random time within one."""
    landmarks = [("warm/checkpoints/.partial", 0.02), ("warm/model", 0.3), ("rl/episodes/*1.jsonl", 1.0)]
    landmarks += [("config.yaml", 3.0), ("rl/checkpoints/.partial", 0.02), ("rl/.model.partial", 0.05)]
    pattern, within = landmarks[seed % len(landmarks)]
    with start(tmp_path) as process:
        wait_for(process, tmp_path, pattern)
        time.sleep(random.Random(seed).uniform(0, within))
        process.kill()
    train("smoke", f"out={tmp_path}", "--resume")
    assert_same_run(tmp_path, smoke_run)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(smoke_run, tmp_path, number):
    with start(tmp_path) as process:
        wait_for(process, tmp_path, "warm/episodes/*.jsonl")
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode == 128 + number and "--resume" in errors and "Traceback" not in errors
    assert (tmp_path / f"warm/checkpoints/step-{len(metrics(tmp_path)):06d}").exists()
    train("smoke", f"out={tmp_path}", "--resume")
    assert_same_run(tmp_path, smoke_run)


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("failing", [(shutil, "copytree"), (folders, "write_rows"), (folders, "write_text")])
def test_a_half_copied_run_is_not_taken_for_a_new_one(smoke_run, tmp_path, monkeypatch, failing):
    branch = [f"out={tmp_path}", "--from-stage=rl", f"--from-run={smoke_run}"]
    with monkeypatch.context() as patch, pytest.raises((OSError, UserError), match="No space left"):
        patch.setattr(*failing, full_disk)
        train("smoke", *branch)
    with pytest.raises(UserError, match="repeat the --from-run command"):
        train("smoke", f"out={tmp_path}", "--resume")
    train("smoke", *branch)
    assert_same_run(tmp_path, smoke_run)


def test_a_stop_while_a_stage_is_set_aside_loses_nothing(smoke_run, tmp_path, monkeypatch):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises((OSError, UserError), match="No space left"):
        patch.setattr(folders, "write_rows", full_disk)
        train("smoke", f"out={run}", "--from-stage=rl")
    train("smoke", f"out={run}", "--resume")
    assert_same_run(run, smoke_run)
    assert_same_run(run / "replaced.1", smoke_run)


@pytest.fixture
def rl(warm_model, tmp_path):
    """One RL stage over six questions, two a step."""
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"Who is {n}?,{n}\n" for n in range(6)))
    (tmp_path / "c.txt").write_text("Who is who.")
    (tmp_path / "rl.yaml").write_text(
        f"model: {warm_model}\ndata: {{train: {tmp_path}/q.csv, corpus: {tmp_path}/c.txt}}\nbatch_size: 2\n"
        "harness: {actions: [delegate, finish], researcher: lookup, turns: 2}\nbudget: {reply: 16}\n"
        "loss: {entropy: 0.01}\ncapo: {mode: random}\noptim: {lr: 1e-4}\n"
    )
    return lambda run, *arguments: train(tmp_path / "rl.yaml", f"out={tmp_path / run}", *arguments)


@pytest.mark.parametrize("first", [2, 3])
def test_pitfall_21_a_resume_inside_or_between_epochs(rl, tmp_path, first):
    rl("straight", "steps=6")
    rl("broken", f"steps={first}")
    rl("broken", "steps=6", "--resume")
    assert same_weights(tmp_path / "straight/rl/model", tmp_path / "broken/rl/model")
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "straight")


def test_pitfall_22_a_full_disk_leaves_the_last_checkpoint(rl, tmp_path, monkeypatch):
    rl("straight", "steps=2")
    rl("run", "steps=1")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(checkpoint_files, "_write_item", full_disk)
        rl("run", "steps=2", "--resume")
    assert [path.name for path in (tmp_path / "run/rl/checkpoints").iterdir()] == ["step-000001"]
    rl("run", "steps=2", "--resume")
    assert same_weights(tmp_path / "straight/rl/model", tmp_path / "run/rl/model")


def test_pitfall_24_nothing_is_overwritten(rl, tmp_path):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("[!.]*") if path.is_file()}

    rl("run", "steps=1")
    before = files()
    with pytest.raises(UserError, match="is not empty"):
        rl("run", "steps=1")
    with pytest.raises(UserError, match=r"was trained with model=.*, not tiny"):
        rl("run", "steps=2", "model=tiny", "--resume")
    assert files() == before


def test_with_a_fifth_of_requests_failing_no_failure_becomes_a_reward(rl, tmp_path, monkeypatch):
    requests, search = itertools.count(), Runtime.search

    def flaky_search(self, queries):
        if next(requests) % 5 == 1:
            raise ServiceError("the retriever is down")
        search(self, queries)

    monkeypatch.setattr(Runtime, "search", flaky_search)
    monkeypatch.setenv("SECRET", "sk-very-secret")
    with openai_mock(*["1", "1", "1", "1", 500] * 100) as mock:
        role = f"roles.researcher={{url: '{mock.url}', model: m, retries: 0, api_key_env: SECRET}}"
        rl("run", "steps=6", "harness.researcher=read", role, "max_void_rate=0.8")
    episodes = read_episodes(tmp_path / "run/rl/episodes")
    void = [episode for episode in episodes if episode.void]
    assert {"retriever" in episode.error for episode in void} == {True, False} and len(void) < len(episodes)
    assert all(e.reward is None and not any(call.advantage for call in e.calls) for e in void)
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_with_all_requests_failing_it_stops_soon_and_says_why(rl, tmp_path):
    with openai_mock(500) as mock, pytest.raises(ServiceError, match=r"episodes were lost .*HTTP 500"):
        rl(
            "run",
            "reward=judge",
            "harness=direct",
            f"roles.judge={{url: '{mock.url}', model: m, retries: 0}}",
        )
    assert len(metrics(tmp_path / "run")) <= 1


@pytest.mark.parametrize(
    ("metric", "late", "words"),
    [
        ("groups_with_variance", 0.0, "no reward variance"),
        ("entropy", 0.1, "entropy is falling"),
        ("action/malformed", 0.3, "malformed actions are rising"),
        ("sampler_gap", 0.2, "sampler gap is growing"),
    ],
)
def test_collapses_are_named(metric, late, words):
    healthy = {"groups_with_variance": 0.5, "entropy": 1.0, "sampler_gap": 0.01}
    assert collapses([healthy] * 10) == []
    [message] = collapses([healthy] * 5 + [healthy | {metric: late}] * 5)
    assert words in message
