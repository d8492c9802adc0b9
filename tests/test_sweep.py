"""sweep.py: its plan, its intervals, and real sweeps of the tiny model."""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from common import HOME

from nanocapo import plugins, sweep, train
from nanocapo.config import load_stages
from nanocapo.errors import UserError
from nanocapo.records import Task
from nanocapo.run.scores import compare, over_seeds_and_questions, score_predictions
from nanocapo.storage import read_json


def arms(*vary, config=("smoke",), overrides=()):
    return sweep.list_arms(argparse.Namespace(config=config, vary=[*vary], overrides=[*overrides], seeds=2))


def test_a_grid_has_every_combination_and_values_may_hold_commas():
    found = arms("optim.betas=[0.9,0.9], [0.5,0.9]", 'wandb="a,b",c', config=("smoke", "quickstart"))
    assert len(found) == 8
    assert found['smoke, optim.betas=[0.5,0.9], wandb="a,b"'] == [
        "smoke",
        'wandb="a,b"',
        "optim.betas=[0.5,0.9]",
    ]


def test_an_override_reaches_every_arm():
    fixed = ["harness.k=5", "stages.warm.optim.lr=0.5"]
    vary = ["harness=central,search", "optim.lr=0.1,0.2"]
    for config, *overrides in arms(*vary, overrides=fixed).values():
        warm, rl = load_stages(config, overrides).values()
        assert rl.harness.k == 5 and warm.optim.lr == 0.5 and rl.optim.lr in (0.1, 0.2)


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        (["no_such_key=1,2"], "no such setting"),
        (["optim.lr=1e-5,fast"], "optim.lr"),
        (["optim.lr"], "write --vary KEY=A,B"),
        (["optim.lr=1,,2"], "write --vary KEY=A,B"),
        (["optim.lr=1e-5,0.00001"], "the same settings"),
        (["optim.lr=1,2", "optim.lr=3,4"], "the same settings"),
        (["seed=1,2"], "use --seeds"),
        (["reward=f1,no_such_reward"], "no_such_reward"),
        (["stages.rl.model=tiny,./missing"], "stage rl: cannot load model"),
        (["stages.rl.capo.file=null,missing.json"], "stage rl: missing.json does not exist"),
        (["data.test=null"], "no test questions"),
        ([f"{key}={','.join('1234567')}" for key in ("steps", "batch_size", "refills")], "over 500 runs"),
    ],
)
def test_a_mistake_is_one_line_before_any_run(vary, cause, tmp_path, monkeypatch):
    varied = [f"--vary={text}" for text in vary]
    monkeypatch.setattr(sys, "argv", ["sweep.py", "--config=smoke", *varied, f"--out={tmp_path / 'sweep'}"])
    with pytest.raises(UserError, match=cause) as error:
        sweep.main()
    assert "\n" not in str(error.value) and not (tmp_path / "sweep").exists()


def test_arms_share_exactly_the_stages_that_they_have_in_common():
    grid = arms("stages.warm.steps=2,3", "stages.rl.optim.lr=1e-4,1e-3")
    jobs, planned = sweep.plan(grid, 2, Path("out"))
    shared = [job for job in jobs if job.folder.parent.name == "shared"]
    assert [(list(job.stages), job.stages["warm"].steps, job.stages["warm"].seed) for job in shared] == [
        (["warm"], steps, seed) for seed in (0, 1) for steps in (2, 3)
    ]
    for runs in planned.values():
        for job in runs:
            assert job.source.stages["warm"].model_dump(exclude={"out"}) == job.stages["warm"].model_dump(
                exclude={"out"}
            )
    assert not any(job.source for job in sweep.plan(arms("optim.lr=1e-4,1e-3"), 2, Path("out"))[0])


def test_each_gpu_takes_one_run_at_a_time(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        "import os, time\nstart = time.time()\ntime.sleep(0.3)\n"
        "print(os.environ['CUDA_VISIBLE_DEVICES'], start, time.time())"
    )
    monkeypatch.setattr(sweep, "HOME", tmp_path)
    monkeypatch.setattr(sweep.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(sweep.signal, "signal", lambda *_: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    jobs, _ = sweep.plan(arms("stages.rl.steps=1,2"), 2, tmp_path)
    sweep.run_jobs(jobs, tmp_path)
    spans = {job: [float(word) for word in job.log.read_text().split()] for job in jobs}
    assert {gpu for gpu, _, _ in spans.values()} == {5, 7}
    for job, (gpu, start, end) in spans.items():
        assert not job.source or spans[job.source][2] < start
        assert not any(other == gpu and start < later < end for other, later, _ in spans.values())


def test_an_interval_worked_by_hand():
    # Mean 2. MS_question = 2 x 8 / 2 = 8, MS_seed = 3 x 2 = 6, MS_residual = 0, so Var = 14 / 6.
    # Satterthwaite: 14^2 / (8^2 / 2 + 6^2 / 1) = 2.88 degrees of freedom, where t's quantile is 3.257.
    found = over_seeds_and_questions(np.array([[-1.0, 1, 3], [1, 3, 5]]))
    assert found["interval"] == pytest.approx([2 - 3.257 * 1.5275, 2 + 3.257 * 1.5275], abs=0.01)
    one_seed = over_seeds_and_questions(np.array([[-1.0, 1, 3]]))  # Student's: t = 4.303, s = 2
    assert one_seed["interval"][1] == pytest.approx(1 + 4.303 * 2 / 3**0.5, abs=0.01)
    assert over_seeds_and_questions(np.zeros((2, 5)))["interval"] == [0, 0]


@pytest.mark.parametrize(
    ("seeds", "seed_spread", "coverage"), [(3, 0.0, 0.94), (3, 0.03, 0.9), (2, 0.03, 0.85)]
)
def test_intervals_cover_the_truth(seeds, seed_spread, coverage):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        noise = (
            rng.normal(0, seed_spread, (seeds, 1))
            + rng.normal(0, 0.2, 400)
            + rng.normal(0, 0.3, (seeds, 400))
        )
        low, high = over_seeds_and_questions(0.05 + noise)["interval"]
        covered.append(low < 0.05 < high)
    assert coverage < np.mean(covered) < 0.99


SHORT = ["stages.warm.steps=6", "stages.rl.steps=2", "stages.rl.capo.mode=off", "data.sample=4"]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    reward = tmp_path_factory.mktemp("reward") / "reward.py"
    reward.write_text("async def length(task, episode, env):\n    return len(episode.calls[0].text)\n")
    own = f"stages.rl.reward={reward}:length"
    return ["sweep.py", "--config=smoke", "--vary=stages.rl.optim.lr=1e-4,1e-2", "--seeds=2", *SHORT, own]


def sweep_here(*arguments):
    """With each run in this process, which saves starting Python."""

    def start(command, stdout, **_):
        try:
            train.main(command[3:])
        except UserError as error:
            print(f"error: {error}", file=stdout)
            return SimpleNamespace(poll=lambda: 1, returncode=1)
        return SimpleNamespace(poll=lambda: 0, returncode=0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", list(arguments))
        patch.setattr(sweep, "subprocess", SimpleNamespace(Popen=start, DEVNULL=None))
        patch.setattr(sweep, "signal", Mock())
        sweep.main()


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    sweep_here(*command, "--metric=tokens", f"--out={out}")
    return out


def test_a_summary_worked_by_hand(tmp_path):
    _, planned = sweep.plan(arms("stages.rl.steps=1,2"), 2, tmp_path)
    tasks = [Task(str(number), f"question {number}", ["yes"]) for number in range(4)]
    right = {"warm": [[0, 1], [0, 1]], "rl": [[1, 2], [4, 3]]}  # how many, by arm and seed
    for stage, by_arm in right.items():
        for arm, by_seed in zip(planned.values(), by_arm):
            for job, count in zip(arm, by_seed):
                answers = [
                    {"id": task.id, "prediction": "yes" if int(task.id) < count else "x"} for task in tasks
                ]
                score_predictions(tasks, answers, job.folder / stage / "eval")
    sweep.write_results(planned, "em", tmp_path)
    first, second = read_json(tmp_path / "summary.json")["arms"]
    assert first["scores"]["em"] == {"mean": 3 / 8, "seeds": {"0": 1 / 4, "1": 2 / 4}}
    assert first["against_stage_before"]["em"]["difference"] == 1 / 4
    expected = over_seeds_and_questions(np.array([[0.0, 1, 1, 1], [0, 0, 1, 0]]))
    expected |= {"seeds": [0, 1], "questions": 4, "means": [[1, 0.75], [0.25, 0.5]]}
    assert second["against_first"]["em"] == expected


def summary_of_scored(planned, folder):
    for jobs in planned.values():
        for job in jobs:
            for stage, config in job.stages.items():
                task = Task("0", f"A question of {config.data.test}?", ["yes"])
                answers = [{"id": "0", "prediction": "yes" if stage == "rl" else "no"}]
                score_predictions([task], answers, job.folder / stage / "eval")
    sweep.write_results(planned, "em", folder)
    return read_json(folder / "summary.json")


def test_only_the_seeds_that_both_arms_finished_are_compared(tmp_path, capsys):
    _, planned = sweep.plan(arms("stages.rl.steps=1,2"), 3, tmp_path)
    first, second = planned.values()
    first[0].error = second[1].error = "it died"
    assert summary_of_scored(planned, tmp_path)["arms"][1]["against_first"]["em"]["seeds"] == [2]
    assert "seed 1 failed: it died" in capsys.readouterr().out


@pytest.mark.parametrize(("part", "compared"), [("train", True), ("test", False)])
def test_a_stage_is_compared_with_the_one_before_if_their_tests_agree(part, compared, tmp_path):
    _, planned = sweep.plan(arms(f"stages.rl.data.{part}=toy:valid"), 1, tmp_path)
    [arm] = summary_of_scored(planned, tmp_path)["arms"]
    assert bool(arm["against_stage_before"]) == compared


def test_a_sweep_trains_a_warm_start_once_a_seed_and_reports(unbroken):
    first, second = json.loads((unbroken / "summary.json").read_text())["arms"]
    assert 0 < first["tokens_trained"] != second["tokens_trained"]
    assert len(list(unbroken.glob("shared/warm-*/warm/model"))) == 2
    page = (unbroken / "report.html").read_text()
    assert second["name"] in page and 'src="http' not in page
    [launch] = json.loads((unbroken / first["runs"][0] / "launches.json").read_text())["launches"]
    head = subprocess.run(["git", "-C", HOME, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    assert (launch["commit"] or "") == head.strip() and launch["seconds"] is not None


def test_a_killed_sweep_goes_on_to_the_same_summary(command, unbroken, tmp_path):
    arguments = [*command[1:], "--metric=tokens", f"--out={tmp_path}"]
    with subprocess.Popen([sys.executable, HOME / "sweep.py", *arguments]) as process:
        while process.poll() is None and not list(tmp_path.glob("*/seed-0/rl/episodes/*.jsonl")):
            time.sleep(0.02)
        process.kill()  # its run lives on, and the next sweep has to wait for it
    assert process.returncode == -signal.SIGKILL
    sweep_here("sweep.py", *arguments)
    assert (tmp_path / "summary.json").read_text() == (unbroken / "summary.json").read_text()


@pytest.mark.parametrize(("change", "stage"), [("warm.optim.lr=1e-3", "warm"), ("rl.steps=1", "rl")])
def test_other_settings_for_a_finished_stage_are_refused(change, stage, command, unbroken):
    with pytest.raises(UserError, match=f"had other settings in stage {stage}"):
        sweep_here(*command, f"stages.{change}", f"--out={unbroken}")


def test_a_plug_in_that_was_edited_since_is_refused(command, unbroken):
    file = Path(command[-1].partition("=")[2].removesuffix(":length"))
    original = file.read_text()
    try:
        file.write_text(original.replace("len(", "-len("))
        with pytest.raises(UserError, match=r"reward\.py is no longer the same"):
            sweep_here(*command, "--seeds=3", f"--out={unbroken}")
    finally:
        file.write_text(original)
    assert not list(unbroken.glob("*/seed-2"))


@pytest.fixture
def small_sweep(tmp_path):
    """Two arms of one step, whose reward first runs a line of the test's."""
    (tmp_path / "q.csv").write_text("question,answer\nWho?,Ozma\n")
    (tmp_path / "c.yaml").write_text(
        f"{{model: tiny, harness: direct, budget: {{reply: 2}}, steps: 1, batch_size: 1, group_size: 2,"
        f" reward: '{tmp_path}/r.py:r', data: {{train: {tmp_path}/q.csv, test: {tmp_path}/q.csv}}}}"
    )

    def run(line):
        (tmp_path / "r.py").write_text(
            f"async def r(task, episode, env):\n    {line}\n    return env.seed % 101\n"
        )
        arguments = [f"--config={tmp_path}/c.yaml", "--vary=optim.lr=0.1,0.2", "--seeds=1"]
        sweep_here("sweep.py", *arguments, f"--out={tmp_path}/out")

    return run


@pytest.mark.parametrize(
    ("file", "added", "cause"),
    [("r.py", "# edited", "is no longer the same"), ("q.csv", "Why?,So", "different training questions")],
)
def test_an_edit_during_a_sweep_stops_it(file, added, cause, small_sweep, tmp_path):
    with pytest.raises(UserError, match=cause):
        small_sweep(f"with open('{tmp_path / file}', 'a') as file: print({added!r}, file=file)")
    assert not (tmp_path / "out/summary.json").exists()


def test_a_run_that_kept_two_versions_of_a_plug_in_is_refused(command, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    other = next(out.glob("*/seed-1/rl/plugins")) / "0123456789abcdef"  # as a resume by hand leaves it
    other.mkdir()
    (other / "reward.py").write_text("# edited")
    with pytest.raises(UserError, match="is no longer the same"):
        sweep_here(*command, f"--out={out}")


def test_a_plug_in_that_failed_before_any_step_may_be_mended(small_sweep, tmp_path):
    with pytest.raises(UserError, match="some runs failed"):
        small_sweep("return float('nan')")
    plugins._import.cache_clear()
    small_sweep("pass")


def test_a_memory_setting_trains_nothing_again(command, unbroken, capsys):
    sweep_here(*command, "memory.pack_nodes=512", "--metric=tokens", f"--out={unbroken}")
    assert "training" not in capsys.readouterr().out


def test_a_run_that_an_outage_cut_short_gives_no_difference(tmp_path):
    _, planned = sweep.plan(arms("stages.rl.steps=1,2"), 1, tmp_path)
    tasks = [Task(str(number), f"question {number}", ["yes"]) for number in range(4)]
    for [job], statuses in zip(planned.values(), (["ok"] * 4, ["ok"] + ["void"] * 3)):
        rows = [{"id": n, "prediction": "yes", "status": status} for n, status in enumerate(statuses)]
        score_predictions(tasks, rows, job.folder / "rl/eval")
    sweep.write_results(planned, "em", tmp_path)
    _, cut = read_json(tmp_path / "summary.json")["arms"]
    assert not cut["against_first"] and "questions of seed 0 unscored" in cut["notes"][0]


def test_a_failed_arm_is_reported_and_the_others_go_on(tmp_path, capsys):
    (tmp_path / "r.py").write_text(
        "from nanocapo.errors import UserError\n"
        "async def r(task, episode, env, error):\n"
        "    if error:\n        raise UserError(error)\n    return 1\n"
    )
    arguments = [
        "--config=smoke",
        "--vary=reward.error=<b>broken,null",
        "--seeds=1",
        "stages.rl=null",
        "steps=1",
    ]
    with pytest.raises(UserError, match="some runs failed"):
        sweep_here("sweep.py", *arguments, f"reward={tmp_path}/r.py:r", "data.sample=2", f"--out={tmp_path}")
    broken, working = json.loads((tmp_path / "summary.json").read_text())["arms"]
    assert broken["failed"]["0"] == "error: <b>broken" and "<b>broken" in capsys.readouterr().out
    assert working["scores"]["em"]["mean"] == 0 and not working["against_first"]
    assert "&lt;b&gt;broken" in (tmp_path / "report.html").read_text()


def test_compare_warns_of_seeds_that_are_not(unbroken):
    slow, fast = (sorted(unbroken.glob(f"*={lr}-*/seed-?")) for lr in ("1e-4", "1e-2"))
    assert not compare(slow, fast)["warnings"]
    [warning] = compare([slow[0], fast[1]], [fast[0]])["warnings"]
    assert "their configs differ" in warning
