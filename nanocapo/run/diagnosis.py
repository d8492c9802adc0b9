"""Why a stage did not learn, read from its metrics. Each finding names the evidence, then the remedy."""

from pathlib import Path
from statistics import fmean

import numpy as np

from nanocapo.config import Config
from nanocapo.storage import Record, read_json, read_rows

WINDOW = 5  # steps that a mean is taken over; fewer show nothing, unless the stage has no more


def logged_rows(stage: Path) -> list[Record]:
    return [row for row in read_rows(stage.parent / "metrics.jsonl") if row["stage"] == stage.name]


def diagnose(stage: Path, rows: list[Record], config: Config) -> list[str]:
    """Nothing, for a healthy stage."""
    has_run = rows and rows[-1]["step"] >= min(WINDOW, config.steps)
    found = causes(rows, config) if has_run else []
    export = stage / "export.json"
    if export.exists() and (share := read_json(export)["survives_rounding"]) < 0.5:
        found.append(
            f"only {share:.0%} of the change to the weights survives rounding to bf16, so the scores "
            "understate it; score with precision=fp32, or raise optim.lr"
        )
    return found


def causes(rows: list[Record], config: Config) -> list[str]:
    found = list(filter(None, [main_cause(rows, config)]))
    steps = [row for row in rows if row["step"]]
    skips = {
        "lost too many episodes to a failing service": sum("outage" in row for row in steps),
        "had a NaN or inf gradient; check the loss, or lower optim.lr": sum(
            row.get("nonfinite_steps", 0) > 0 for row in steps
        ),
    }
    tied = sum("skipped" in row and "outage" not in row for row in steps)
    if tied > len(steps) / 2:  # now and then is no fault
        skips["had no reward variance"] = tied
    for reason, count in skips.items():
        if count:
            found.append(f"{count} of {len(steps)} updates were skipped: they {reason}")
    gaps = series(rows, "sampler_gap")
    if gaps and fmean(gaps[-WINDOW:]) > max(3 * fmean(gaps[:WINDOW]), 0.05):
        found.append("the sampler gap is growing; try precision=fp32 to see whether rounding is the cause")
    return found


def main_cause(rows: list[Record], config: Config) -> str | None:
    """The first that holds, since each brings about those after it."""
    rewards = series(rows, "reward")
    noise = float(np.std(np.diff(rewards))) if len(rewards) > 2 else np.inf
    finished = [row.get("status/ok", 0.0) for row in rows if "reward" in row]
    curves = {  # each with its smoothing, and the least fall that is no accident
        "valid/f1": (series(rows, "valid/f1"), 1, 0.05),
        "the share of episodes that finish": (finished, WINDOW, 0.4),
        "the reward": (rewards, WINDOW, 2 * noise),
    }
    for name, (values, window, least) in curves.items():
        if len(values) > 1:
            smooth = np.convolve(values, np.ones(window), "valid") / min(window, len(values))
            peak = max(values[0], smooth.max())  # one bad update can end it all
            last = fmean(values[1:][-window:])
            if 0 <= last < peak / 2 and peak - last > least:
                return f"{name} collapsed from {peak:.2f} to {last:.2f}; lower optim.lr"
    if config.kind == "sft" or not rewards:
        return None

    def recent(metric: str) -> float:
        return fmean(series(rows, metric)[-WINDOW:] or [np.nan])

    if (share := recent("no_action")) > 0.5:
        return f"{share:.0%} of episodes ended on a reply that is no action; add a warm start (an sft stage)"
    if (share := recent("replies_cut")) > 0.25:
        return f"{share:.0%} of replies were cut at the limit; raise budget.reply, or budget.context"
    if recent("groups_with_variance") < 0.1:
        if recent("nonzero_rewards") < 0.1:
            return "nearly every group is all wrong; use a better warm start, or easier questions"
        if recent("reward") > 0.9:
            return "nearly every group is all right, which teaches nothing; use harder questions"
        return "the episodes of a group score alike; raise sampling.temperature or group_size"
    return None


def series(rows: list[Record], metric: str) -> list[float]:
    return [row[metric] for row in rows if metric in row]
