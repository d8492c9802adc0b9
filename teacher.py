"""Demonstrations for SFT. A teacher writes the policy's replies, and the real harness does the rest.

A teacher is `async (task, episode, turn, env) -> text`. `scripted` works from gold evidence, `model` asks
another model, and `team` is MaskSearch's planner, rewriter and observer. With none, the policy is sampled.
"""

import random
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from harness import conversation
from rewards import span_match
from rollout import Teacher
from support.config import Config, Share
from support.errors import PolicyFailure, UserError
from support.model.actions import defuse, parse_actions, tool_call, unlisted
from support.plugins import load_plug
from support.records import Env, Episode, Passage, Task, Turn

PLANNER_PROMPT = (
    "Plan in two sentences how to answer by searching. On a last line, write the first search query."
)
REWRITER_PROMPT = "Rewrite this search query in up to three different ways, one a line. Write nothing else."
OBSERVER_PROMPT = (
    "Say in two sentences what the search results show. On a last line, write either "
    "'Search: ' and a query for what is still missing, or 'Answer: ' and the answer alone."
)


async def scripted(
    task: Task,
    episode: Episode,
    turn: Turn,
    env: Env,
    queries: Sequence[Literal["title", "question"]] = ("title", "question"),
    k: PositiveInt = 1,
    stop_early: Share = 0.0,
    guess: bool = True,
) -> str:
    """Search until the gold evidence is found, then give the gold answer, in the turn's own syntax.

    A query is the question, or the title of missing evidence that the agent has already seen named: the first
    kind in `queries` that finds some in its top `k`. On a share `stop_early` of questions it gives up after
    one search and answers with the next title, which leaves RL something to learn. `guess: false` drops
    the episodes in which the answer is nowhere in the agent's own prompt.
    """
    tools = turn.tool_parameters
    if turn.role in ("reporter", "researcher"):
        if "search" in tools and len(turn.messages) == 2:
            return tool_call("search", query=turn.messages[1]["content"].removeprefix("Task: "))
        return _report(task, turn.messages[-1]["content"])

    delegates = "delegate" in tools
    answer = task.answers[0]
    # A tag would join the word beside it, and hide an answer that ends a passage.
    prompt = [re.sub(r"</?\w+>", " ", message["content"]) for message in turn.messages[1:]]
    in_prompt = _holds_answer(task, prompt)
    unfounded = not guess and not in_prompt
    if not delegates and "search" not in turn.actions:  # a reader
        if unfounded:
            raise PolicyFailure("no_evidence")
        return answer

    seen = episode.passages
    missing = missing_evidence(task, seen)
    in_passages = _holds_answer(task, [passage.text for passage in seen])
    if seen and missing and random.Random(task.id).random() < stop_early:
        _, title = missing[0]
        answer = title or "unknown"
    elif query := await next_query(task, seen, env, queries, k):
        if delegates:
            return tool_call("delegate", agent="researcher", task=query)
        return f"<search>{query}</search>"
    elif unfounded or (missing and not in_passages):
        raise PolicyFailure("no_evidence")  # an answer from nowhere would teach the model to guess
    return tool_call("finish", answer=answer) if delegates else f"<answer>{answer}</answer>"


def _holds_answer(task: Task, texts: Sequence[str]) -> bool:
    """Whether each part of the answer (each mask, for a masked task) is in some text."""
    return all(any(span_match(text, forms) for text in texts) for forms in task.answer_parts)


def missing_evidence(task: Task, seen: Sequence[Passage]) -> list[tuple[str, str]]:
    """(id, title) of the gold passages not among `seen`. A file may give ids, titles or both."""
    ids = task.supporting_ids
    titles = task.supporting_titles
    if not ids and not titles:
        raise UserError(
            f"question {task.id} has no gold evidence for the scripted teacher; "
            "set demonstrations.teacher to model, or to null to sample the policy"
        )
    if not ids:
        return [("", title) for title in titles if all(p.title != title for p in seen)]
    pairs = zip(ids, titles if len(titles) == len(ids) else [""] * len(ids))
    return [(id, title) for id, title in pairs if all(p.id != id for p in seen)]


async def next_query(
    task: Task, seen: Sequence[Passage], env: Env, kinds: Sequence[str], k: int
) -> str | None:
    missing = missing_evidence(task, seen)
    if not missing:
        return None
    known = " ".join([task.question, *(passage.text for passage in seen)])
    names = [_bare(title) for _, title in missing]
    options = {
        "question": [task.question],
        "title": [name for name in names if name and span_match(known, [name])],
    }
    for kind in kinds:
        for query in options[kind]:
            hits = await env.search(query, k)
            if missing_evidence(task, [*seen, *hits]) != missing:
                return query
    return None


def _bare(title: str) -> str:
    """A page called "Mercury (planet)" is mentioned as "Mercury"."""
    return title.partition(" (")[0] if title.endswith(")") else title


def _report(task: Task, sources: str) -> str:
    """The sentences that hold the answer or name other evidence."""
    evidence, *_ = re.split(r"\nTask: |\n\nQuestion: ", sources)
    sentences = re.split(r"(?<=[.!?])\s+|\n+", evidence)
    wanted = [*task.answers, *task.supporting_titles[1:]]
    return " ".join([s for s in sentences if span_match(s, wanted)][:2]) or "The sources do not say."


async def model(task: Task, episode: Episode, turn: Turn, env: Env, role: str = "teacher") -> str:
    """Whatever serves `role`, often a larger model at an endpoint, answers in the policy's place."""
    reply = await env.chat(turn.messages, role=role, tools=turn.tools, actions=turn.actions, stop=turn.stop)
    if reply.finish == "length":  # written down, it would end its turn in mid-sentence
        raise PolicyFailure("length")
    return reply.text


async def team(task: Task, episode: Episode, turn: Turn, env: Env, role: str = "teacher") -> str:
    """Three specialists whose work is written down as one agent's turn in the `search` harness.

    Each is served by `roles.planner`, `roles.rewriter` or `roles.observer` if set, and else by `role`.
    """
    if "search" not in turn.actions:
        raise UserError("the team teacher writes for the search harness; set harness=search")

    async def ask(name: str, prompt: str, text: str) -> list[str]:
        reply = await env.chat(conversation(prompt, text), role=name if name in env.roles else role)
        return [line.strip() for line in reply.conclusion.splitlines() if line.strip()] or [""]

    # It starts with the agent's instruction, which says what the task is and what form the answer takes.
    transcript = "\n\n".join(message["content"] for message in turn.messages)
    first = len(turn.messages) == 2
    specialist = ("planner", PLANNER_PROMPT) if first else ("observer", OBSERVER_PROMPT)
    *thought, last_line = await ask(*specialist, transcript)
    think = f"<think>{defuse(' '.join(thought))}</think>" if thought else ""
    is_query, text = _decision(last_line)
    if not first and not is_query:
        return f"{think}<answer>{defuse(text)}</answer>"
    rewrites = [unlisted(line) for line in await ask("rewriter", REWRITER_PROMPT, text)]
    queries = "\n".join(dict.fromkeys([text, *rewrites[:3]])).strip()
    return f"{think}<search>{defuse(queries)}</search>"


def _decision(line: str) -> tuple[bool, str]:
    """Whether a line asks for a search, and its text: from "**Search query:** x" or "<answer>x</answer>"."""
    for action in parse_actions(line, tags=["search", "answer"]):
        if not action.error:
            return action.name == "search", action.text
    label, colon, rest = line.partition(":")
    for clause in reversed(label.lower().split(",")):  # as in "Given the search results, the answer is: x"
        if colon and (kind := re.search(r"\b(answer|search|query)\b", clause)):
            return kind[1] != "answer", rest.strip('*" ')
    return False, line.strip('*" ')


TEACHERS: dict[str, Callable[..., Any]] = {"scripted": scripted, "model": model, "team": team}


def load_teacher(config: Config) -> Teacher | None:
    plug = config.demonstrations.teacher
    return load_plug(plug, "demonstrations.teacher", TEACHERS, takes=4) if plug else None
