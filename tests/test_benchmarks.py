"""The benchmark commands, on the tiny model."""

import os

from common import run_script


def test_the_gpu_check_runs_offline_on_a_cpu():
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    said = run_script("benchmarks/gpu_check.py", "--device=cpu", "--shapes", "tiny", env=offline).stdout
    checks = [line.partition(":")[0] for line in said.splitlines()[1:]]
    assert checks[1:3] == ["LoRA, with activation checkpointing", "a critic, with CAPO layers"]
    assert checks[3:] == ["tiny SDPA, fp32", "tiny SDPA, bf16", "tiny decoding", "tiny CAPO step"]
