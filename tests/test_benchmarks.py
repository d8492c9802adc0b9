"""The benchmark commands, on the tiny model."""

import json

from common import run_script

from support.stages import load_stages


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
    run_script("benchmarks/ablation.py", *small, "--seeds=1", "--lrs", "1e-5")
    arms = json.loads((tmp_path / "ablation.json").read_text())["arms"]
    assert list(arms) == ["grpo", "units", "layers", "random", "joint", "warm start"]
    assert arms["grpo"]["em"]["interval"] == [0, 0] and (tmp_path / "ablation.png").exists()
    assert "toy:valid" in load_stages(tmp_path / "joint/lr-1e-05/config.yaml")["rl"].data.test
    joint = load_stages(f"{arms['joint']['runs'][0]}/config.yaml")["rl"]
    assert "toy:test" in joint.data.test and joint.roles["researcher"].served_by == "policy"
