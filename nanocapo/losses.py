"""The loss mathematics: advantages, then the loss of each token. For a new loss, copy `clipped`.

(1) advantage    A = (R - mean R) / std R                      over a group: the episodes of one question
(2) ratio        r = exp(log p - log p_old)
(3) surrogate    L = -min(r A, clip(r, 1 - low, 1 + high) A)
(4) KL           k = exp(d) - d - 1,  d = log p_ref - log p    never negative
(5) token loss   L + kl x k - entropy x H
(6) GAE          A_t = delta_t + gamma lambda A_t+1,  delta_t = r_t + gamma V_t+1 - V_t
(7) value loss   max((V - G)^2, (V_old + clip(V - V_old, -c, c) - G)^2) / 2

GRPO is 1 to 5, and every token of a call has that call's advantage. PPO takes its advantages from 6 instead.
A harness or a reward function may also score single calls: then `process_weight` (0.1) times equation 1 of
those process rewards is added to A.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Literal

import torch
from torch import Tensor

from nanocapo.errors import UserError
from nanocapo.records import Episode, group_episodes

MAX_LOG_RATIO = 20.0  # past this a ratio means nothing, and soon overflows
SAME_REWARD = 1e-9  # closer than this, as 0.1 + 0.2 is to 0.3, two rewards are equal


# Advantages. A function of a group's rewards [G] gives one for each episode.
# If it also takes `episodes`, it may give a list for each episode instead: one for each trained call.


def grpo(rewards: Tensor, scale: bool = True) -> Tensor:
    """Equation 1, for one group's rewards [G]. `scale: false` leaves out the division (Dr. GRPO)."""
    spread = rewards.max() - rewards.min()
    if spread < SAME_REWARD:  # or rounding, divided by its own size, would be near 1
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    return centred / rewards.std() if scale else centred


def by_turn(
    rewards: Tensor,
    episodes: Sequence[Episode],
    outcome: float = 1.0,
    negative: float = 1.0,
    turn: float = 1.0,
) -> list[list[float]]:
    """`turn` x a call's process advantage + `outcome` x its episode's. `process_weight` plays no part.

    The `evidence` reward adds to a call's process reward the new evidence that its search found.
    `negative` scales the advantages below 0. At 0 only the better calls are trained, in far fewer tokens.
    """
    advantages = _add_process_advantages(outcome * grpo(rewards), episodes, weight=turn)
    for row in advantages:
        row[:] = [value if value > 0 else negative * value for value in row]
    return advantages


def _add_process_advantages(outcomes: Tensor, group: Sequence[Episode], weight: float) -> list[list[float]]:
    """A process reward scores one call. Equation 1 compares it with the same turn of the other episodes."""
    advantages: list[list[float]] = []  # [episode][call]
    rewards = defaultdict(list)  # (role, turn) -> process rewards
    places = defaultdict(list)  # (role, turn) -> where those calls are in `advantages`
    for row, episode in enumerate(group):
        calls = episode.trained_calls
        advantages.append([outcomes[row].item()] * len(calls))
        turns_taken = Counter[str]()
        for column, call in enumerate(calls):
            turns_taken[call.role] += 1
            turn = (call.role, turns_taken[call.role])
            if call.process_reward is not None:
                rewards[turn].append(call.process_reward)
                places[turn].append((row, column))

    for turn in rewards:
        process = grpo(torch.tensor(rewards[turn], dtype=torch.float64))
        for (row, column), value in zip(places[turn], process.tolist()):
            advantages[row][column] += weight * value
    return advantages


def _group_advantages(
    rewards: list[Any], group: Sequence[Episode], advantage: Callable[..., Any], process_weight: float
) -> list[list[float]]:
    """[episode][call]. An episode counts once in the mean and std, however many calls it made."""
    outcomes = torch.tensor(rewards, dtype=torch.float64)
    parameter = inspect.signature(advantage).parameters.get("episodes")
    if parameter and parameter.default is parameter.empty:
        result = advantage(outcomes, episodes=group)
    else:
        result = advantage(outcomes)
    try:
        rows = [torch.as_tensor(row, dtype=torch.float64) for row in result]
    except (TypeError, ValueError):
        rows = []
    if not all(row.isfinite().all() for row in rows):
        raise UserError(
            "the advantage function returned NaN or inf; give 0 where a group's rewards are equal"
        )
    shapes = [row.shape for row in rows]
    calls = [len(episode.trained_calls) for episode in group]
    if shapes == [()] * len(group):
        return _add_process_advantages(torch.stack(rows), group, process_weight)
    if shapes == [(count,) for count in calls]:
        return [row.tolist() for row in rows]
    raise UserError(
        f"the advantage function must return {len(group)} numbers, one an episode, "
        f"or as many lists with one a trained call (here {calls})"
    )


def assign_advantages(
    episodes: Sequence[Episode], advantage: Callable[..., Any], process_weight: float
) -> None:
    """Set the `advantage` of every trained call. A void episode has no reward, and is left out."""
    scored = [episode for episode in episodes if not episode.void]
    for group in group_episodes(scored):
        rewards = [episode.reward for episode in group]
        advantages = _group_advantages(rewards, group, advantage, process_weight)
        for episode, values in zip(group, advantages):
            for call, value in zip(episode.trained_calls, values):
                call.advantage = value


def is_informative(group: Sequence[Episode]) -> bool:
    """Whether some call of a group did better than another: in its outcome, or on its own turn."""
    scored = [episode for episode in group if not episode.void]
    if not scored:
        return False
    # Wrong answers of different lengths are still all wrong.
    penalties = [episode.reward_parts.get("overlong", 0.0) for episode in scored]
    outcomes = [(episode.reward or 0.0) - penalty for episode, penalty in zip(scored, penalties)]
    if max(outcomes) - min(outcomes) >= SAME_REWARD:
        return True
    advantages = [[call.advantage for call in episode.trained_calls] for episode in scored]
    if len(set(penalties)) > 1:  # they are in those advantages, so look at the process rewards alone
        advantages = _add_process_advantages(torch.zeros(len(scored)), scored, weight=1.0)
    return any(len(set(turn) - {None}) > 1 for turn in zip_longest(*advantages))


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Equation 6, over one episode's sampled tokens [T]. Observations are not steps: no discount."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    deltas = rewards + gamma * next_values - values
    advantage = 0.0
    backwards = []
    for delta in reversed(deltas.tolist()):
        advantage = delta + gamma * lam * advantage
        backwards.append(advantage)
    return values.new_tensor(backwards).flip(0)


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft limit: 0 up to `limit - buffer` tokens, then down a straight line to -1 at `limit`."""
    excess = max(length - (limit - buffer), 0)
    return -min(excess / buffer, 1.0)


# Losses. Each gives a term for every token, and leaves it to the step to weigh them and add them up.


@dataclass
class Tokens:
    """What a loss is given: the sampled tokens of some whole calls. Every field is [T]."""

    logprob: Tensor  # under the weights being trained; with `entropy`, all that carries gradient
    old_logprob: Tensor  # under the weights that sampled it, as the trainer computes it
    ref_logprob: Tensor  # under the reference model: by default, the stage's starting weights
    entropy: Tensor
    advantage: Tensor
    route: Tensor  # records.ACTION or records.ARGS; see capo.py
    call: Tensor  # equal for the tokens of one call
    episode: Tensor  # equal for the tokens of one episode
    sampler_logprob: Tensor | None = None  # `old_logprob` as the sampler computed it; none in SFT


Terms = tuple[Tensor, dict[str, Tensor]]  # the loss of each token, and metrics to average over tokens


def clipped(
    tokens: Tokens,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    kl: float = 0.0,
    entropy: float = 0.0,
    estimator: Literal["k3", "k1"] = "k3",
) -> Terms:
    """Equations 2 to 5: the loss of GRPO and PPO, and of DAPO with `clip_high: 0.28`.

    With one optimiser step a rollout, r = 1 and nothing is clipped. The gradient is then -A grad(log p).
    """
    log_ratio = tokens.logprob - tokens.old_logprob
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    plain = -ratio * tokens.advantage
    limited = -ratio.clamp(1 - clip_low, 1 + clip_high) * tokens.advantage
    divergence = kl_estimate(tokens.logprob, tokens.ref_logprob)
    if estimator == "k1":  # Harness-RL's; on the policy's own samples, its gradient averages 0
        divergence = tokens.logprob - tokens.ref_logprob
    terms = torch.maximum(plain, limited) + kl * divergence
    if entropy:  # its backward pass runs over the whole vocabulary, so do not pay for it at weight 0
        terms = terms - entropy * tokens.entropy
    was_clipped = limited > plain
    return terms, {"kl": divergence, "clip_fraction": was_clipped.float()}


def nll(tokens: Tokens) -> Terms:
    """The loss of SFT."""
    return -tokens.logprob, {}


def checked_loss(loss: Callable[[Tokens], Terms], tokens: Tokens) -> Terms:
    result = loss(tokens)
    if isinstance(result, Tensor) or result[0].shape != tokens.logprob.shape:
        raise UserError("a loss must return one term a token, not reduced, and a dict of metrics")
    return result


def kl_estimate(logprob: Tensor, ref_logprob: Tensor) -> Tensor:
    """Equation 4."""
    d = (ref_logprob - logprob).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return d.exp() - d - 1


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Equation 7, per token."""
    limited = old_values + (values - old_values).clamp(-clip, clip)
    plain_error = (values - returns) ** 2
    limited_error = (limited - returns) ** 2
    return torch.maximum(plain_error, limited_error) / 2


def token_weights(episode: Tensor, route: Tensor, by_episode: bool, by_route: bool) -> Tensor:
    """[T]: 1 / denominator, for all the tokens of a minibatch. Packs and ranks can then simply be summed.

    By default the denominator is T. `by_episode` takes a mean within each episode, and then over episodes.
    `by_route` counts only the tokens of a token's own route, which weighs the few action tokens far more.
    For episodes of 1 and 3 tokens, the weights are all 1/4; by episode, they are 1/2 and three of 1/6.
    """
    if not by_episode:
        episode = torch.zeros_like(episode)
    if not by_route:
        route = torch.zeros_like(route)
    pool = episode * (route.max() + 1) + route  # equal for the tokens that share a denominator
    pool_size = pool.bincount()[pool]
    denominator = pool_size * len(episode.unique())
    return denominator.double().reciprocal().float()


ADVANTAGES: dict[str, Callable[..., Any]] = {"grpo": grpo, "by_turn": by_turn}
LOSSES = {"clipped": clipped}
