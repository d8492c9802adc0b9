"""A searcher for multi-hop questions, and the baselines that it has to beat. See docs/multihop.md.

The question fetches the first passage. On each turn the policy fetches one more: it writes a query, or asks
for the next hit of the last one. So every episode ends with the same number of passages, and only better
choices can raise its recall. The policy never answers; a reader does that from the passages.

configs/multihop.yaml names the harness `searcher`, the `link_teacher` and the task source `bridged`;
multihop_short.yaml has the plainer `teacher`.
To change what the policy sees or can do, start at `_play`.
"""

import random
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Literal, get_args

from pydantic import PositiveInt

import s3
from harness import conversation
from rewards import span_match
from support.config import Share
from support.corpus.sources import TaskEnv
from support.corpus.spans import content_words, find_names
from support.model.actions import defuse, parse_actions
from support.records import Env, Episode, Message, Passage, Reply, Task, Turn
from support.search._titles import find_links, page_name

_PROMPT = "Find what the question needs. Write <search>words</search>, or <more></more> for the next hit."
_TAGS = ("search", "more")
_STOP = ("</search>", "</more>")
_VIEW = 60  # words of the first passage; of later ones the policy sees the title
_QUERY_WORDS = 6
_MALFORMED = -0.1  # the process reward of a reply with no action, which is played as <more>

Rule = Literal["more", "asked", "read", "all_read", "asked_or_read", "asked_or_all_read"]
RULES: tuple[Rule, ...] = get_args(Rule)
_Decide = Callable[[list[Message], list[Passage]], Awaitable[Reply]]


async def searcher(
    question: str, env: Env, turns: PositiveInt = 2, answer: bool = False, view: PositiveInt = _VIEW
) -> str:
    """The policy sees `view` words of the first passage. With `answer`, s3's frozen generator answers."""

    async def ask_policy(messages: list[Message], passages: list[Passage]) -> Reply:
        return await env.chat(messages, role="searcher", actions=_TAGS, stop=_STOP)

    passages = await _play(question, env, turns, view, ask_policy)
    return await s3.generate(question, passages, env) if answer else ""


async def _play(question: str, env: Env, turns: int, view: int, decide: _Decide) -> list[Passage]:
    query = question
    passages = await env.search(query, 1)
    messages = _first_messages(question, _opening(passages, view))
    for _ in range(turns):
        reply = await decide(messages, passages)
        actions = [action for action in reply.actions if not action.error]
        if not actions:
            reply.process_reward = _MALFORMED
        elif actions[0].name == "search":
            written = actions[0].text.split()
            if len(written) > _QUERY_WORDS:  # the rest is cut; if that were free, replies would grow
                reply.process_reward = _MALFORMED
            name = " ".join(written[:_QUERY_WORDS])  # under retriever.title_depth, its page comes first
            query = " ".join([*_open_words(question, passages), f"[[{name}]]"])

        fetched = [passage.id for passage in passages]
        hits = await env.search(query, 1, skip=fetched)
        if not hits:  # the budget is always spent
            query = question
            hits = await env.search(query, 1, skip=fetched)
        passages += hits
        messages.append({"role": "assistant", "content": reply.text})
        messages.append({"role": "user", "content": defuse(hits[0].title) if hits else "No results."})
    return passages


def _first_messages(question: str, opening: str) -> list[Message]:
    return conversation(_PROMPT, f"{opening}\n\n{question}")


def _opening_seen(question: str, messages: Sequence[Message]) -> str:
    """The inverse of `_first_messages`: rules and teachers read just what the policy does."""
    return messages[1]["content"].removesuffix(f"\n\n{question}")


def _opening(passages: Sequence[Passage], view: int) -> str:
    if not passages:
        return ""
    words = passages[0].text.split()[:view]
    return defuse(f"{passages[0].title}: {' '.join(words)}")


def _open_words(question: str, passages: Sequence[Passage]) -> list[str]:
    """Those of the question that no title so far accounts for. Every query starts with them."""
    covered = _title_words(passages)
    return [word for word in re.findall(r"\w+", question.lower()) if word not in covered]


def _title_words(passages: Sequence[Passage]) -> set[str]:
    return content_words(" ".join(passage.title for passage in passages))


# Baselines, and the warm start. None of them sees a label or an answer.


async def one_shot(question: str, env: Env, turns: PositiveInt = 2) -> str:
    """As many passages, from the question alone."""
    await env.search(question, turns + 1)
    return ""


async def by_rule(
    question: str, env: Env, rules: Sequence[Rule] = ("all_read", "asked"), view: PositiveInt = _VIEW
) -> str:
    """The searcher's harness with a fixed rule for each turn in place of the policy."""

    async def follow_rule(messages: list[Message], passages: list[Passage]) -> Reply:
        asked, read = _untried_names(question, messages, passages)
        text = _reply_text(_choose(rules[_turn(messages)], asked, read))
        return Reply(text, actions=parse_actions(text, tags=_TAGS))

    await _play(question, env, len(rules), view, follow_rule)
    return ""


async def teacher(
    task: Task,
    episode: Episode,
    turn: Turn,
    env: Env,
    rules: Sequence[Rule] = ("asked_or_read", "asked_or_read"),
    explore: Share = 0.5,
) -> str:
    """Follow the rules; but on a share `explore` of turns, try any one name, so that RL can sample each."""
    asked, read = _untried_names(task.question, turn.messages, episode.passages)
    rng = random.Random(env.seed)
    if asked + read and rng.random() < explore:
        return _reply_text([rng.choice(asked + read)])
    rule = rules[_turn(turn.messages) % len(rules)]
    return _reply_text(_choose(rule, asked, read))


async def link_teacher(task: Task, episode: Episode, turn: Turn, env: Env, explore: Share = 0.8) -> str:
    """Prefer a name that has a page of its own: any one on a share `explore` of turns, and else the first
    of several words. It asks the corpus about every name in view, which the policy can only learn to guess.
    """
    asked, read = _untried_names(task.question, turn.messages, episode.passages)
    in_view = f"{task.question}\n{_opening_seen(task.question, turn.messages)}"
    fetched = [content_words(page_name(passage.title)) for passage in episode.passages]
    links = []
    for link in await find_links(in_view, env):
        if content_words(link) not in fetched and _reply_text([link]) not in _said(turn.messages):
            links.append(link)

    rng = random.Random(env.seed)
    candidates = links or asked + read
    if candidates and rng.random() < explore:
        return _reply_text([rng.choice(candidates)])
    full_links = [link for link in links if " " in link]
    return _reply_text(full_links[:1] or _choose("asked_or_read", asked, read))


def _turn(messages: Sequence[Message]) -> int:
    return sum(message["role"] == "assistant" for message in messages)


def _said(messages: Sequence[Message]) -> str:
    return " ".join(message["content"] for message in messages if message["role"] == "assistant")


def _untried_names(
    question: str, messages: Sequence[Message], passages: Sequence[Passage]
) -> tuple[list[str], list[str]]:
    """Names not yet found or searched for: those asked in the question, and those read in the passage."""
    said = _said(messages)
    found = _title_words(passages)
    asked = []
    for name in find_names(question):
        if not content_words(name) <= found and name not in said:
            asked.append(name)

    known = found | content_words(question)
    read = []
    for name in find_names(_opening_seen(question, messages)):
        if content_words(name).isdisjoint(known) and name not in said:
            read.append(name)
    return asked, read


def _choose(rule: Rule, asked: list[str], read: list[str]) -> list[str]:
    """The names to search for. A name of several words is less often a mere place or adjective."""
    full_asked = [name for name in asked if " " in name]
    full_read = [name for name in read if " " in name]
    choices = {
        "more": [],
        "asked": asked[:1],
        "read": full_read[:1],
        "all_read": read,
        "asked_or_read": full_asked[:1] or full_read[:1],
        "asked_or_all_read": full_asked[:1] or full_read,
    }
    return choices[rule]


def _reply_text(names: list[str]) -> str:
    if not names:
        return "<more></more>"
    words = " ".join(names).split()[:_QUERY_WORDS]
    return (
        f"<search> {' '.join(words)}</search>"  # after a space, a name has the tokens that it had in the text
    )


# The questions that RL trains on.


def bridged(step: int, env: TaskEnv, view: PositiveInt = _VIEW) -> list[Task]:
    """Questions on which the policy can see the name of a supporting passage that it still lacks.

    On the rest, a reward is mostly luck, and a CPU's time is better spent on these. Of questions that lack
    the same passages one is kept, since MuSiQue builds many from a few hops.
    """
    return env.draw(_bridged_pool(env, view), step)


def bridged_misses(
    step: int, env: TaskEnv, rag_k: PositiveInt = 3, limit: PositiveInt | None = None
) -> list[Task]:
    """For s3: those of the `bridged` questions that naive RAG gets wrong."""
    return s3.rag_misses(step, replace(env, tasks=_bridged_pool(env, _VIEW)), rag_k, limit)


def _bridged_pool(env: TaskEnv, view: int) -> list[Task]:
    async def named_evidence(task: Task, env: Env) -> list[str]:
        first = await env.search(task.question, 1)
        visible = f"{task.question} {_opening(first, view)}"
        lacking = set(task.supporting_titles) - {passage.title for passage in first}
        return [title for title in lacking if span_match(visible, [page_name(title)])]

    if "bridged" not in env.cache:
        by_evidence = {}
        for task, titles in zip(env.tasks, env.map(named_evidence, env.tasks)):
            if titles:
                by_evidence[frozenset(titles)] = task
        env.cache["bridged"] = list(by_evidence.values()) or env.tasks  # a file may have no supporting titles
    return env.cache["bridged"]
