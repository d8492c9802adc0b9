"""Does CAPO beat GRPO? Each arm trains from the same warm start, with the same search for a learning rate.

    python benchmarks/ablation.py [--seeds 3] [--lrs 5e-6 1e-5 2e-5] [key.sub=value ...]

An arm's rate is the one that scores best on data.valid with the first seed. Only then is data.test scored.
It writes ablation.json and ablation.png in the config's `out`. Run it again to go on after a stop.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from matplotlib.figure import Figure

import train
from eval import evaluate
from runtime import Runtime
from support.corpus.splits import Splits, load_data
from support.errors import UserError, run_command
from support.run import summaries
from support.stages import load_settings, load_stages
from support.storage import read_json, remove, write_json

ARMS = {
    "grpo": ["capo.mode=off"],  # what the others are compared with
    "units": ["capo.mode=units"],
    "layers": ["capo.mode=layers"],
    "random": ["capo.mode=random"],
    "joint": ["capo.mode=units", "roles.researcher=policy"],
}


def run(args: argparse.Namespace, out: Path, *overrides: str, warm: Path | None = None) -> Path:
    """Train into `out`, or finish what is there. With `warm`, the first stage comes from that run."""
    begun = (out / "config.yaml").exists()
    how = ["--from-stage=rl", f"--from-run={warm}"] if warm and not begun else ["--resume"]
    train.main([f"--config={args.config}", *args.overrides, *overrides, "data.test=null", f"out={out}", *how])
    stage = out / ("rl" if warm else "warm")
    remove(stage / "checkpoints")  # it is finished, and every run's optimiser state would fill a disk
    return stage


def score(stage: Path, data: Splits, split: str) -> Path:
    out = stage / f"eval-{split}"
    evaluate(Runtime(load_settings(stage / "model")), getattr(data, split), out)
    return out


def run_arm(args: argparse.Namespace, folder: Path, arm: str, warm: Path, data: Splits) -> dict[str, Any]:
    def rl(seed: int, lr: float) -> Path:
        own = [f"stages.rl.{setting}" for setting in (*ARMS[arm], f"optim.lr={lr}")]
        return run(args, folder / arm / f"seed-{seed}-lr-{lr}", f"seed={seed}", *own, warm=warm.parent)

    search = {lr: read_json(score(rl(0, lr), data, "valid") / "summary.json")["em"] for lr in args.lrs}
    best = max(search, key=lambda lr: search[lr])
    runs = [str(score(rl(seed, best), data, "test")) for seed in range(args.seeds)]
    return {"lr": best, "valid_em": search, "runs": runs}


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

    folder, data = Path(stages["rl"].out), load_data(stages["rl"].data)
    warm = run(args, folder / "warm", "stages.rl=null")
    results = {arm: run_arm(args, folder, arm, warm, data) for arm in ARMS}
    results["warm start"] = {"lr": None, "runs": [str(score(warm, data, "test"))]}

    print("\n| arm | rate | test EM | against GRPO | 95% interval |\n|---|---|---|---|---|")
    for name, arm in results.items():
        em = arm["em"] = summaries.compare(arm["runs"], results["grpo"]["runs"])["measures"]["em"]
        interval = "[{:+.3f}, {:+.3f}]".format(*em["interval"])
        print(f"| {name} | {arm['lr'] or ''} | {em['mean']:.3f} | {em['difference']:+.3f} | {interval} |")
    write_json(folder / "ablation.json", {"arms": results})
    plot(results, folder / "ablation.png")


if __name__ == "__main__":
    run_command(main)
