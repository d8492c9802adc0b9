"""The loss mathematics, as pure tensor functions. To try a new loss, copy `clipped` into a file of your own.

(1) advantage    A = (R - mean R) / std R                      over a group
(2) ratio        r = exp(log p - log p_old)
(3) surrogate    L = -min(r A, clip(r, 1 - low, 1 + high) A)
(4) KL           k = exp(d) - d - 1,  d = log p_ref - log p    never negative
(5) token loss   L + kl x k - entropy x H
(6) GAE          A_t = delta_t + gamma lambda A_t+1,  delta_t = r_t + gamma V_t+1 - V_t
(7) value loss   max((V - G)^2, (V_old + clip(V - V_old, -c, c) - G)^2) / 2
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # past this a ratio means nothing, and soon overflows
SAME_REWARD = 1e-9  # closer than this, as 0.1 + 0.2 is to 0.3, two rewards are equal


@dataclass
class Tokens:
    """What a loss is given: the sampled tokens of some whole calls. Every field is [T]."""

    logprob: Tensor  # under the weights being trained; with `entropy`, all that carries gradient
    old_logprob: Tensor  # under the weights that sampled it
    ref_logprob: Tensor  # under the stage's starting weights
    entropy: Tensor
    advantage: Tensor
    route: Tensor  # records.ACTION or records.ARGS
    call: Tensor  # equal for the tokens of one call
    episode: Tensor  # equal for the tokens of one episode


Terms = tuple[Tensor, dict[str, Tensor]]  # the loss of each token, and metrics to average over tokens


def grpo(rewards: Tensor, scale: bool = True) -> Tensor:
    """Equation 1, for one group's rewards [G]. `scale: false` leaves out the division (Dr. GRPO)."""
    if rewards.max() - rewards.min() < SAME_REWARD:  # or rounding, divided by its own size, would be near 1
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    return centred / rewards.std() if scale else centred


def clipped(
    tokens: Tokens, clip_low: float = 0.2, clip_high: float = 0.2, kl: float = 0.0, entropy: float = 0.0
) -> Terms:
    """Equations 2 to 5: the loss of GRPO and PPO, and of DAPO with `clip_high: 0.28`."""
    ratio = (tokens.logprob - tokens.old_logprob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = -ratio * tokens.advantage
    limited = -ratio.clamp(1 - clip_low, 1 + clip_high) * tokens.advantage
    divergence = kl_estimate(tokens.logprob, tokens.ref_logprob)
    terms = torch.maximum(plain, limited) + kl * divergence
    if entropy:  # its backward pass runs over the whole vocabulary, so do not pay for it at weight 0
        terms = terms - entropy * tokens.entropy
    return terms, {"kl": divergence, "clip_fraction": (limited > plain).float()}


def nll(tokens: Tokens) -> Terms:
    """The loss of SFT."""
    return -tokens.logprob, {}


def kl_estimate(logprob: Tensor, ref_logprob: Tensor) -> Tensor:
    """Equation 4."""
    d = (ref_logprob - logprob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return d.exp() - d - 1


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Equation 6, over one episode's sampled tokens [T]. Observations are not steps: no discount."""
    deltas = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages = [0.0]
    for delta in reversed(deltas.tolist()):
        advantages.append(delta + gamma * lam * advantages[-1])
    return values.new_tensor(advantages[:0:-1])


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Equation 7, per token."""
    limited = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns) ** 2, (limited - returns) ** 2) / 2


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft limit: 0 up to `limit - buffer` tokens, then down a straight line to -1 at `limit`."""
    return -min(max(length - (limit - buffer), 0) / buffer, 1.0)


ADVANTAGES = {"grpo": grpo}
LOSSES = {"clipped": clipped}
