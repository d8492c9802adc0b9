"""Evidence rewards, and credit for single turns."""

import math

import pytest
import torch
from common import FixedRetriever, episode_of, make_call, make_config, play_script
from pytest import approx

from nanocapo import losses, ppo
from nanocapo.actions import tool_call
from nanocapo.errors import UserError
from nanocapo.learner import Minibatch
from nanocapo.records import Passage, Task
from nanocapo.runtime import Runtime

TASK = Task("q", "Who?", ["Ozma"], supporting_ids=["a", "b"])
LETTERS = FixedRetriever(lambda query: [Passage(letter, letter.upper(), "Text.") for letter in query])
HALF = 0.5**0.5  # the advantage of the better of two


def play(queries, task=TASK, retriever=LETTERS, **reward):
    """One passage a search. A query's letters are its ranking."""
    config = make_config(
        harness={"name": "search", "k": 1, "turns": 9}, reward={"name": "evidence", **reward}
    )
    replies = [f"<search>{query}</search>" for query in queries] + ["<answer>Queen Ozma</answer>"]
    return play_script(config, replies, task, retriever=retriever)


def test_each_search_is_credited_with_its_new_evidence_until_none_is_missing():
    episode = play(["a", "a", "x", "b", "x"])
    assert episode.reward == 1
    assert [call.process_reward for call in episode.calls] == [0.5, 0, 0, 0.5, None, None]


def test_rank_and_answer_join_by_their_weights_and_deeper_searches_fetch_nothing():
    episode = play(["xyb", "a"], recall=2, rank=0.5, answer={"f1": 0.3})
    rank = (1 + 1 / math.log2(2 + 2)) / 2
    assert episode.reward_parts == approx({"evidence_recall": 0.5, "evidence_rank": rank, "f1": 2 / 3})
    assert episode.reward == approx(2 * 0.5 + 0.5 * rank + 0.3 * 2 / 3)
    assert [call.process_reward for call in episode.calls] == approx([0.5 * 0.25, 1 + 0.5 * 0.5, None])
    assert [len(search.passages) for search in episode.searches] == [1, 1]


def test_repeating_a_query_earns_no_better_rank():
    episode = play(["xyb", "y", "xyb"], recall=0, rank=1)
    assert [call.process_reward for call in episode.calls] == approx([0.25, 0, 0, None])


def test_a_passage_that_the_harness_skipped_takes_no_rank():
    async def harness(question, env):
        await env.search("wxyb", 1, skip=["x"])
        return ""

    config = make_config(reward={"name": "evidence", "recall": 0, "rank": 1})
    assert play_script(config, [], TASK, retriever=LETTERS, harness=harness).reward == approx(0.25)  # w, y, b


def test_without_ids_the_evidence_is_a_title_or_a_hit_that_holds_the_answer():
    assert play(["a"], Task("q", "Who?", ["Ozma"], supporting_titles=["A", "B", "C"])).reward == approx(1 / 3)
    texts = FixedRetriever(lambda query: [Passage(query, "", f"{query} rules.")])
    episode = play(["Toto", "Ozma"], Task("q", "Who?", ["Ozma"]), texts)
    assert [call.process_reward for call in episode.calls] == [0, 1, None]


def test_parallel_specialists_credit_the_call_that_asked():
    def reply(turn):
        if turn.role == "researcher":
            return (
                tool_call("search", query=turn.messages[1]["content"][-1])
                if len(turn.messages) == 2
                else "Done"
            )
        delegations = "".join(tool_call("delegate", agent="researcher", task=task) for task in "ax")
        return tool_call("finish", answer="") if "report" in turn.messages[1]["content"] else delegations

    config = make_config(roles={"researcher": "policy"}, reward="evidence")
    episode = play_script(config, reply, TASK, retriever=LETTERS)
    assert [call.process_reward for call in episode.calls[:3]] == [
        1,
        0.5,
        0,
    ]  # the first is the harness's own


def test_a_reward_function_has_the_last_word_on_a_calls_credit():
    async def reward(task, episode, env):
        episode.calls[0].process_reward += 6
        return 0

    assert (
        play_script(make_config(), [tool_call("finish", answer="")], reward=reward).calls[0].process_reward
        == 7
    )


def group_of(*turns, rewards=(1, 1)):
    episodes = []
    for process_rewards, reward in zip(turns, rewards):
        episodes.append(episode_of(*(make_call([1], [2]) for _ in process_rewards), reward=reward))
        for call, value in zip(episodes[-1].calls, process_rewards):
            call.process_reward = value
    return episodes


def advantages(group, name, **settings):
    runtime = Runtime(make_config(advantage={"name": name, **settings}))
    losses.assign_advantages(group, runtime.advantage, 0.1)
    return [call.advantage for episode in group for call in episode.calls]


def test_a_turn_is_compared_with_the_same_turn_of_its_group():
    group = group_of([0.5, 0], [0, 0.5, 0.5], rewards=(0, 1))
    assert advantages(group, "by_turn", outcome=0) == approx([HALF, -HALF, -HALF, HALF, 0])
    assert advantages(group, "by_turn") == approx([0, -2 * HALF, 0, 2 * HALF, HALF])
    assert advantages(group, "by_turn", outcome=0, negative=0) == approx([HALF, 0, 0, HALF, 0])
    assert advantages(group, "by_turn", turn=0, negative=0) == approx([0, 0, HALF, HALF, HALF])


def test_a_group_whose_outcomes_tie_but_whose_turns_differ_is_kept():
    def informative(group, advantage, process_weight):
        losses.assign_advantages(group, advantage, process_weight)
        return losses.is_informative(group)

    assert informative(group_of([0.5, 0], [0, 0.5]), losses.by_turn, 0)
    assert informative(group_of([0.5, 0], [0, 0.5]), losses.grpo, 0.1)
    assert not informative(group_of([0.5, 0], [0, 0.5]), losses.grpo, 0)
    assert not informative(group_of([0.5, 0], [0.5, 0]), losses.by_turn, 0)


def test_a_users_advantage_may_see_the_episodes(tmp_path):
    (tmp_path / "a.py").write_text(
        "def per_call(rewards, episodes, scale=1):\n"
        "    return [[scale * n for n in range(len(e.trained_calls))] for e in episodes]\n"
        "def per_episode(rewards, episodes):\n    return [len(e.calls) for e in episodes]\n"
        "def plain(rewards):\n    return rewards * 3\n"
        "def short(rewards, episodes):\n    return [[1], [1]]\n"
    )
    group = group_of([None], [None, None])
    assert advantages(group, f"{tmp_path}/a.py:per_call", scale=5) == [0, 0, 5]
    assert advantages(group, f"{tmp_path}/a.py:per_episode") == [1, 2, 2]
    assert advantages(group, f"{tmp_path}/a.py:plain") == [3, 3, 3]
    with pytest.raises(UserError, match=r"one a trained call \(here \[1, 2\]\)"):
        advantages(group, f"{tmp_path}/a.py:short")


def test_ppo_adds_a_process_reward_on_its_calls_last_token():
    [episode] = group_of([2.0, None], rewards=[1])
    batch = Minibatch(episode.calls, [], {"episode": torch.tensor([0, 0])})
    batch.columns.update(value=torch.zeros(2), advantage=torch.zeros(2))
    ppo.assign_advantages([batch], [episode], make_config(critic={"whiten": False}, process_weight=0.25))
    assert [call.advantage for call in episode.calls] == [1.5, 1]
