"""PPO's critic. With `critic:` in the config, a token's advantage comes from GAE and not from its group.

An episode is its policy calls in order. Its reward falls on the last token, and a call's process reward,
times `process_weight`, on that call's last token. GAE and the value loss are equations 6 and 7 of losses.py.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nanocapo import losses
from nanocapo import model as loading
from nanocapo.config import Critic
from nanocapo.errors import UserError
from nanocapo.learner import Learner
from nanocapo.minibatch import Minibatch, Sample
from nanocapo.records import Episode
from nanocapo.tree import Pack


def estimate_advantages(critic: Learner, batches: Sequence[Minibatch], episodes: Sequence[Episode]) -> None:
    """Give every sample the columns `value`, `advantage` and `return`."""
    config = critic.config
    assert config.critic
    samples = []
    for batch in batches:
        batch.fill("value", functools.partial(_values, critic))
        samples += batch.samples
    assign_gae(samples, episodes, config.critic, config.process_weight)


def assign_gae(
    samples: Sequence[Sample], episodes: Sequence[Episode], settings: Critic, process_weight: float = 0.0
) -> None:
    by_episode = defaultdict(list)
    for sample in samples:
        by_episode[sample.episode].append(sample)
    for index, turns in by_episode.items():
        if episodes[index].overlapped:
            raise UserError(
                "PPO needs an episode's policy calls one after another; use GRPO for parallel calls"
            )
        rewards = torch.cat([_token_rewards(sample, settings, process_weight) for sample in turns])
        rewards[-1] += episodes[index].reward or 0.0
        values = torch.cat([sample.columns["value"] for sample in turns])
        advantages = losses.gae(rewards, values, settings.gamma, settings.lam)
        lengths = [sample.length for sample in turns]
        for sample, part in zip(turns, advantages.split(lengths)):
            sample.columns["advantage"] = part
            sample.columns["return"] = part + sample.columns["value"]

    everything = torch.cat([sample.columns["advantage"] for sample in samples])
    for sample in samples:
        if settings.whiten and len(everything) > 1:
            centred = sample.columns["advantage"] - everything.mean()
            sample.columns["advantage"] = centred / (everything.std() + 1e-8)
        sample.call.advantage = sample.columns["advantage"].mean().item()  # for the record


def _token_rewards(sample: Sample, settings: Critic, process_weight: float) -> Tensor:
    rewards = torch.zeros(sample.length)
    if settings.kl:
        rewards -= settings.kl * (sample.columns["old"] - sample.columns["ref"])
    rewards[-1] += process_weight * (sample.call.process_reward or 0.0)
    return rewards


def explained_variance(samples: Sequence[Sample]) -> dict[str, float]:
    """1 - Var(G - V) / Var(G), before the step. At 0 or below, the critic adds only noise to advantages."""
    returns = torch.cat([sample.columns["return"] for sample in samples])
    values = torch.cat([sample.columns["value"] for sample in samples])
    variance = returns.var(correction=0)
    if variance < 1e-12:
        return {}
    return {"explained_variance": 1 - ((returns - values).var(correction=0) / variance).item()}


def train_critic(critic: Learner, batch: Minibatch, sums: dict[str, float], lr_scale: float) -> float:
    """One optimiser step. It gives 1 if that was skipped as non-finite, and else 0."""
    settings = critic.config.critic
    assert settings

    def pack_losses() -> Iterator[list[Tensor]]:
        for pack in batch.my_packs():
            terms = values = _values(critic, pack)
            if pack.members:
                old_values = batch.column("value", pack, values.device)
                returns = batch.column("return", pack, values.device)
                terms = losses.value_loss(values, old_values, returns, settings.value_clip) / batch.length
            sums["value_loss"] += terms.sum().item()
            yield [terms.sum()]

    return critic.step(pack_losses(), lr_scale * settings.lr)["nonfinite_steps"]


def _values(critic: Learner, pack: Pack) -> Tensor:
    """V [T], read where each token is predicted: it must not see the token that it judges."""
    with loading.autocast(critic.config):
        outputs = critic.model(**pack.inputs(critic.model.device, critic.engine))
    return outputs.logits[0, pack.predictors, 0].float()
