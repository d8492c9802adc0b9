"""How a CPU run allocates."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from common import HOME, train

from nanocapo import cpu

HAS_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage").is_dir() and cpu.GLIBC

# Linux marks memory for which huge pages were asked with the flag `hg`.
FLAGS_OF_A_LARGE_TENSOR = """
import re, sys, torch
from nanocapo import preflight, train

preflight.check = lambda *_: torch.ones(1)  # as it would on importing a plug-in that makes a tensor
preflight.dry_run = lambda stages: None
train.main(["--config", "smoke", "--dry-run", *sys.argv[1:]])
tensor = torch.empty(2**24)
mappings = open("/proc/self/smaps").read()
for start, end, flags in re.findall(r"(?ms)^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", mappings):
    if int(start, 16) <= tensor.data_ptr() < int(end, 16):
        print(flags)
"""


@pytest.mark.skipif(not HAS_HUGE_PAGES or torch.cuda.is_available(), reason="it is for a CPU under Linux")
@pytest.mark.parametrize(("overrides", "asked"), [([], True), (["memory.huge_pages=false"], False)])
def test_no_import_allocates_a_tensor_before_huge_pages_are_chosen(monkeypatch, overrides, asked):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    command = [sys.executable, "-c", FLAGS_OF_A_LARGE_TENSOR, *overrides]
    flags = subprocess.check_output(command, cwd=HOME, text=True).split()
    assert "rd" in flags and ("hg" in flags) == asked


def test_memory_is_released_every_so_many_steps(tmp_path, monkeypatch):
    def releases(every):
        calls = []
        monkeypatch.setattr(cpu, "release_memory", lambda: calls.append(None))
        settings = ["stages.rl=null", "stages.warm.steps=5", f"memory.release_every={every}"]
        train("smoke", f"out={tmp_path / str(every)}", *settings)
        return len(calls)

    assert releases(2) - releases(0) == 2
