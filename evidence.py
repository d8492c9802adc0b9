"""Rewards for what the searches found, whatever was answered, and each search's own share of them.

    reward: {name: evidence, recall: 1.0, rank: 0.5, answer: {f1: 0.2}}

A question's evidence is its supporting passages or, in a file with no such labels, any passage that holds
the answer. With r the best rank (from 0) at which any search placed a piece of evidence:

    recall = the share of the pieces that were fetched
    rank   = the mean over the pieces of 1 / log2(2 + r)

`rank` looks deeper than the harness did, so a query that nearly found a piece beats one that was nowhere.
"""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt

import rewards
from support.records import Call, Env, Episode, Passage, Search, Task

_AnswerScore = Literal["em", "f1", "recall", "span", "judge"]


async def reward(
    task: Task,
    episode: Episode,
    env: Env,
    recall: float = 1.0,
    rank: float = 0.0,
    depth: PositiveInt = 20,
    answer: dict[_AnswerScore, float] | None = None,
) -> dict[str, float]:
    """A weighted sum of recall, rank and answer scores. What a search adds to it is credited to its call."""
    fetched: list[Passage] = []
    discounts = [0.0] * len(_ranks(task, []))  # the best so far, for each piece
    parts = {"evidence_recall": 0.0, "evidence_rank": 0.0}
    total = 0.0
    for search in episode.searches:
        complete = parts["evidence_recall"] == 1
        fetched += search.passages
        ranking = list(search.passages)
        if rank and not complete and len(ranking) < depth:
            ranked_or_skipped = [passage.id for passage in ranking] + search.skipped
            ranking += await env.search(search.query, depth - len(ranking), skip=ranked_or_skipped)
        for piece, place in enumerate(_ranks(task, ranking)):
            discounts[piece] = max(discounts[piece], 1 / math.log2(2 + place))

        parts["evidence_recall"] = share_found(task, fetched)
        parts["evidence_rank"] = sum(discounts) / len(discounts)
        before = total
        total = recall * parts["evidence_recall"] + rank * parts["evidence_rank"]
        call = _policy_call(episode, search)
        if call and not complete:  # with nothing left to find, no search is better than another
            call.process_reward = (call.process_reward or 0.0) + total - before

    for name, weight in (answer or {}).items():
        if name == "judge":
            parts[name] = float(await rewards.judged(task, episode.answer, env))
        else:
            parts[name] = rewards.METRICS[name](episode.answer, task.answers)
        total += weight * parts[name]
    if not rank:
        del parts["evidence_rank"]  # no deeper search was made, so it was not measured
    return parts | {"total": total}


def share_found(task: Task, passages: Sequence[Passage]) -> float:
    """The recall of a question's evidence."""
    ranks = _ranks(task, passages)
    return sum(place < math.inf for place in ranks) / len(ranks)


def _ranks(task: Task, ranking: Sequence[Passage]) -> list[float]:
    """For each piece of evidence, the place of the first passage that supplies it; inf if none does."""
    if task.supporting_ids:
        matches = [[p.id == id for p in ranking] for id in dict.fromkeys(task.supporting_ids)]
    elif task.supporting_titles:
        matches = [[p.title == title for p in ranking] for title in dict.fromkeys(task.supporting_titles)]
    else:
        matches = [[rewards.holds_answer(task, [p]) for p in ranking]]
    return [row.index(True) if any(row) else math.inf for row in matches]


def _policy_call(episode: Episode, search: Search) -> Call | None:
    """The call that asked for the search or, if that was a frozen specialist's, the one that delegated."""
    index = search.call
    while index is not None and not episode.calls[index].trained:
        index = episode.calls[index].parent
    return None if index is None else episode.calls[index]
