"""Several ranks under torchrun, on gloo, against one process."""

import os
import random
import socket
import subprocess
import sys

import pytest
import torch
from common import (
    HOME,
    episode_of,
    make_call,
    make_config,
    make_updater,
    metrics,
    random_calls,
    relative_error,
    run_script,
    save_random_model,
    train,
    update_gradient,
    weights,
)

from nanocapo import capo, distributed
from nanocapo import model as loading
from nanocapo.records import Task, read_episodes
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime
from nanocapo.storage import read_rows

UNITS = {"capo": {"mode": "units"}, "memory": {"pack_nodes": 20}}
CASES = {
    "units": UNITS | {"loss": {"name": "clipped", "kl": 0.1, "entropy": 0.01}},
    "layers, checkpointed": UNITS | {"capo": {"mode": "layers"}, "optim": {"activation_checkpointing": True}},
    "layers, after a pass without gradients": UNITS | {"capo": {"mode": "layers"}, "optim": {"epochs": 2}},
    "lora": UNITS | {"lora": {"rank": 3}, "loss": {"name": "clipped", "kl": 0.1}},
    "ppo": {"memory": {"pack_nodes": 20}, "critic": {"kl": 0.1}},
    "a loss that reads its minibatch": UNITS | {"loss": {"name": "examples/cispo.py:cispo", "share": 0.3}},
    "hf": UNITS | {"engine": "hf"},
    "one pack": {"capo": {"mode": "units"}},  # the second rank has only padding
    "a pack without actions": {"capo": {"mode": "units"}, "memory": {"pack_nodes": 1}},
}


def experiments(path):
    """What this file does when torchrun starts it, and what the tests then do in one process."""
    found = {}
    for name, settings in CASES.items():
        config, calls = make_config(model=path, **settings), random_calls(random.Random(0), 12)
        if name == "a pack without actions":
            calls = [make_call([5], [6, 7], routes=[1, 0]), make_call([9], [8, 8], -0.5)]
        episodes = [episode_of(call, reward=1 + i % 2) for i, call in enumerate(calls)]
        config.capo.probe_min_episodes, routing = 1, None
        if config.capo.mode != "off":
            routing = capo.probe(loading.load_model(path, "tree", torch.float32), "tree", episodes, config)
        found[name] = update_gradient(config, episodes, routing)
        if name == "units":
            config.optim.clip, config.optim.lr, config.optim.epochs = 0.01, 1e-3, 2
            updater = make_updater(config, routing)
            updater.update(episodes, 1)
            start = weights(path)
            found["step"] = {name: w - start[name] for name, w in updater.policy.gather_weights().items()}

    calls = random_calls(random.Random(0), 12)
    episodes = [episode_of(call) for call in calls]
    for precision in ("bf16", "fp32"):
        config = make_config(
            model=path, precision=precision, capo={"mode": "random"}, memory={"pack_nodes": 20}
        )
        routing = capo.probe(loading.load_model(path, "tree", torch.float32), "tree", [], config)
        found[precision], _ = update_gradient(config, episodes, routing)

    config = make_config(model=path, memory={"pack_nodes": 1})
    found["mean"] = update_gradient(
        config, [episode_of(make_call([5], [6], -1.0), make_call([7], [8] * 9, 0.0))]
    )
    broken = [episode_of(make_call([5], [6]), make_call([7], [8], float("nan")))]
    found["broken"] = distributed.all_gather(make_updater(config).update(broken, 1)["nonfinite_steps"])

    async def uneven(question, env):
        for _ in range(1 if question == "short" else 12):
            reply = await env.chat([{"role": "user", "content": "Hi"}], max_tokens=4)
        return reply.text

    runtime = Runtime(config)
    runtime.harness = uneven
    tasks = [Task("q", question, ["a"]) for question in ("short", "long")]
    found["samples"] = [[call.sampled_ids for call in e.calls] for e in rollout(runtime, tasks, "key")]
    return found


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    path = save_random_model(folder, intermediate_size=45)  # rows that two ranks cannot share evenly
    run_script("tests/test_ranks.py", path, ranks=2, env=os.environ | {"PYTHONPATH": str(HOME)})
    return torch.load(folder / "found.pt"), experiments(path)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradient_of_one_process(both, case):
    (two, two_metrics), (one, one_metrics) = both[0][case], both[1][case]
    assert relative_error(two, one) < 1e-5
    assert two_metrics == pytest.approx(one_metrics, abs=1e-4)


def test_two_ranks_in_bf16_err_about_as_one_process_does(both):
    two, one = (relative_error(found["bf16"], both[1]["fp32"]) for found in both)
    assert 1e-4 < two < 2 * one < 0.2


def test_two_ranks_take_the_clipped_capo_steps_of_one_process(both):
    assert relative_error(both[0]["step"], both[1]["step"]) < 1e-3  # Adam magnifies rounding near zero


def test_ranks_sample_differently_and_as_one_process_does(both):
    short, long = both[0]["samples"]
    assert short[0] != long[0] and (len(short), len(long)) == (1, 12)
    assert both[0]["samples"] == both[1]["samples"]


def test_every_rank_skips_a_non_finite_step(both):
    assert both[0]["broken"] == [1, 1]


def test_the_mean_does_not_depend_on_the_world_size(both):
    assert both[0]["mean"][1]["loss"] == pytest.approx(0.1)


def test_two_nodes_train_and_one_process_resumes_their_checkpoint(smoke_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [HOME / "train.py", "--config=smoke", f"out={tmp_path}", "stages.rl.steps=2"]
    script += ["--from-stage=rl", f"--from-run={smoke_run}"]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={n}", *script]) for n in (0, 1)]
    try:
        assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    train("smoke", f"out={tmp_path}", "--resume")

    def sampled(run):
        return [(e.task_id, [c.sampled_ids for c in e.calls]) for e in read_episodes(run / "rl" / "episodes")]

    assert sampled(tmp_path) == sampled(smoke_run)
    assert [row["grad_norm"] for row in metrics(tmp_path, "rl")] == pytest.approx(
        [row["grad_norm"] for row in metrics(smoke_run, "rl")], rel=1e-2
    )


def test_two_ranks_score_each_of_seven_questions_once(smoke_run, tmp_path):
    arguments = ["--config=smoke", f"out={smoke_run}", "data.sample=7"]
    run_script("eval.py", *arguments, "--out", tmp_path / "two", ranks=2)
    run_script("eval.py", *arguments, "--out", tmp_path / "again")
    rows = read_rows(tmp_path / "two" / "predictions.jsonl")
    assert len({row["id"] for row in rows}) == len(rows) == 7
    assert rows == read_rows(tmp_path / "again" / "predictions.jsonl")


def test_a_rank_that_fails_ends_the_run_with_its_reason_and_the_finished_steps_saved(smoke_run, tmp_path):
    (tmp_path / "reward.py").write_text(
        "import os\nasync def reward(task, episode, env, seen=[]):\n    seen.append(task)\n"
        "    if os.environ['RANK'] == '1' and len(seen) > 4:\n"
        "        raise RuntimeError('rank one is broken')\n    return 1\n"
    )
    arguments = ["--config=smoke", f"out={tmp_path / 'run'}", f"reward={tmp_path}/reward.py:reward"]
    arguments += ["capo.mode=off", "--from-stage=rl", f"--from-run={smoke_run}"]
    assert "rank one is broken" in run_script("train.py", *arguments, ranks=2, fails=True).stderr
    assert (tmp_path / "run/rl/checkpoints/step-000001").is_dir()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_of_gloo_is_left_to_abort_the_exit(tmp_path):
    (tmp_path / "join.py").write_text(
        "from pathlib import Path\nfrom nanocapo import distributed\n"
        "def count():\n"
        "    return sum('gloo' in f.read_text() for f in Path('/proc/self/task').glob('*/comm'))\n"
        "with distributed.joined('cpu'):\n    inside = count()\nprint(inside > 0, count())\n"
    )
    done = run_script(tmp_path / "join.py", ranks=1, env=os.environ | {"PYTHONPATH": str(HOME)})
    assert done.stdout.split() == ["True", "0"]


if __name__ == "__main__":
    with distributed.joined("cpu"):
        results = experiments(sys.argv[1])
        distributed.broadcast_from_main(lambda: torch.save(results, f"{sys.argv[1]}/found.pt"))
