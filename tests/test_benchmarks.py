"""The benchmark commands, on the tiny model."""

import json
import os

from common import run_script

from nanocapo.config import load_stages
from nanocapo.data.layouts import read_tasks
from nanocapo.storage import read_rows


def test_the_ablation_picks_rates_on_validation_questions_and_compares_with_grpo(warm_model, tmp_path):
    small = [
        f"model={warm_model}",
        f"out={tmp_path}",
        "steps=1",
        "batch_size=1",
        "group_size=2",
        "data.sample=2",
    ]
    small += [f"data.{part}=toy:{part}?size=10" for part in ("train", "valid", "test", "corpus")]
    small += ["harness.researcher=lookup", "budget.reply=24"]  # as the tiny model was trained
    small += ["stages.rl.capo={probe_reward: -1, probe_min_episodes: 1, probe_max_episodes: 1}"]
    command = ["benchmarks/ablation.py", *small, "--seeds=1", "--lrs", "1e-5"]
    assert run_script(*command).stdout.count("; its log is ") == 6
    assert "; its log is " not in run_script(*command).stdout  # no finished run is started again
    arms = json.loads((tmp_path / "ablation.json").read_text())["arms"]
    assert list(arms) == ["grpo", "units", "layers", "random", "joint", "warm start"]
    assert arms["grpo"]["em"]["interval"] == [0, 0] and (tmp_path / "ablation.png").exists()
    joint = tmp_path / "joint/seed-0-lr-1e-05"
    assert arms["joint"]["runs"] == [str(joint / "rl/eval-test")]
    config = load_stages(joint / "config.yaml")["rl"]
    assert config.roles["researcher"].served_by == "policy"
    for split in ("valid", "test"):
        asked = {row["question"] for row in read_rows(joint / f"rl/eval-{split}/scores.jsonl")}
        assert len(asked) == 2 and asked <= {task.question for task in read_tasks(f"toy:{split}?size=10")}


def test_the_gpu_check_runs_offline_on_a_cpu():
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    said = run_script("benchmarks/gpu_check.py", "--device=cpu", "--shapes", "tiny", env=offline).stdout
    checks = [line.partition(":")[0] for line in said.splitlines()[1:]]
    assert checks == ["smoke config", "tiny SDPA, fp32", "tiny SDPA, bf16", "tiny decoding", "tiny CAPO step"]
