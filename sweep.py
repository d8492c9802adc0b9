"""Did a change help? Train every arm with every seed, and compare each arm with the first.

    python sweep.py --config multihop_short --vary stages.rl.capo.mode=off,units --seeds 3 --out runs/capo

Several --vary make a grid, and several --config files are arms too. Stages that arms have in common are
trained once. Run it again to go on after a stop. It writes summary.json and report.html; see docs/sweeps.md.
"""

import argparse
import itertools
import re
from collections import Counter
from pathlib import Path

from nanocapo import preflight
from nanocapo.config import Stages, dump_stages, load_stages
from nanocapo.errors import UserError, run_command
from nanocapo.run.jobs import Job, run_jobs, sole_sweep, train_job, trained_as
from nanocapo.run.scores import MEASURES
from nanocapo.run.sweep_report import Arm, format_sweep, summarize_sweep, write_sweep
from nanocapo.storage import digest

_MAX_RUNS = 500


def _arms(args: argparse.Namespace) -> dict[str, list[str]]:
    """Each arm's name, and its arguments to train.py."""
    axes = [_choices(text) for text in args.vary]
    keys = [axis[0].partition("=")[0] for axis in axes]
    fixed = [override.partition("=")[0] for override in args.overrides]
    for key in keys + fixed:
        if key.rpartition(".")[2] in ("seed", "out") and not key.endswith("data.seed"):
            raise UserError(f"a sweep sets {key} itself; use --seeds and --out")
    if twice := [key for key in keys if (keys + fixed).count(key) > 1]:
        raise UserError(f"{twice[0]} is set twice; give all of its values in one --vary")

    arms = {}
    for config, *choices in itertools.product(args.config, *axes):
        named = [config] if len(args.config) > 1 or not choices else []
        name = ", ".join(named + choices)
        if name in arms:
            raise UserError(f"the arm {name} is given twice; give it once")
        arms[name] = [config, *sorted([*args.overrides, *choices], key=_specificity)]
        if len(arms) * args.seeds > _MAX_RUNS:
            raise UserError(f"that is over {_MAX_RUNS} runs; vary less, or use fewer seeds")
    return arms


def _specificity(override: str) -> int:
    """General ones go first, or `harness=search` would undo `harness.k=5`."""
    return override.partition("=")[0].count(".")


def _choices(text: str) -> list[str]:
    """`a=1,[2,3]` gives `a=1` and `a=[2,3]`: a comma inside brackets or double quotes is part of a value."""
    key, _, listed = text.partition("=")
    values = [""]
    depth = 0
    for piece in re.findall(r'"[^"]*"|.', listed):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    if not key or not all(value.strip() for value in values):
        raise UserError(f"--vary {text} lacks a key or a value; write --vary KEY=A,B")
    return [f"{key.strip()}={value.strip()}" for value in values]


def _check(arms: dict[str, list[str]]) -> None:
    """Every mistake that can be found before the first run starts."""
    seen: dict[str, str] = {}
    for name, (config, *overrides) in arms.items():
        stages = load_stages(config, overrides)
        preflight.check(stages)
        data = list(stages.values())[-1].data
        if not (data.test or data.split.test):
            raise UserError(f"the arm {name} has no test questions to be compared on; set data.test")
        twin = seen.setdefault(dump_stages(stages), name)
        if twin != name:
            raise UserError(f"the arms {twin} and {name} have the same settings; give each once")


def _beginnings(stages: Stages) -> list[str]:
    """For each stage, a hash of it and of those before it."""
    settings = []
    hashes = []
    for name, config in stages.items():
        settings.append((name, trained_as(config)))
        hashes.append(digest(settings))
    return hashes


def _plan(arms: dict[str, list[str]], seeds: int, out: Path) -> tuple[list[Job], list[Arm]]:
    """A job for each arm and seed, and before them one for each point at which arms part ways."""
    runs = []
    for seed in range(seeds):  # seed by seed, so that a first comparison comes early
        for name, (config, *overrides) in arms.items():
            overrides.append(f"seed={seed}")
            runs.append((name, seed, config, overrides, load_stages(config, overrides)))
    users = Counter(beginning for *_, stages in runs for beginning in _beginnings(stages))

    jobs: dict[Path, Job] = {}
    results = {name: Arm(name, []) for name in arms}
    for name, seed, config, overrides, stages in runs:
        names = list(stages)
        beginnings = _beginnings(stages)
        source = None
        for count, (beginning, longer) in enumerate(itertools.pairwise(beginnings), 1):
            if users[beginning] > users[longer]:  # some run goes another way from here
                folder = out / "shared" / f"{names[count - 1]}-{beginning[:8]}"
                later = [f"stages.{stage}=null" for stage in names[count:]]
                source = jobs.setdefault(folder, train_job(folder, config, overrides + later, source))
        folder = out / _folder_name(name) / f"seed-{seed}"
        jobs[folder] = train_job(folder, config, overrides, source)
        results[name].runs.append(jobs[folder])
    return list(jobs.values()), list(results.values())


def _folder_name(arm: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_.=]+", "-", arm).strip("-.")
    return f"{readable[-60:]}-{digest(arm)[:4]}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train several arms and seeds, and compare them.")
    parser.add_argument("--config", required=True, action="append", metavar="FILE")
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="0 to N - 1 (default: 3)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--metric", choices=MEASURES, help="the score to lead with (default: by the reward)")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value", help="for every arm")
    args = parser.parse_intermixed_args()
    if args.seeds < 1:
        raise UserError("--seeds must be 1 or more")
    return args


def main() -> None:
    args = _arguments()
    arguments = _arms(args)
    _check(arguments)
    jobs, arms = _plan(arguments, args.seeds, args.out)
    reward = list(arms[0].runs[0].stages.values())[-1].reward.name
    metric = args.metric or ("retrieval_recall" if reward == "evidence" else "f1")

    with sole_sweep(args.out) as lock:
        run_jobs(jobs, lock)
        summary = summarize_sweep(arms, metric, args.out)
        write_sweep(summary, arms, args.out)
    print(format_sweep(summary), f"report: {args.out / 'report.html'}", sep="\n")
    if any(job.error for job in jobs):
        raise UserError("some runs failed, as listed above; fix the cause, and run this again")


if __name__ == "__main__":
    run_command(main)
