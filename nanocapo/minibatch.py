"""Bookkeeping for an update: the per-token columns of each call, a rank's share of the packs, the metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from nanocapo import distributed
from nanocapo.losses import Tokens
from nanocapo.records import Call
from nanocapo.tree import Pack

_ALREADY_MEANS = ("loss", "value_loss")  # their terms carry a denominator


@dataclass
class Sample:
    """A trained call, with a value for each of its sampled tokens under each name in `columns`."""

    call: Call
    episode: int
    columns: dict[str, Tensor] = field(default_factory=dict)  # weight, advantage, old, ref, value, return...

    @classmethod
    def of(cls, call: Call, episode: int) -> "Sample":
        length = len(call.sampled_ids)
        columns = {
            "advantage": torch.full((length,), call.advantage),
            "episode": torch.full((length,), episode),
            "route": torch.tensor(call.routes),
        }
        if call.logprobs:  # a demonstration has none
            columns["sampler"] = torch.tensor(call.logprobs)
        return cls(call, episode, columns)

    @property
    def length(self) -> int:
        return len(self.call.sampled_ids)


@dataclass
class Minibatch:
    """The calls of one optimiser step."""

    samples: list[Sample]
    packs: list[Pack]  # of all ranks

    @property
    def length(self) -> int:
        return sum(sample.length for sample in self.samples)

    def my_packs(self) -> list[Pack]:
        """This rank's share, padded to the same count on every rank."""
        mine = self.packs[distributed.rank() :: distributed.world_size()]
        while len(mine) < math.ceil(len(self.packs) / distributed.world_size()):
            mine.append(Pack())
        return mine

    def column(self, name: str, pack: Pack, device: torch.device) -> Tensor:
        parts = [self.samples[index].columns[name] for index in pack.members]
        return torch.cat(parts).to(device)

    def tokens(self, pack: Pack, logprob: Tensor, entropy: Tensor) -> Tokens:
        """What a loss is given for one pack."""
        device = logprob.device
        samples = [self.samples[index] for index in pack.members]

        def optional(name: str) -> Tensor | None:
            present = all(name in sample.columns for sample in samples)
            return self.column(name, pack, device) if present else None

        old = optional("old")
        if old is None:
            old = logprob.detach()
        reference = optional("ref")
        lengths = torch.tensor([sample.length for sample in samples])
        return Tokens(
            logprob=logprob,
            old_logprob=old,
            ref_logprob=old if reference is None else reference,
            entropy=entropy,
            advantage=self.column("advantage", pack, device),
            route=self.column("route", pack, device),
            call=torch.tensor(pack.members).repeat_interleave(lengths).to(device),
            episode=self.column("episode", pack, device),
            sampler_logprob=optional("sampler"),
        )

    @torch.no_grad()
    def fill(self, name: str, compute: Callable[[Pack], Tensor]) -> None:
        """A collective: add a column, on every rank, from a forward pass over each pack."""
        mine: dict[int, list[float]] = {}
        for pack in self.my_packs():
            values = compute(pack).tolist()
            start = 0
            for index in pack.members:
                end = start + self.samples[index].length
                mine[index] = values[start:end]
                start = end
        for part in distributed.all_gather(mine):
            for index, values in part.items():
                self.samples[index].columns[name] = torch.tensor(values)

    def all_means(self, sums: dict[str, float]) -> dict[str, float]:
        """A collective: means over the tokens of all ranks, from each rank's sums."""
        means = distributed.all_sum(sums)
        for name in means.keys() - _ALREADY_MEANS:
            means[name] /= self.length
        return means


def add_metrics(sums: dict[str, float], tokens: Tokens, terms: Tensor, metrics: dict[str, Tensor]) -> None:
    """Add a pack's tokens to `sums`: the loss's own metrics, and those that every run logs."""
    metrics = {"loss": terms, "entropy": tokens.entropy, **metrics}
    if tokens.sampler_logprob is not None:
        metrics["sampler_gap"] = (tokens.old_logprob - tokens.sampler_logprob).abs()
    for name, values in metrics.items():
        per_token = torch.as_tensor(values).detach().float().expand_as(terms)
        sums[name] += per_token.sum().item()


def update_metrics(
    rows: Sequence[dict[str, float]], batches: Sequence[Minibatch], lr: float
) -> dict[str, float]:
    """One row for an update, from a row for each of its optimiser steps."""
    if not rows:
        return {"skipped": 1.0}
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    metrics = {name: fmean(values) for name, values in columns.items()}
    metrics |= {
        "lr": lr,
        "nonfinite_steps": sum(columns["nonfinite_steps"]),
        "tokens_flat": 0,
        "tokens_trie": 0,
    }
    for batch in batches:
        for sample in batch.samples:
            metrics["tokens_flat"] += len(sample.call.prompt_ids) + sample.length - 1
        for pack in batch.packs:
            metrics["tokens_trie"] += len(pack.trie)
    return metrics
