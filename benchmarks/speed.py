"""nanocapo against its peers on the same model, threads and token counts.

    python benchmarks/speed.py [CASE ...] [--runs 3] [--precision fp32] [--out FILE]

Each side has a process of its own, for its peak memory. The sides take turns.
A ratio is of median times: the second side's over the first's.
The work is in workloads.py.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import workloads

from nanocapo import cpu
from nanocapo.config import Config
from nanocapo.model import compute_dtype

LONG_PROMPTS, LONG_REPLIES = {"prompt": 400, "reply": 30}, {"prompt": 30, "reply": 200}
Side = tuple[str, dict[str, Any], dict[str, Any]]  # a workload, its arguments, and changes to the config


def against_trl(shape: dict[str, int]) -> dict[str, Side]:
    return {
        "nanocapo": ("step", shape, {}),
        "TRL": ("trl_step", shape, {}),
        "TRL, bf16 weights": ("trl_step", {**shape, "weights": "bfloat16"}, {}),
    }


CASES: dict[str, dict[str, Side]] = {
    "step_vs_trl": against_trl(LONG_PROMPTS),
    "long_replies_vs_trl": against_trl(LONG_REPLIES),
    "rollout_vs_generate": {"trie": ("rollout", {}, {}), "generate": ("rollout", {}, {"engine": "hf"})},
    "capo_cost": {
        "plain": ("update", {"questions": 1}, {}),
        "CAPO units": ("update", {"questions": 1}, {"capo": {"mode": "units"}}),
    },
}


@functools.cache
def _work(case: str, side: str, model: str, precision: str) -> workloads.Work:
    name, arguments, changes = CASES[case][side]
    cpu.tune_memory()  # for both sides
    return getattr(workloads, name)(Config(model=model, precision=precision, **changes), **arguments)


def _time(case: str, side: str, model: str, precision: str) -> dict[str, float]:
    """Seconds, and the process's peak gigabytes so far."""
    work = _work(case, side, model, precision)
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": time.perf_counter() - start, "peak_gb": peak / 1e9}


def measure(case: str, model: str, runs: int, precision: str = "auto") -> dict[str, Any]:
    has_bf16 = compute_dtype(Config(model=model, precision=precision)) == torch.bfloat16
    sides = [side for side in CASES[case] if has_bf16 or "bf16" not in side]  # emulated, it takes hours
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
        rounds = []
        for _ in range(runs):
            rounds.append(
                {side: pools[side].submit(_time, case, side, model, precision).result() for side in sides}
            )
    seconds = {side: median(found[side]["seconds"] for found in rounds) for side in sides}
    peaks = {side: rounds[-1][side]["peak_gb"] for side in sides}
    ratios = {side: seconds[side] / seconds[sides[0]] for side in sides}
    return {"ratios": ratios, "seconds": seconds, "peak_gb": peaks}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time nanocapo against its peers.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--out", type=Path, help="also write the figures here, as JSON")
    args = parser.parse_args()
    if set(args.cases) - set(CASES) or args.runs < 1:
        parser.error(f"choose from {', '.join(CASES)}, with --runs 1 or more")

    dtype = compute_dtype(Config(model=args.model, precision=args.precision))
    print(f"{args.model}, {dtype} compute, {torch.get_num_threads()} threads, median of {args.runs}\n")
    print("| case | side | seconds | against the first | peak GB |\n|---|---|---|---|---|")
    results = {}
    for case in args.cases or CASES:
        found = results[case] = measure(case, args.model, args.runs, args.precision)
        for side, seconds in found["seconds"].items():
            figures = f"{seconds:.1f} | {found['ratios'][side]:.2f} | {found['peak_gb'][side]:.1f}"
            print(f"| {case} | {side} | {figures} |", flush=True)
        if args.out:
            args.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
