"""What a stage says as it runs: its metrics, the progress bar, and what diagnosis.py finds."""

import contextlib
import math
import signal
import sys
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm

from nanocapo import cpu, distributed
from nanocapo.config import Config
from nanocapo.errors import require, warn
from nanocapo.losses import Tokens
from nanocapo.records import Episode
from nanocapo.run.diagnosis import WINDOW, diagnose
from nanocapo.run.folders import best_step, save_checkpoint
from nanocapo.run.report import write_report
from nanocapo.storage import append_rows, read_json, write_json

Row = dict[str, float]


def episode_metrics(episodes: Sequence[Episode], outage: bool = False) -> Row:
    """To log a metric of your own for each step, add it here: the report charts whatever is logged."""
    row = _shares("status", [episode.status for episode in episodes])
    if outage:  # no reward is logged: the outage chose which episodes have one
        return row | {"outage": 1.0}
    calls = [call for episode in episodes for call in episode.trained_calls]
    rewards = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            rewards["reward"].append(episode.reward)
            for part, value in episode.reward_parts.items():
                rewards[f"reward/{part}"].append(value)

    row |= _shares("action", [action for call in calls for action in call.actions])
    if calls:
        row["reply_tokens"] = fmean(len(call.sampled_ids) for call in calls)
        row["replies_cut"] = fmean(call.finish == "length" for call in calls)
        row["no_action"] = fmean(map(ended_without_action, episodes))
    delegated = Counter(record.specialist for episode in episodes for record in episode.delegations)
    for name, count in sorted(delegated.items()):
        row[f"delegations/{name}"] = count / len(episodes)
    row["passages_cut"] = fmean(episode.passages_cut > 0 for episode in episodes)
    for name, values in rewards.items():
        row[name] = fmean(values)
    if rewards:
        row["nonzero_rewards"] = fmean(reward != 0 for reward in rewards["reward"])
    return row


def ended_without_action(episode: Episode) -> bool:
    """A reply that the limit cut inside an action or a thought does not count."""
    if episode.status not in ("malformed", "length") or not episode.trained_calls:
        return False
    last = episode.trained_calls[-1]
    return episode.status == "malformed" or not (last.actions or last.only_thought)


def token_sums(sums: Row, tokens: Tokens, terms: Tensor, loss_metrics: dict[str, Tensor]) -> None:
    """Add a pack's tokens to `sums`: the loss's own metrics, and those that every run logs."""
    metrics = {"loss": terms, "entropy": tokens.entropy, **loss_metrics}
    if tokens.sampler_logprob is not None:
        metrics["sampler_gap"] = (tokens.old_logprob - tokens.sampler_logprob).abs()
    for name, values in metrics.items():
        sums[name] += torch.as_tensor(values).detach().float().expand_as(terms).sum().item()


def update_metrics(rows: Sequence[Row], batches: Sequence[Any]) -> Row:
    """One row for an update, from a row for each of its optimiser steps."""
    if not rows:
        return {"skipped": 1.0}
    names = dict.fromkeys(name for row in rows for name in row)
    metrics = {name: fmean(row[name] for row in rows if name in row) for name in names}
    calls = [call for batch in batches for call in batch.calls]
    return metrics | {
        "nonfinite_steps": sum(row["nonfinite_steps"] for row in rows),
        "tokens_flat": sum(len(call.prompt_ids) + len(call.sampled_ids) - 1 for call in calls),
        "tokens_trie": sum(len(pack.trie) for batch in batches for pack in batch.packs),
    }


def _shares(prefix: str, names: list[str]) -> Row:
    return {f"{prefix}/{name}": count / len(names) for name, count in sorted(Counter(names).items())}


class Monitor:
    """Around a stage's loop. A SIGTERM or Ctrl-C lets the step end and be saved; a second acts at once."""

    def __init__(self, folder: Path, config: Config, last_step: int, policy: Any, critic: Any) -> None:
        self.folder = folder
        self.config = config
        self.times: Row = {}
        self.warned: set[str] = set()  # remedies
        self.shown: dict[str, str] = {}  # beside the bar
        self.signal = 0
        self.policy = policy
        self.critic = critic
        self.phase = ""
        self.unsaved: tuple[int, int] | None = None  # the last finished step, and the optimiser's count then
        pause = 0.1 if sys.stderr.isatty() else 10.0  # in a log file, every redraw stays
        hidden = not distributed.is_main()
        self.bar = tqdm(
            desc=folder.name, total=config.steps, initial=last_step, mininterval=pause, disable=hidden
        )
        self.wandb = self.board = None
        if config.wandb and distributed.is_main():
            record = folder / "wandb.json"
            if not last_step or not record.exists():
                write_json(record, {"id": uuid.uuid4().hex})
            self.wandb = require("wandb", "wandb").init(
                project=config.wandb,
                name=f"{folder.parent.name}/{folder.name}",
                config=config.model_dump(),
                id=read_json(record)["id"],
                resume="allow",
            )
        if config.tensorboard and distributed.is_main():
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = writer(folder / "tensorboard", purge_step=last_step + 1 if last_step else 0)

    def __enter__(self) -> Self:
        self.handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self.handlers[number] = signal.signal(number, self._on_signal)
        return self

    def _on_signal(self, number: int, _: Any) -> None:
        # torchrun passes on a Ctrl-C that its workers have already had from the terminal.
        if self.signal and distributed.world_size() == 1:
            raise KeyboardInterrupt
        self.signal = number

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        # A rollout fails on every rank at once, but an update may fail on one, which cannot save alone.
        is_shared = self.phase != "update" or distributed.world_size() == 1
        if (
            isinstance(error, Exception)
            and is_shared
            and self.unsaved
            and self.unsaved[1] == self._optimiser_steps()
        ):
            self._save(self.unsaved[0])
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        self.bar.close()
        if self.wandb:
            self.wandb.finish()
        if self.board:
            self.board.close()

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        self.phase = phase
        start = time.perf_counter()
        yield
        self.times[f"time/{phase}"] = seconds = time.perf_counter() - start
        # Demonstrations are written once, so they stay out of the bar's estimate of the time left.
        if (self.config.kind, phase) == ("sft", "rollout") and not self.bar.disable:
            self.bar.start_t += seconds
            self.bar.last_print_t += seconds

    def log_and_save(self, step: int, metrics: Row) -> None:
        config = self.config
        row = {name: value for name, value in metrics.items() if math.isfinite(value)}  # JSON has no NaN
        row |= self.times
        self.times = {}
        if distributed.is_main():
            self._log(step, row)
        if config.memory.release_every and step % config.memory.release_every == 0:
            cpu.release_memory()

        stop = max(distributed.all_gather(self.signal))
        is_finished = step > 0 and "outage" not in row  # a resume takes a step that an outage cost again
        if is_finished:
            self.unsaved = step, self._optimiser_steps()
        due = is_finished and step % config.checkpoints.every == 0
        if step and (best := config.checkpoints.best) in row:
            due |= step == distributed.broadcast_from_main(lambda: best_step(self.folder, best, step))
        if due or (stop and step) or step == config.steps:
            self._save(step)
        if stop:
            self.bar.close()
            distributed.broadcast_from_main(
                lambda: print("stopped and saved; go on with --resume", file=sys.stderr)
            )
            sys.exit(128 + stop)

    def _optimiser_steps(self) -> int:
        return self.policy.steps + (self.critic.steps if self.critic else 0)

    def _save(self, step: int) -> None:
        self.unsaved = None
        save_checkpoint(self.folder, step, self.policy, self.critic)
        distributed.broadcast_from_main(lambda: write_report(self.folder.parent))

    def _log(self, step: int, row: Row) -> None:
        append_rows(self.folder.parent / "metrics.jsonl", [{"stage": self.folder.name, "step": step, **row}])
        if self.wandb:
            self.wandb.log(row, step=step)
        if self.board:
            for name, value in row.items():
                self.board.add_scalar(name, value, step)
        shown = ("loss", "reward", self.config.checkpoints.best or "valid/f1")
        self.shown |= {name: f"{row[name]:.3f}" for name in shown if name in row}
        self.bar.set_postfix(self.shown, refresh=False)
        self.bar.update(step > 0)
        if step == WINDOW or step % self.config.checkpoints.every == 0 or "valid/f1" in row:
            for evidence, remedy in diagnose(self.folder, self.config):
                if remedy not in self.warned:
                    self.warned.add(remedy)
                    warn(f"step {step}: {evidence}; {remedy}")
