"""`make gpu-check`: kernel parity, the sampler gap, and CAPO steps with their time and memory, on CUDA."""

import random

import pytest
import torch
from common import (
    episode_of,
    gradients,
    make_config,
    random_calls,
    relative_error,
    run_script,
    save_random_model,
    stock_logprobs,
    stock_model,
    train,
    update_gradient,
)

import tree
from support.storage import read_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CAPO_STEPS = ["stages.warm.steps=12", "stages.rl.steps=3", "data.sample=16", "device=cuda"]


@pytest.mark.parametrize(
    ("precision", "flash", "tolerance"), [("fp32", False, 1e-4), ("bf16", False, 0.1), ("bf16", True, 0.1)]
)
def test_kernel_parity(precision, flash, tolerance, tmp_path, monkeypatch):
    if flash:
        pytest.importorskip("flash_attn")
    monkeypatch.setattr(tree, "HAS_FLASH", flash)
    path, calls = save_random_model(tmp_path), random_calls(random.Random(0), 20)
    config = make_config(model=path, device="cuda", precision=precision)
    found, _ = update_gradient(config, [episode_of(*calls)])
    model = stock_model(path).cuda()
    loss = -torch.cat([call.advantage * stock_logprobs(model, call) for call in calls]).mean()
    assert relative_error(found, gradients(model, loss)) < tolerance


def check_steps(run):
    rows = [row for row in read_rows(run / "metrics.jsonl") if "sampler_gap" in row]
    assert rows
    for row in rows:
        print({name: round(row[name], 4) for name in ("sampler_gap", "time/rollout", "time/update")})
        assert row["sampler_gap"] < 0.05 and row["grad_norm"] > 0


def test_capo_steps(tmp_path):
    torch.cuda.reset_peak_memory_stats()
    train("quickstart", f"out={tmp_path}", *CAPO_STEPS)
    print(f"{torch.cuda.get_device_name()}: peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")
    check_steps(tmp_path)


def test_capo_steps_under_fsdp_and_nccl(tmp_path):
    run_script(
        "train.py", "--config=quickstart", f"out={tmp_path}", *CAPO_STEPS, ranks=torch.cuda.device_count()
    )
    check_steps(tmp_path)
