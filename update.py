"""From scored episodes to new weights: advantages, packs, the loss of each route, optimiser steps.

Every rank holds every episode, so all derive the same advantages, denominators and skips without talking.
Each then computes its own share of the packs.
"""

import functools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import losses
from learner import Learner
from runtime import LocalModel
from support import models, ranks
from support.config import Config, Critic
from support.errors import UserError
from support.plugins import load_plug
from support.records import ACTION, ARGS, Call, Episode
from tree import Pack, pack_calls, token_logprobs


def assign_advantages(
    episodes: Sequence[Episode], advantage: Callable[..., Tensor], process_weight: float
) -> None:
    """Outcome advantage within each group, an episode counting once; plus each call's process advantage.

    Process rewards are compared among the group's calls of the same role and index.
    """
    groups = defaultdict(list)
    for episode in episodes:
        if not episode.void:
            groups[episode.group].append(episode)
    for group in groups.values():
        outcome = advantage(torch.tensor([episode.reward for episode in group], dtype=torch.float64))
        peers = defaultdict(list)
        for episode, value in zip(group, outcome.tolist(), strict=True):
            made = Counter[str]()
            for call in episode.trained_calls:
                call.advantage = value
                made[call.role] += 1
                if call.process_reward is not None:
                    peers[call.role, made[call.role]].append(call)
        for calls in peers.values():
            process = losses.grpo(torch.tensor([call.process_reward for call in calls], dtype=torch.float64))
            for call, value in zip(calls, process.tolist()):
                call.advantage += process_weight * value


@dataclass
class Sample:
    """A trained call, with a value for each of its sampled tokens under each name in `columns`."""

    call: Call
    episode: int
    columns: dict[str, Tensor] = field(default_factory=dict)  # weight, advantage, old, ref, value, return...


@dataclass
class Minibatch:
    samples: list[Sample]
    packs: list[Pack]  # of all ranks

    def my_packs(self) -> list[Pack]:
        """Padded to the same count on every rank."""
        mine = self.packs[ranks.rank() :: ranks.world_size()]
        return mine + [Pack() for _ in range(math.ceil(len(self.packs) / ranks.world_size()) - len(mine))]

    def column(self, name: str, pack: Pack, device: torch.device) -> Tensor:
        return torch.cat([self.samples[i].columns[name] for i in pack.members]).to(device)

    @torch.no_grad()
    def fill(self, name: str, compute: Callable[[Pack], Tensor]) -> None:
        """Add a column, on every rank, from a forward pass over each pack."""
        mine: dict[int, list[float]] = {}
        for pack in self.my_packs():
            lengths = [len(self.samples[i].call.sampled_ids) for i in pack.members]
            mine |= dict(zip(pack.members, (x.tolist() for x in compute(pack).split(lengths or [0]))))
        for part in ranks.gather(mine):
            for index, values in part.items():
                self.samples[index].columns[name] = torch.tensor(values)


class Updater:
    def __init__(self, config: Config, policy: Learner, reference: Callable[[], LocalModel]) -> None:
        self.config, self.policy, self.reference = config, policy, reference
        self.critic = Learner(config, policy.engine, critic=True) if config.critic else None
        self.loss = load_loss(config)
        self.temperature = config.sampling.temperature if config.kind == "rl" else 1.0

        # A user's loss may read anything. Ours says in its settings what it needs.
        rl, own = config.kind == "rl", config.loss.name not in losses.LOSSES
        settings = getattr(self.loss, "keywords", {})
        self.needs_reference = rl and bool(own or settings.get("kl") or (config.critic and config.critic.kl))
        self.needs_every_call = bool(
            not rl or self.needs_reference or settings.get("entropy") or config.critic
        )

    def update(self, episodes: Sequence[Episode], step: int) -> dict[str, float]:
        optim = self.config.optim
        episodes = [episode for episode in episodes if not episode.void and episode.trained_calls]
        batches = self.minibatches(episodes, step)
        if not batches:
            return {"skipped": 1.0}

        for batch in batches:
            # In a single pass the old log-probs are the new ones, and need no pass of their own.
            if len(batches) * optim.epochs > 1 or (self.config.critic and self.config.critic.kl):
                batch.fill("old", lambda pack: self._logprobs(pack)[0])
            if self.needs_reference:
                batch.fill("ref", self._reference_logprobs)
            if self.critic:
                batch.fill("value", self._values)
        if self.config.critic:
            assign_gae([s for batch in batches for s in batch.samples], episodes, self.config.critic)

        scale, rows = schedule(step, self.config), []
        for batch in batches * optim.epochs:
            sums: dict[str, float] = defaultdict(float)
            row = self.policy.step(self.policy_losses(batch, sums), scale * optim.lr)
            if self.critic and self.config.critic:
                critic_row = self.critic.step(self._critic_losses(batch, sums), scale * self.config.critic.lr)
                row["nonfinite_steps"] += critic_row["nonfinite_steps"]
            tokens = sum(len(sample.call.sampled_ids) for sample in batch.samples)
            # The losses carry their denominators already. All else is a sum over tokens.
            for name, total in ranks.total(sums).items():
                row[name] = total if name in ("loss", "value_loss") else total / tokens
            rows.append(row)

        keys = dict.fromkeys(key for row in rows for key in row)
        metrics = {key: fmean(row[key] for row in rows if key in row) for key in keys}
        calls = [sample.call for batch in batches for sample in batch.samples]
        return metrics | {
            "lr": scale * optim.lr,
            "nonfinite_steps": sum(row["nonfinite_steps"] for row in rows),
            "tokens_flat": sum(len(call.prompt_ids) + len(call.sampled_ids) - 1 for call in calls),
            "tokens_trie": sum(len(pack.trie) for batch in batches for pack in batch.packs),
        }

    def minibatches(self, episodes: Sequence[Episode], step: int) -> list[Minibatch]:
        config, order, batches = self.config, list(range(len(episodes))), []
        if config.optim.minibatches > 1:
            random.Random(f"{config.seed} {step}").shuffle(order)
        for first in range(config.optim.minibatches):
            chosen = order[first :: config.optim.minibatches]
            samples = [Sample(call, i) for i in chosen for call in episodes[i].trained_calls]
            _weigh(samples, config)
            # A call with no advantage has no gradient. It still counts in the denominators, set above.
            samples = [sample for sample in samples if self.needs_every_call or sample.call.advantage]
            together = [sample.episode for sample in samples] if config.memory.pack_whole_episodes else None
            packs = pack_calls(
                [sample.call for sample in samples], config.memory, self.policy.engine, together
            )
            batches += [Minibatch(samples, packs)] if samples else []
        return batches

    def policy_losses(self, batch: Minibatch, sums: dict[str, float]) -> Iterator[list[Tensor]]:
        """Pack by pack, the loss of each route (or their sum, without CAPO). Metrics add up in `sums`."""
        return (self._pack_losses(batch, pack, sums) for pack in batch.my_packs())

    def _pack_losses(self, batch: Minibatch, pack: Pack, sums: dict[str, float]) -> list[Tensor]:
        logprob, entropy = self._logprobs(pack)
        if not pack.members:
            return [logprob.sum()] * (2 if self.policy.routing else 1)  # zero, but joined to the graph

        samples, device = [batch.samples[i] for i in pack.members], logprob.device
        column = functools.partial(batch.column, pack=pack, device=device)
        lengths = torch.tensor([len(sample.call.sampled_ids) for sample in samples])
        old = column("old") if "old" in samples[0].columns else logprob.detach()
        tokens = losses.Tokens(
            logprob=logprob,
            old_logprob=old,
            ref_logprob=column("ref") if self.needs_reference else old,
            entropy=entropy,
            advantage=column("advantage"),
            route=column("route"),
            call=torch.tensor(pack.members).repeat_interleave(lengths).to(device),
            episode=torch.tensor([sample.episode for sample in samples])
            .repeat_interleave(lengths)
            .to(device),
        )
        terms, metrics = self.loss(tokens)
        if terms.shape != logprob.shape:
            raise UserError(f"loss {self.config.loss.name} must return one term a token; do not reduce them")
        terms = terms * column("weight")

        metrics = {"loss": terms, "entropy": entropy, **metrics}
        if all(sample.call.logprobs for sample in samples):
            metrics["sampler_gap"] = (old - column("sampler")).abs()
        for name, values in metrics.items():
            sums[name] += torch.as_tensor(values).detach().float().expand_as(terms).sum().item()
        return (
            [terms[tokens.route == r].sum() for r in (ARGS, ACTION)] if self.policy.routing else [terms.sum()]
        )

    def _critic_losses(self, batch: Minibatch, sums: dict[str, float]) -> Iterator[list[Tensor]]:
        assert self.config.critic
        tokens = sum(len(sample.call.sampled_ids) for sample in batch.samples)
        for pack in batch.my_packs():
            terms = values = self._values(pack)
            if pack.members:
                old, returns = (batch.column(name, pack, values.device) for name in ("value", "return"))
                terms = losses.value_loss(values, old, returns, self.config.critic.value_clip) / tokens
            sums["value_loss"] += terms.sum().item()
            yield [terms.sum()]

    def _logprobs(self, pack: Pack) -> tuple[Tensor, Tensor]:
        with models.autocast(self.config):
            return token_logprobs(self.policy.model, pack, self.policy.engine, self.temperature)

    def _reference_logprobs(self, pack: Pack) -> Tensor:
        reference = self.reference()
        with reference.weights():
            return token_logprobs(reference.model, pack, reference.engine, self.temperature)[0]

    def _values(self, pack: Pack) -> Tensor:
        """V [T], read where each token is predicted: it must not see the token that it judges."""
        assert self.critic
        with models.autocast(self.config):
            outputs = self.critic.model(**pack.inputs(self.critic.model.device, self.critic.engine))
        return outputs.logits[0, pack.predictors, 0].float()

    def state(self) -> dict[str, Any]:
        return {"policy": self.policy.state()} | ({"critic": self.critic.state()} if self.critic else {})


def load_loss(config: Config) -> Callable[[losses.Tokens], losses.Terms]:
    return losses.nll if config.kind == "sft" else load_plug(config.loss, "loss", losses.LOSSES, takes=1)


def _weigh(samples: Sequence[Sample], config: Config) -> None:
    """Give each token its weight in the loss, 1 / denominator, so that packs and ranks can simply be summed.

    The denominator counts the tokens of the minibatch, or of the episode (times the number of episodes);
    with `capo.denominator: route`, only those of the token's own route.
    """
    by_episode = config.optim.average == "episode"
    by_route = config.capo.mode != "off" and config.capo.denominator == "route"
    episodes = len({sample.episode for sample in samples}) if by_episode else 1
    pools = [
        [(sample.episode if by_episode else 0, route if by_route else 0) for route in sample.call.routes]
        for sample in samples
    ]
    sizes = Counter(pool for keys in pools for pool in keys)
    for sample, keys in zip(samples, pools):
        sample.columns = {
            "weight": torch.tensor([1 / (sizes[pool] * episodes) for pool in keys]),
            "advantage": torch.full((len(keys),), sample.call.advantage),
            "route": torch.tensor(sample.call.routes),
            "sampler": torch.tensor(sample.call.logprobs),
        }


def assign_gae(samples: Sequence[Sample], episodes: Sequence[Episode], settings: Critic) -> None:
    """PPO's advantages and returns. An episode is its policy calls in order, rewarded on the last token."""
    by_episode = defaultdict(list)
    for sample in samples:
        by_episode[sample.episode].append(sample)
    for index, own in by_episode.items():
        if episodes[index].overlapped:
            raise UserError(
                "PPO needs an episode's policy calls one after another; use GRPO for parallel calls"
            )
        column = {name: torch.cat([sample.columns[name] for sample in own]) for name in own[0].columns}
        values = column["value"]
        rewards = -settings.kl * (column["old"] - column["ref"]) if settings.kl else torch.zeros_like(values)
        rewards[-1] += episodes[index].reward or 0.0
        advantages = losses.gae(rewards, values, settings.gamma, settings.lam)
        for sample, part in zip(own, advantages.split([len(sample.call.sampled_ids) for sample in own])):
            sample.columns |= {"advantage": part, "return": part + sample.columns["value"]}

    everything = torch.cat([sample.columns["advantage"] for sample in samples])
    for sample in samples:
        if settings.whiten and len(everything) > 1:
            sample.columns["advantage"] = (sample.columns["advantage"] - everything.mean()) / (
                everything.std() + 1e-8
            )
        sample.call.advantage = sample.columns["advantage"].mean().item()  # for the record


def schedule(step: int, config: Config) -> float:
    """The share of the learning rate at a step, counted from 1."""
    warmup = config.optim.warmup
    if step <= warmup:
        return step / warmup
    return (config.steps - step + 1) / (config.steps - warmup) if config.optim.decay == "linear" else 1.0
