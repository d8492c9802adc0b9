"""Does CAPO beat GRPO? Each arm trains from the same warm start, with the same search for a learning rate.

    python benchmarks/ablation.py [--seeds 3] [--lrs 5e-6 1e-5 2e-5] [key.sub=value ...]

It is a sweep (see sweep.py) in two rounds, since each arm is tuned before it is compared.
An arm's rate is the one that scores best on data.valid with the first seed. Only then is data.test scored.
It writes ablation.json and ablation.png in the config's `out`. Run it again to go on after a stop.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from matplotlib.figure import Figure

from nanocapo.config import load_settings, load_stages
from nanocapo.data import Splits, load_data
from nanocapo.errors import UserError, run_command
from nanocapo.eval import evaluate
from nanocapo.run import scores as summaries
from nanocapo.run.jobs import Job, run_jobs, sole_sweep, train_job
from nanocapo.runtime import Runtime
from nanocapo.storage import read_json, write_json

ARMS = {
    "grpo": ["capo.mode=off"],  # what the others are compared with
    "units": ["capo.mode=units"],
    "layers": ["capo.mode=layers"],
    "random": ["capo.mode=random"],
    "joint": ["capo.mode=units", "roles.researcher=policy"],
}


def rl_job(args: argparse.Namespace, warm: Job, arm: str, seed: int, lr: float) -> Job:
    folder = warm.folder.parent / arm / f"seed-{seed}-lr-{lr}"
    own = [f"stages.rl.{setting}" for setting in (*ARMS[arm], f"optim.lr={lr}", f"seed={seed}")]
    return train_job(folder, args.config, [*args.overrides, *own, "data.test=null"], warm)


def train_all(jobs: list[Job], out: Path) -> None:
    """As a sweep does: a run on each GPU, and those that are finished are left alone."""
    with sole_sweep(out) as lock:
        run_jobs(jobs, lock)
    if any(job.error for job in jobs):
        raise UserError("some runs failed, as listed above; fix the cause, and run this again")


def score(job: Job, data: Splits, split: str) -> Path:
    stage = job.folder / list(job.stages)[-1]
    out = stage / f"eval-{split}"
    evaluate(Runtime(load_settings(stage / "model")), getattr(data, split), out)
    return out


def run_arms(args: argparse.Namespace, out: Path, data: Splits) -> dict[str, dict[str, Any]]:
    warm = train_job(out / "warm", args.config, [*args.overrides, "stages.rl=null", "data.test=null"], None)
    trials = {(arm, lr): rl_job(args, warm, arm, 0, lr) for arm in ARMS for lr in args.lrs}
    train_all([warm, *trials.values()], out)

    results: dict[str, dict[str, Any]] = {}
    finals = {}
    for arm in ARMS:
        search = {}
        for lr in args.lrs:
            search[lr] = read_json(score(trials[arm, lr], data, "valid") / "summary.json")["em"]
        best = max(search, key=lambda lr: search[lr])
        results[arm] = {"lr": best, "valid_em": search}
        finals[arm] = [trials[arm, best], *(rl_job(args, warm, arm, n, best) for n in range(1, args.seeds))]
    train_all([job for jobs in finals.values() for job in jobs if not job.ended], out)

    for arm, jobs in finals.items():
        results[arm]["runs"] = [str(score(job, data, "test")) for job in jobs]
    return results | {"warm start": {"lr": None, "runs": [str(score(warm, data, "test"))]}}


def plot(results: dict[str, dict[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for row, arm in enumerate(results.values()):
        em = arm["em"]
        left.plot(em["seeds"], [row] * len(em["seeds"]), "o", color="C0", alpha=0.5)
        right.plot(em["interval"], [row, row], "-", [em["difference"]], [row], "o", color="C0")
    right.axvline(0, color="grey", linewidth=1)
    left.set(yticks=range(len(results)), yticklabels=list(results), xlabel="test EM, a dot a seed")
    right.set(xlabel="difference from GRPO, with its paired 95% interval")
    right.locator_params(axis="x", nbins=5)
    left.invert_yaxis()
    figure.savefig(file, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare GRPO, CAPO's modes and joint training.")
    parser.add_argument("--config", default="ablation", help="with stages warm and rl, and data.valid")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lrs", type=float, nargs="+", default=[5e-6, 1e-5, 2e-5])
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    args = parser.parse_intermixed_args()
    stages = load_stages(args.config, args.overrides)
    if list(stages) != ["warm", "rl"] or not (stages["rl"].data.valid and stages["rl"].data.test):
        raise UserError(f"{args.config} needs the stages warm and rl, with data.valid and data.test")
    if args.seeds < 1:
        raise UserError("--seeds must be 1 or more")

    folder = Path(stages["rl"].out)
    data = load_data(stages["rl"].data, stages["rl"].retriever)
    results = run_arms(args, folder, data)

    print("\n| arm | rate | test EM | against GRPO | 95% interval |\n|---|---|---|---|---|")
    for name, arm in results.items():
        em = arm["em"] = summaries.compare(arm["runs"], results["grpo"]["runs"])["measures"]["em"]
        interval = "[{:+.3f}, {:+.3f}]".format(*em["interval"])
        print(f"| {name} | {arm['lr'] or ''} | {em['mean']:.3f} | {em['difference']:+.3f} | {interval} |")
    write_json(folder / "ablation.json", {"arms": results})
    plot(results, folder / "ablation.png")


if __name__ == "__main__":
    run_command(main)
