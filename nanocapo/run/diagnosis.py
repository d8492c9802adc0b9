"""Why a stage did not learn, read from its metrics. Each finding names the evidence, then the remedy."""

from pathlib import Path
from statistics import fmean

import numpy as np

from nanocapo.config import Config
from nanocapo.storage import Record, read_json, read_rows

WINDOW = 5  # steps that a mean is taken over; fewer show nothing, unless the stage has no more
Finding = tuple[str, str]  # the evidence, and the remedy


def logged_rows(stage: Path) -> list[Record]:
    return [row for row in read_rows(stage.parent / "metrics.jsonl") if row["stage"] == stage.name]


def exported(stage: Path) -> Record:
    return read_json(stage / "export.json") if (stage / "export.json").exists() else {}


def diagnose(stage: Path, config: Config) -> list[Finding]:
    """Nothing, for a healthy stage."""
    rows = logged_rows(stage)
    steps = [row for row in rows if row["step"] and "critic_warmup" not in row]
    if not rows or rows[-1]["step"] < min(WINDOW, config.steps):
        return []
    # A collapse comes first, since it brings about the other faults.
    first = collapse(rows, config) or (weak_signal(steps) if config.kind == "rl" else None)
    found = [first] if first else []

    outages = len(series(steps, "outage"))
    nonfinite = sum(count > 0 for count in series(steps, "nonfinite_steps"))
    tied = len(series(steps, "skipped")) - outages
    skipped = f"of {len(steps)} updates were skipped"
    if outages:
        found.append((f"{outages} {skipped} for a failing service", "check its server"))
    if nonfinite:
        found.append((f"{nonfinite} {skipped} for a NaN or inf gradient", "check the loss, or the rate"))
    if tied > (len(steps) - outages) / 2:  # now and then is no fault
        found.append((f"{tied} {skipped} for no reward variance", "read a step's episodes in the report"))
    gaps = series(steps, "sampler_gap")
    if gaps and fmean(gaps[-WINDOW:]) > max(3 * fmean(gaps[:WINDOW]), 0.05):
        found.append(("the sampler gap is growing", "try precision=fp32 to see if rounding is the cause"))
    if (share := exported(stage).get("survives_rounding", 1)) < 0.5:
        evidence = f"only {share:.0%} of the change to the weights survives rounding to bf16"
        found.append((evidence, "raise optim.lr, or score with precision=fp32"))
    return found


def collapse(rows: list[Record], config: Config) -> Finding | None:
    """A curve that has fallen to under half its peak, by more than its noise."""
    valid = series(rows, "valid/f1")
    questions = min(series(rows, "valid_questions"), default=np.inf)
    standard_error = (max(valid, default=0) / questions) ** 0.5  # at most
    curves = {"valid/f1": (valid, 1, max(2 * standard_error, 0.05))}  # values, smoothing, noise
    if config.kind == "rl":  # in SFT, the episodes are the teacher's
        finished = [row.get("status/ok", 0.0) for row in rows if "reward" in row]
        curves["the share of episodes that finish"] = (finished, WINDOW, 0.4)
        rewards = series(rows, "reward")
        if len(rewards) > WINDOW and "curriculum" not in config.tasks.name:  # that gets harder by design
            curves["the reward"] = (rewards, WINDOW, 2 * float(np.std(np.diff(rewards))))
    for name, (values, window, noise) in curves.items():
        if len(values) > 1:
            smooth = np.convolve(values, np.ones(window), "valid") / min(window, len(values))
            peak = max(values[0], smooth.max())  # the very first update can end it all
            last = fmean(values[1:][-window:])
            if peak > 0 and last < peak / 2 and peak - last > noise:
                return f"{name} collapsed from {peak:.2f} to {last:.2f}", "lower optim.lr"
    return None


def weak_signal(rows: list[Record]) -> Finding | None:
    """Why the latest episodes teach little: the first that holds, since each brings about those after it."""
    latest = [row for row in rows if "reward" in row][-WINDOW:]
    if not latest:
        return None

    def mean(metric: str, default: float = 0.0) -> float:
        return fmean(row.get(metric, default) for row in latest)

    if (share := mean("no_action")) > 0.5:
        return f"{share:.0%} of episodes ended on a reply that is no action", "add a warm start, by SFT"
    if (share := mean("replies_cut")) > 0.25:
        return f"{share:.0%} of replies were cut at the limit", "raise budget.reply"
    if (share := mean("status/length")) > 0.5:
        return f"{share:.0%} of episodes ran out of room", "raise budget.context"
    if (share := mean("status/out_of_turns")) > 0.75:
        return f"{share:.0%} of episodes ran out of turns", "raise harness.turns"
    if mean("groups_with_variance", default=1.0) >= 0.1 and mean("skipped") < 1:
        return None
    if mean("nonzero_rewards") < 0.1:
        return "nearly every group is all wrong", "use a better warm start, or easier questions"
    if mean("reward") > 0.9:
        return "nearly every group is all right", "use harder questions"
    return "the episodes of a group score alike", "raise sampling.temperature or group_size"


def series(rows: list[Record], metric: str) -> list[float]:
    return [row[metric] for row in rows if metric in row]
