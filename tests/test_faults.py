"""Kills, full disks, failing services and collapses."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import time
from unittest.mock import Mock

import pytest
import torch.distributed.checkpoint.filesystem as checkpoint_files
from common import command, make_config, metrics, same_weights, train
from safetensors import SafetensorError
from servers import openai_mock

from nanocapo import batcher
from nanocapo import eval as eval_script
from nanocapo.config import load_stages
from nanocapo.errors import ServiceError, UserError, run_command
from nanocapo.keys import with_keys
from nanocapo.records import read_episodes
from nanocapo.run import folders
from nanocapo.run.monitor import Monitor
from nanocapo.runtime import Runtime
from nanocapo.storage import digest, write_json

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
def test_a_resume_inside_or_between_epochs_changes_nothing(rl, tmp_path, first):
    rl("straight", "steps=6")
    rl("broken", f"steps={first}")
    rl("broken", "steps=6", "--resume")
    assert same_weights(tmp_path / "straight/rl/model", tmp_path / "broken/rl/model")
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "straight")


def test_more_steps_for_a_stage_without_checkpoints_set_the_old_one_aside(smoke_run, tmp_path, capsys):
    run = shutil.copytree(smoke_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    train("smoke", f"out={run}", "stages.rl.steps=5", "--resume")
    assert "starts again from step 0" in capsys.readouterr().err
    assert [row["step"] for row in metrics(run, "rl")] == [1, 2, 3, 4, 5]
    assert_same_run(run / "replaced.1", smoke_run)


def test_a_stage_that_is_given_more_steps_no_longer_shows_its_old_scores(smoke_run, tmp_path):
    run = shutil.copytree(smoke_run, tmp_path / "run")
    folders._resume(run, load_stages("smoke", [f"out={run}", "stages.rl.steps=9"]))
    assert [(run / stage / "eval").exists() for stage in ("warm", "rl")] == [True, False]


def test_an_outage_in_validation_costs_only_its_scores(rl, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(eval_script, "evaluate", Mock(side_effect=ServiceError("the retriever is down")))
    rl("run", "steps=2", "eval.every=1", f"data.valid={tmp_path}/q.csv")
    assert folders.checkpoint_steps(tmp_path / "run/rl") == [2]
    assert not any("valid/em" in row for row in metrics(tmp_path / "run"))
    assert "no validation scores: the retriever is down" in capsys.readouterr().err


def test_more_steps_for_an_sft_stage_warn_that_its_demonstrations_stay(tmp_path, capsys):
    arguments = ["smoke", f"out={tmp_path}", "stages.rl=null", "data.test=null"]
    train(*arguments, "steps=1")
    train(*arguments, "steps=2", "--resume")
    assert "keeps the demonstrations that it wrote for 1 steps" in capsys.readouterr().err


@pytest.fixture
def own_start(smoke_run, tmp_path):
    """Settings for a starting model of the test's own, and a function that rewrites its weights."""
    start = shutil.copytree(smoke_run / "warm/model", tmp_path / "start")

    def rewrite(stage="rl"):
        shutil.copy(smoke_run / stage / "model/model.safetensors", start)

    return [f"model={start}", "capo.mode=off"], rewrite


def test_adapters_do_not_resume_on_other_weights(rl, own_start):
    settings, rewrite = own_start
    rl("run", *settings, "lora.rank=2", "steps=1")
    rewrite()
    with pytest.raises(UserError, match="no longer holds the weights"):
        rl("run", *settings, "lora.rank=2", "steps=2", "--resume")
    rewrite("warm")
    rl("run", *settings, "lora.rank=2", "steps=2", "--resume")


def test_adapters_are_not_merged_into_other_weights(rl, own_start, tmp_path, monkeypatch):
    settings, rewrite = own_start
    monkeypatch.setattr(Monitor, "__exit__", lambda *_: rewrite())  # after the last step
    with pytest.raises(UserError, match="no longer holds the weights"):
        rl("run", *settings, "lora.rank=2", "steps=1")
    assert not (tmp_path / "run/rl/model").exists()


def test_a_whole_model_does_not_resume_if_its_start_has_changed(rl, own_start):
    settings, rewrite = own_start
    rl("run", *settings, "steps=1")
    rewrite()
    with pytest.raises(UserError, match="no longer holds the weights"):
        rl("run", *settings, "steps=2", "--resume")


@pytest.mark.parametrize(("old", "new"), [("0?,0", "0?,zero"), ("is 5", "was 5")])
def test_a_resume_with_other_training_questions_is_refused(rl, tmp_path, old, new):
    rl("run", "steps=1")
    questions = tmp_path / "q.csv"
    questions.write_text(questions.read_text().replace(old, new))
    with pytest.raises(UserError, match="began with other training questions"):
        rl("run", "steps=2", "--resume")
    assert len(metrics(tmp_path / "run")) == 1


def test_a_later_stage_cannot_hold_out_what_an_earlier_one_trained_on(rl, tmp_path):
    with (tmp_path / "rl.yaml").open("a") as file:
        file.write("steps: 1\nstages: {a: {}, b: {}}")
    rl("run", "data.split.test=0.3", "stages.b=null")
    with (tmp_path / "q.csv").open("a") as file:
        file.write("Who is 7?,7\nWho is 8?,8\n")
    with pytest.raises(UserError, match="stage a began with other training questions"):
        rl("run", "data.split.test=0.3", "--resume")


def test_a_stage_begun_by_an_earlier_release_keeps_its_leaked_questions(rl, tmp_path):
    (tmp_path / "test.csv").write_text("question,answer\nWho is 0?,0\n")
    rl("run", "steps=1", f"data.test={tmp_path}/test.csv")
    config, folder = load_stages(tmp_path / "run/config.yaml")["rl"], tmp_path / "run/rl"
    assert len(folders.load_questions(folder, config).train) == 5
    write_json(folder / "questions.json", {"train_hash": digest([f"Who is {n}?" for n in range(6)])})
    assert len(folders.load_questions(folder, config).train) == 6


FAILING = """
import asyncio, itertools
from nanocapo import losses
counts = {name: itertools.count(1) for name in ("harness", "reward", "loss")}

async def harness(question, env, how=""):
    if next(counts["harness"]) == 10 and how:
        await asyncio.wait_for(asyncio.Event().wait(), 0 if how == "timeout" else None)
    return (await env.chat([{"role": "user", "content": question}], max_tokens=2)).text

async def reward(task, episode, env, nan=""):
    number = next(counts["reward"])
    parts = {"total": number % 2, "part": 3}
    return parts | {nan: float("nan")} if nan and number == 10 else parts

def loss(tokens):
    if next(counts["loss"]) == 3:
        raise KeyError("mine")
    return losses.clipped(tokens)
"""


@pytest.fixture
def failing(rl, tmp_path):
    """Four episodes a step, so the tenth is in step 3."""
    file = tmp_path / "plug.py"
    file.write_text(FAILING)
    plugs = [f"harness={file}:harness", f"reward={file}:reward", "capo.mode=off", "group_size=2", "steps=4"]
    return lambda *arguments: rl("run", *plugs, *(argument.format(file) for argument in arguments))


@pytest.mark.parametrize(
    ("setting", "error", "words"),
    [
        ("harness.how=timeout", TimeoutError, None),
        ("reward.nan=total", UserError, r"question '\d'"),
        ("loss={}:loss", KeyError, "mine"),
    ],
)
def test_a_plug_ins_failure_is_its_own_and_the_finished_steps_are_saved(
    failing, tmp_path, setting, error, words
):
    with pytest.raises(error, match=words):
        if error is UserError:
            failing(setting)
        else:
            run_command(lambda: failing(setting))
    assert folders.checkpoint_steps(tmp_path / "run/rl") == [2]


def test_a_stalled_episode_is_named_and_void(failing, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(batcher, "PATIENCE", 0.05)
    failing("harness.how=hang", "budget.stall=0.2")
    [void] = [episode for episode in read_episodes(tmp_path / "run/rl/episodes") if episode.void]
    assert f"question {void.task_id!r} made no call for 0.2 seconds" in capsys.readouterr().err
    assert [row.get("status/void", 0) for row in metrics(tmp_path / "run")] == [0, 0, 0.25, 0]


def test_a_part_that_is_nan_is_left_out_of_its_mean(failing, tmp_path):
    failing("reward.nan=part")
    assert [row["reward/part"] for row in metrics(tmp_path / "run")] == [3] * 4


SLIPS = """
async def harness(question, env): return await env.chat([{"role": "user", "content": question}])
def advantage(rewards): return (rewards - rewards.mean()) / rewards.std()
def loss(tokens): return -tokens.logprob
def tasks(step, env): return []
"""


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("harness", "return its .text"),
        ("advantage", "NaN or inf"),
        ("loss", "dict of metrics"),
        ("tasks", "no task"),
    ],
)
def test_a_slip_in_a_plug_in_is_one_line(rl, tmp_path, key, message):
    (tmp_path / "slips.py").write_text(SLIPS)
    with pytest.raises(UserError, match=message):
        rl("run", "steps=1", "group_size=2", f"{key}={tmp_path}/slips.py:{key}")


def test_a_full_disk_leaves_the_last_checkpoint(rl, tmp_path, monkeypatch):
    rl("straight", "steps=2")
    rl("run", "steps=1")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(checkpoint_files, "_write_item", full_disk)
        rl("run", "steps=2", "--resume")
    assert [path.name for path in (tmp_path / "run/rl/checkpoints").iterdir()] == ["step-000001"]
    rl("run", "steps=2", "--resume")
    assert same_weights(tmp_path / "straight/rl/model", tmp_path / "run/rl/model")


def test_nothing_is_overwritten(rl, tmp_path):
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
    with openai_mock(500) as mock, pytest.raises(ServiceError, match=r"were lost .*HTTP 500"):
        rl(
            "run",
            "reward=judge",
            "harness=direct",
            f"roles.judge={{url: '{mock.url}', model: m, retries: 0}}",
        )
    assert len(metrics(tmp_path / "run")) <= 1


def test_a_dead_judge_behind_empty_answers_stops_the_run_with_no_update(rl, tmp_path):
    (tmp_path / "h.py").write_text(
        "async def h(question, env):\n"
        "    await env.chat([{'role': 'user', 'content': question}], max_tokens=2)\n"
        "    return 'Oz' if env.job == 0 else ''\n"
    )
    with openai_mock("correct", "correct", 500) as mock, pytest.raises(ServiceError, match="used the judge"):
        judge = f"roles.judge={{url: '{mock.url}', model: m, retries: 0}}"
        rl("run", "steps=12", "checkpoints.every=1", "reward=judge", f"harness={tmp_path}/h.py:h", judge)
    rows = metrics(tmp_path / "run")
    assert [("grad_norm" in row, "reward" in row) for row in rows] == [(True, True)] * 2 + [
        (False, False)
    ] * 2
    assert folders.checkpoint_steps(tmp_path / "run/rl") == [2]  # so a resume takes the lost steps again


def test_a_resume_retries_the_final_evaluations_voids_and_rewrites_the_report(rl, tmp_path):
    with openai_mock(500, "1") as mock:
        role = f"roles.reader={{url: '{mock.url}', model: m, retries: 0}}"
        (tmp_path / "h.py").write_text(
            "async def h(question, env):\n"
            "    role = 'agent' if env.temperature else 'reader'\n"
            "    return (await env.chat([{'role': 'user', 'content': question}], role=role)).text\n"
        )
        arguments = ["steps=1", f"harness={tmp_path}/h.py:h", role, f"data.test={tmp_path}/q.csv"]
        arguments.append("eval.start=false")
        rl("run", *arguments)
        assert "1 unscored" in (tmp_path / "run/report.html").read_text()
        rl("run", *arguments, "--resume")
        assert len(mock.requests) == 7 and "1 unscored" not in (tmp_path / "run/report.html").read_text()
        (tmp_path / "run/report.html").write_text("stale")
        rl("run", *arguments, "--resume")
    assert "<table" in (tmp_path / "run/report.html").read_text()


def test_test_questions_that_always_fail_do_not_stop_a_resume(rl, tmp_path):
    (tmp_path / "test.csv").write_text("question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(10, 50)))
    (tmp_path / "h.py").write_text(
        "from nanocapo.errors import ServiceError\n"
        "async def h(question, env):\n"
        "    if question.startswith('1'):\n"
        "        raise ServiceError('too long')\n"
        "    return (await env.chat([{'role': 'user', 'content': question}], max_tokens=2)).text\n"
    )
    arguments = ["steps=1", f"harness={tmp_path}/h.py:h", f"data.test={tmp_path}/test.csv"]
    rl("run", *arguments)
    rl("run", *arguments, "--resume")
    assert "10 unscored" in (tmp_path / "run/report.html").read_text()


def test_a_full_disk_during_the_export_is_one_line_and_loses_nothing(rl, tmp_path, monkeypatch):
    def fail(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="free some disk, then resume"):
        patch.setattr(folders, "save_model", fail)
        rl("run", "steps=1")
    rl("run", "steps=1", "--resume")
    assert len(metrics(tmp_path / "run")) == 1 and (tmp_path / "run/rl/model").exists()


def test_a_run_that_failed_before_its_first_step_starts_again(rl, tmp_path):
    with pytest.raises(UserError, match="CAPO needs"):
        rl("run", "steps=1", "capo={mode: units, probe_reward: 5, probe_rollouts: 1}")
    rl("run", "steps=1")
    assert len(metrics(tmp_path / "run")) == 1


def test_no_key_reaches_a_file(rl, tmp_path, capsys):
    with openai_mock("correct") as mock:
        roles = {
            "judge": {"url": mock.url.replace("//", "//me:hunter2@"), "model": "m"},
            "spare": {"url": f"{mock.url}?api-version=1&api_key=hunter2", "model": "m"},
            "other": {"url": f"{mock.url}/sk-hunter2hunter2/v1", "model": "m", "api_key_env": "hf_hunter2"},
        }
        arguments = [
            "steps=1",
            f"roles={json.dumps(roles)}",
            "eval.judge=true",
            f"data.test={tmp_path}/q.csv",
        ]
        rl("run", *arguments, "harness=direct", "retriever.url=http://127.0.0.1:1/?token=hunter2")
    assert mock.requests and not any(b"hunter2" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    said = capsys.readouterr()
    assert "belongs in api_key_env" in said.err and "hunter2" not in said.err + said.out
    saved = load_stages(tmp_path / "run/config.yaml")["rl"].roles
    assert all(with_keys(saved[name].url) == roles[name]["url"] for name in roles)


def test_writing_demonstrations_is_left_out_of_the_time_estimate(tmp_path, monkeypatch):
    monitor, clock = Monitor(tmp_path / "warm", make_config(kind="sft"), 0, None, None), iter([100.0, 700.0])
    started = monitor.bar.start_t
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(clock))
        with monitor.timing("rollout"):
            pass
    assert monitor.bar.start_t - started == pytest.approx(600)
    monitor.bar.close()
