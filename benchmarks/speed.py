"""nanocapo against its peers, on the same model, threads and work.

    python benchmarks/speed.py [CASE ...] [--runs 3] [--precision fp32] [--recipe RUN] [--out FILE]

Each side has a process of its own, for its peak memory, and its first step is not timed.
A ratio is of median times, over the first side's. The work is in workloads.py and trl_workloads.py.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import trl_workloads as trl
import workloads as ours

from nanocapo import cpu
from nanocapo.config import Config, load_settings, load_stages
from nanocapo.errors import run_command
from nanocapo.model import compute_dtype

Side = tuple[Callable[..., None], dict[str, Any]]  # a workload, and changes to the config
BF16_WEIGHTS = {"model_init_kwargs": {"dtype": "bfloat16"}}


def against_trl(**shape: int) -> dict[str, Side]:
    return {
        "nanocapo": (partial(ours.step, **shape), {}),
        "TRL": (partial(trl.step, **shape), {}),
        "TRL, bf16 weights": (partial(trl.step, **shape, **BF16_WEIGHTS), {}),
    }


CASES: dict[str, dict[str, Side]] = {
    "step_vs_trl": against_trl(prompt=400, reply=30),
    "long_replies_vs_trl": against_trl(prompt=30, reply=200),
    "rollout_vs_generate": {"trie": (ours.rollout, {}), "generate": (ours.rollout, {"engine": "hf"})},
    "capo_cost": {"plain": (ours.update, {}), "CAPO": (ours.update, {"capo": {"mode": "random"}})},
    "recipe_step_vs_trl": {
        "nanocapo": (partial(ours.recipe, learn=True), {"capo": {"mode": "random"}}),
        "TRL": (trl.recipe, {}),
        "TRL, bf16 weights": (partial(trl.recipe, **BF16_WEIGHTS), {}),
    },
    "recipe_rollout_vs_generate": {
        "trie": (partial(ours.recipe, learn=False), {}),
        "generate": (partial(ours.recipe, learn=False), {"engine": "hf"}),
    },
}


def time_side(workload: Callable[..., None], settings: dict[str, Any]) -> dict[str, Any]:
    cpu.tune_memory()  # for both sides
    times: list[float] = []
    counts: list[dict[str, float]] = []

    def lap(**counted: float) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        counts.append(counted)

    workload(Config(**settings), lap)
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": median(end - start for start, end in pairwise(times)),
        "peak_gb": peak / 1e9,
        "counts": {name: fmean(counted[name] for counted in counts[1:]) for name in counts[0]},
    }


def recipe_settings(run: Path) -> dict[str, Any]:
    """The shipped `rl` stage, on that run's warm start and data."""
    warm = load_settings(run / "warm/model")
    shipped = load_stages("harness_rl_cpu")["rl"]
    shipped.optim.lr = 1e-12  # or each side would learn other habits, and their work would differ
    return shipped.model_dump() | {"model": warm.model, "data": warm.data.model_dump()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time nanocapo against its peers.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", type=Path, metavar="RUN", help="of harness_rl_cpu, for the recipe cases")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--out", type=Path, help="also write the figures here, as JSON")
    args = parser.parse_args()
    possible = [case for case in CASES if args.recipe or not case.startswith("recipe")]
    if set(args.cases) - set(possible) or args.runs < 1:
        parser.error(f"choose from {', '.join(possible)}, with --runs 1 or more; others need --recipe")

    dtype = compute_dtype(Config(model=args.model, precision=args.precision))
    print(f"{args.model}, {dtype} compute, {torch.get_num_threads()} threads, median of {args.runs}\n")
    print("| case | side | seconds | against the first | peak GB | a step |\n|---|---|---|---|---|---|")
    results: dict[str, dict[str, Any]] = {}
    for case in args.cases or possible:
        settings = recipe_settings(args.recipe) if case.startswith("recipe") else {"model": args.model}
        settings |= {"precision": args.precision, "steps": args.runs + 1}
        sides = results[case] = {}
        for side, (workload, changes) in CASES[case].items():
            if "bf16" in side and dtype != torch.bfloat16:  # emulated, it takes hours
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = sides[side] = process.submit(time_side, workload, settings | changes).result()
            ratio = found["seconds"] / next(iter(sides.values()))["seconds"]
            figures = f"{found['seconds']:.1f} | {ratio:.2f} | {found['peak_gb']:.1f}"
            counts = ", ".join(f"{name} {count:.3g}" for name, count in found["counts"].items())
            print(f"| {case} | {side} | {figures} | {counts} |", flush=True)
        if args.out:
            args.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    run_command(main)
