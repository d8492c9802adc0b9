"""The loss mathematics, against values worked by hand."""

import math

import pytest
import torch
from common import episode_of, make_call, make_config
from pytest import approx

from nanocapo import losses, ppo
from nanocapo.errors import UserError
from nanocapo.learner import Minibatch, schedule
from nanocapo.losses import assign_advantages


def tokens(ratios, advantages, ref_gaps=None, entropy=None):
    old = torch.full((len(ratios),), -1.0)
    new = (old + torch.tensor(ratios).log()).requires_grad_()
    zeros = torch.zeros(len(ratios))
    ref = new.detach() + torch.tensor(ref_gaps or [0.0])
    return losses.Tokens(
        new, old, ref, torch.tensor(entropy or [0.0]), torch.tensor(advantages), *[zeros] * 3
    )


def test_advantages_use_the_sample_standard_deviation():
    # mean 1/4; variance (9/16 + 3/16) / 3 = 1/4
    assert losses.grpo(torch.tensor([1.0, 0, 0, 0])).tolist() == [1.5, -0.5, -0.5, -0.5]
    assert losses.grpo(torch.tensor([1.0, 0, 0, 0]), scale=False).tolist() == [0.75, -0.25, -0.25, -0.25]


def test_the_surrogate_clips_only_where_the_policy_has_gone_far_enough():
    batch = tokens([1.5, 0.5, 1.5, 0.5, 1.1], [2.0, 2.0, -2.0, -2.0, 1.0])
    terms, metrics = losses.clipped(batch)
    assert terms.tolist() == approx([-2.4, -1.0, 3.0, 1.6, -1.1])
    assert metrics["clip_fraction"].tolist() == [1, 0, 0, 1, 0]
    terms.sum().backward()
    assert batch.logprob.grad.tolist() == approx([0, -1.0, 3.0, 0, -1.1])  # -r A, or 0 where clipped


def test_dapo_clips_higher_than_it_clips_low():
    terms, _ = losses.clipped(tokens([1.25, 1.5, 0.75], [1.0, 1.0, -1.0]), clip_high=0.28)
    assert terms.tolist() == approx([-1.25, -1.28, 0.8])


def test_kl_and_entropy_join_each_tokens_loss():
    batch = tokens([1.0, 1.0], [0.0, 0.0], ref_gaps=[math.log(2), -math.log(2)], entropy=[3.0, 5.0])
    terms, metrics = losses.clipped(batch, kl=0.1, entropy=0.01)
    assert metrics["kl"].tolist() == approx([0.306853, 0.193147], abs=1e-6)  # 2 - ln 2 - 1; 1/2 + ln 2 - 1
    assert terms.tolist() == approx([0.0306853 - 0.03, 0.0193147 - 0.05], abs=1e-6)


def test_an_episode_counts_once_however_many_calls_it_made():
    episodes = [episode_of(*(make_call([1], [2]) for _ in range(n)), reward=r) for n, r in [(5, 1), (1, 0)]]
    assign_advantages(episodes, losses.grpo, 0.1)
    assert [call.advantage for e in episodes for call in e.calls] == approx([0.5**0.5] * 5 + [-(0.5**0.5)])


def test_process_rewards_are_compared_by_role_and_index():
    roles = [["central", "researcher", "central"], ["central", "central", "researcher"]]
    episodes = [episode_of(*(make_call([1], [2], role=role) for role in row)) for row in roles]
    for episode, rewards in zip(episodes, [[1, 5, 0], [1, 1, None]]):
        for call, reward in zip(episode.calls, rewards):
            call.process_reward = reward
    assign_advantages(episodes, losses.grpo, 0.1)
    assert [[c.advantage for c in e.calls] for e in episodes] == [
        approx([0, 0, -0.1 * 0.5**0.5]),
        approx([0, 0.1 * 0.5**0.5, 0]),
    ]


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3], [0.9], [0.9, None, None]])
def test_no_variance_gives_exactly_zero(rewards):
    episodes = [episode_of(make_call([1], [2]), reward=reward) for reward in rewards]
    for episode in episodes:
        episode.status = "void" if episode.reward is None else "ok"
    assign_advantages(episodes, losses.grpo, 0.1)
    assert {e.calls[0].advantage for e in episodes if not e.void} == {0.0}


def test_a_log_ratio_of_200_has_finite_gradients():
    batch = tokens([1.0] * 4, [1.0, -1.0, 1.0, -1.0], ref_gaps=[200.0, 200, -200, -200])
    batch.old_logprob += torch.tensor([-200.0, -200, 200, 200])
    terms, _ = losses.clipped(batch, kl=0.1)
    terms.sum().backward()
    assert terms.isfinite().all() and batch.logprob.grad.isfinite().all()


def test_gae():
    # deltas: 0 + 0.9 x 0.2 - 0.5 = -0.32;  0 + 0.9 x 0.4 - 0.2 = 0.16;  1 - 0.4 = 0.6.  gamma lambda = 0.45
    found = losses.gae(torch.tensor([0.0, 0, 1]), torch.tensor([0.5, 0.2, 0.4]), gamma=0.9, lam=0.5)
    assert found.tolist() == approx([-0.32 + 0.45 * 0.43, 0.43, 0.6])


def two_turns(critic, overlapped=False, **columns):
    calls = [make_call([1], [2]), make_call([1, 2, 7, 7, 7, 7], [3])]
    columns |= {"episode": [0, 0], "advantage": [0.0, 0.0]}
    batch = Minibatch(calls, [], {name: torch.tensor(column) for name, column in columns.items()})
    episode = episode_of(*calls)
    episode.overlapped = overlapped
    ppo.assign_advantages([batch], [episode], make_config(critic=critic))
    return {name: column.tolist() for name, column in batch.columns.items()}


def test_gae_steps_over_observations():
    assert two_turns({"lam": 0.5, "whiten": False}, value=[0.0, 0.0])["advantage"] == [0.5, 1.0]


def test_ppo_takes_kl_from_the_reward_and_whitens_only_the_advantages():
    # The rewards are -0.1 and 0.7, so the advantages are 0.35 and 0.2.
    found = two_turns({"kl": 0.1}, value=[0.25, 0.5], old=[-1.0, -1.0], ref=[-2.0, -4.0])
    assert found["return"] == approx([0.6, 0.7])
    assert found["advantage"] == approx([0.5**0.5, -(0.5**0.5)])


def test_ppo_refuses_parallel_policy_calls():
    with pytest.raises(UserError, match="one after another"):
        two_turns({}, overlapped=True, value=[0.0, 0.0])


def test_the_value_loss_takes_the_worse_of_clipped_and_plain():
    values, returns = torch.tensor([0.9, 0.9, 0.2]), torch.tensor([1.0, 0.0, 1.0])
    found = losses.value_loss(values, torch.zeros(3), returns, clip=0.5)
    assert found.tolist() == approx([0.5**2 / 2, 0.9**2 / 2, 0.8**2 / 2])


def test_the_overlong_penalty_is_linear_over_the_buffer():
    assert [losses.overlong_penalty(n, 100, 20) for n in (10, 80, 85, 100, 150)] == [0, 0, -0.25, -1, -1]


def test_warm_up_then_linear_decay():
    config = make_config(steps=6, optim={"warmup": 2, "decay": "linear"})
    assert [schedule(step, config) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_the_k1_estimator_is_the_plain_log_ratio():
    logprob, zeros = torch.tensor([-1.0, -3.0]), torch.zeros(2)
    tokens = losses.Tokens(logprob, logprob, torch.tensor([-2.0, -2.0]), *[zeros] * 5)
    assert losses.clipped(tokens, kl=0.5, estimator="k1")[0].tolist() == [0.5, -0.5]
