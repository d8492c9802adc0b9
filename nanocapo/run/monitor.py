"""What a stage says as it runs: metrics rows, the progress bar, and warnings of the usual collapses."""

import contextlib
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from nanocapo import distributed
from nanocapo.config import Config
from nanocapo.errors import UserError, require, warn
from nanocapo.records import Episode, group_episodes
from nanocapo.storage import append_rows, read_rows

Row = dict[str, float]
WINDOW = 5  # steps at the start of a stage, and at its present end, that are compared

# metric -> (is this a collapse, given its early and its recent mean; what to tell the user)
COLLAPSES: dict[str, tuple[Callable[[float, float], bool], str]] = {
    "groups_with_variance": (
        lambda early, recent: recent == 0,
        "no reward variance in any group; raise group_size or the temperature, or change the questions",
    ),
    "entropy": (
        lambda early, recent: recent < early / 4,
        "entropy is falling away; lower optim.lr, or set loss.kl or loss.entropy",
    ),
    "action/malformed": (
        lambda early, recent: recent > early + 0.1,
        "malformed actions are rising; lower optim.lr, or set loss.kl",
    ),
    "sampler_gap": (
        lambda early, recent: recent > max(3 * early, 0.05),
        "the sampler gap is growing; try precision=fp32 to see whether rounding is the cause",
    ),
}


def episode_metrics(episodes: Sequence[Episode]) -> Row:
    actions = []
    rewards = defaultdict(list)
    for episode in episodes:
        for call in episode.trained_calls:
            actions += call.actions
        if episode.reward is not None:
            rewards["reward"].append(episode.reward)
            for part, value in episode.reward_parts.items():
                rewards[f"reward/{part}"].append(value)

    row = _shares("status", [episode.status for episode in episodes])
    row |= _shares("action", actions)
    row["passages_cut"] = fmean(episode.passages_cut > 0 for episode in episodes)
    for name, values in rewards.items():
        row[name] = fmean(values)
    if rewards:
        row["nonzero_rewards"] = fmean(reward != 0 for reward in rewards["reward"])
    return row


def rollout_metrics(
    episodes: Sequence[Episode], informative_groups: int, refills: int, config: Config
) -> Row:
    if not episodes:
        raise UserError(f"the task source {config.tasks.name} gave no task; return env.size of them")
    finished = any(episode.status == "ok" for episode in episodes)
    if finished and not any(episode.trained_calls for episode in episodes):
        raise UserError("the harness made no call to a role that the policy serves; check roles")
    row = episode_metrics(episodes) | {"refills": refills}
    if config.group_size > 1:
        row["groups_with_variance"] = informative_groups / len(group_episodes(episodes))
    return row


def outage_metrics(episodes: Sequence[Episode]) -> Row:
    """No reward is logged: the outage chose which episodes have one."""
    statuses = [episode.status for episode in episodes]
    return _shares("status", statuses) | {"outage": 1.0}


def _shares(prefix: str, names: list[str]) -> Row:
    return {f"{prefix}/{name}": count / len(names) for name, count in sorted(Counter(names).items())}


def collapses(rows: Sequence[Row]) -> list[str]:
    found = []
    if rows and "outage" in rows[-1]:
        found.append("too many episodes were lost to a failing service, so the update is skipped")
    elif rows and "skipped" in rows[-1]:  # nothing at all was learned, so do not wait for a trend
        found.append(COLLAPSES["groups_with_variance"][1])
    if rows and rows[-1].get("nonfinite_steps"):
        found.append("a gradient is NaN or inf, so its update is skipped; check the loss, or lower optim.lr")
    for metric, (collapsed, message) in COLLAPSES.items():
        # An action that was never taken has no column; any other metric is absent only from a skipped step.
        values = [row.get(metric, 0.0) for row in rows if metric in row or metric.startswith("action/")]
        if len(values) >= WINDOW and collapsed(fmean(values[:WINDOW]), fmean(values[-WINDOW:])):
            found.append(message)
    return list(dict.fromkeys(found))


class Monitor:
    def __init__(self, folder: Path, config: Config, done: int) -> None:
        self.path = folder.parent / "metrics.jsonl"
        self.stage = folder.name
        self.config = config
        self.rows = [row for row in read_rows(self.path) if row["stage"] == self.stage]
        self.times: Row = {}
        self.warned: set[str] = set()
        pause = 0.1 if sys.stderr.isatty() else 10.0  # in a log file, every redraw stays
        self.bar = tqdm(
            desc=self.stage,
            total=config.steps,
            initial=done,
            mininterval=pause,
            disable=not distributed.is_main(),
        )
        self.wandb = None
        if config.wandb and distributed.is_main():
            name = f"{folder.parent.name}/{self.stage}"
            self.wandb = require("wandb", "wandb").init(
                project=config.wandb, name=name, config=config.model_dump()
            )

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.times[f"time/{phase}"] = time.perf_counter() - start

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Work that is done once is logged, but kept out of the bar's estimate of the time left."""
        with self.timing("rollout"):
            yield
        if not self.bar.disable:
            self.bar.start_t += self.times["time/rollout"]
            self.bar.last_print_t += self.times["time/rollout"]

    def log(self, step: int, row: Row) -> None:
        row = row | self.times
        self.times = {}
        if not distributed.is_main():
            return
        append_rows(self.path, [{"stage": self.stage, "step": step, **row}])
        if self.wandb:
            self.wandb.log(row, step=step)
        self.bar.set_postfix(
            {key: f"{row[key]:.3f}" for key in ("loss", "reward") if key in row}, refresh=False
        )
        self.bar.update()
        self.rows.append(row)
        for message in collapses(self.rows) if self.config.kind == "rl" else []:
            if message not in self.warned:
                self.warned.add(message)
                warn(f"step {step}: {message}")

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()
