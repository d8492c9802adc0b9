"""A searcher for multi-hop questions, and the baselines that it has to beat. See docs/multihop.md.

On each turn the policy fetches one passage: it writes a query, or asks for the next hit of the last one,
which at first is the question. So every episode ends with the same number of passages, and only better
choices can raise its recall. The policy never answers; a reader does that from the passages.

configs/multihop.yaml names the harness `searcher`, the `link_teacher` and the task source `distinct`;
multihop_short.yaml has a head start, the plainer `teacher` and `bridged`.
To change what the policy sees or can do, start at `_play`.
"""

import random
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import get_args

from pydantic import NonNegativeInt, PositiveInt

from nanocapo import s3
from nanocapo.actions import defuse, parse_actions
from nanocapo.config import Share
from nanocapo.data.tasks import TaskEnv
from nanocapo.harness import conversation
from nanocapo.methods.name_rules import Rule, Sight, full_names
from nanocapo.records import Env, Episode, Message, Passage, Reply, Task, Turn
from nanocapo.rewards import span_match
from nanocapo.search.terms import content_words, page_name

_PROMPT = "Find what the question needs. Write <search>words</search>, or <more></more> for the next hit."
_TAGS = ("search", "more")
_STOP = ("</search>", "</more>")
_VIEW = 60  # words of the first passage
_QUERY_WORDS = 6
_MALFORMED = -0.1  # the process reward of a reply with no action, which is played as <more>

RULES: tuple[Rule, ...] = get_args(Rule)
_Decide = Callable[[list[Message], list[Passage]], Awaitable[Reply]]


async def searcher(
    question: str,
    env: Env,
    turns: PositiveInt = 2,
    answer: bool = False,
    view: PositiveInt = _VIEW,
    later_view: NonNegativeInt = 0,
    head_start: bool = True,
) -> str:
    """The policy sees each passage's title, `view` words of the first and `later_view` of the others.

    With `head_start`, the question fetches a passage before the first turn.
    With `answer`, s3's frozen generator answers.
    """

    async def ask_policy(messages: list[Message], passages: list[Passage]) -> Reply:
        return await env.chat(messages, role="searcher", actions=_TAGS, stop=_STOP)

    passages = await _play(question, env, turns, view, later_view, head_start, ask_policy)
    return await s3.generate(question, passages, env) if answer else ""


async def _play(
    question: str, env: Env, turns: int, view: int, later_view: int, head_start: bool, decide: _Decide
) -> list[Passage]:
    query = question
    passages = await env.search(query, 1) if head_start else []
    messages = _new_conversation(question, passages, view)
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
        if hits and not fetched:  # episodes that reach the same first passage share one prompt from here
            messages = _new_conversation(question, passages, view)
        else:
            shown = _opening(hits, later_view) if hits else "No results."
            messages.append({"role": "assistant", "content": reply.text})
            messages.append({"role": "user", "content": shown})
    return passages


def _new_conversation(question: str, passages: Sequence[Passage], view: int) -> list[Message]:
    if not passages:
        return conversation(_PROMPT, question)
    return conversation(_PROMPT, f"{_opening(passages, view)}\n\n{question}")


def _opening(passages: Sequence[Passage], view: int) -> str:
    if not passages:
        return ""
    title = passages[0].title
    words = passages[0].text.split()[:view]
    return defuse(f"{title}: {' '.join(words)}" if view else title)


def _open_words(question: str, passages: Sequence[Passage]) -> list[str]:
    """Those of the question that no title so far accounts for. Every query starts with them."""
    covered = content_words(" ".join(passage.title for passage in passages))
    return [word for word in re.findall(r"\w+", question.lower()) if word not in covered]


# Baselines, and the warm start. None of them sees a label or an answer.


async def one_shot(question: str, env: Env, turns: PositiveInt = 2, head_start: bool = True) -> str:
    """As many passages, from the question alone."""
    await env.search(question, turns + 1 if head_start else turns)
    return ""


async def by_rule(
    question: str,
    env: Env,
    rules: Sequence[Rule] = ("all_read", "asked"),
    view: PositiveInt = _VIEW,
    later_view: NonNegativeInt = 0,
    head_start: bool = True,
) -> str:
    """The searcher's harness with a fixed rule for each turn in place of the policy."""
    plan = iter(rules)

    async def follow_rule(messages: list[Message], passages: list[Passage]) -> Reply:
        sight = _sight(question, messages, passages)
        text = _reply_text(sight.choose(next(plan)))
        return Reply(text, actions=parse_actions(text, tags=_TAGS))

    await _play(question, env, len(rules), view, later_view, head_start, follow_rule)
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
    sight = _sight(task.question, turn.messages, episode.passages)
    names = sight.names()
    rng = random.Random(env.seed)
    if names and rng.random() < explore:
        return _reply_text([rng.choice(names)])
    earlier_turns = len(episode.calls) - 1  # the last call is this one
    rule = rules[earlier_turns % len(rules)]
    return _reply_text(sight.choose(rule))


async def link_teacher(
    task: Task, episode: Episode, turn: Turn, env: Env, explore: Share = 0.8, more: Share = 0.0
) -> str:
    """Prefer a name that has a page of its own: any one on a share `explore` of turns, and else the first
    of several words. It asks the corpus about every name in view, which the policy can only learn to guess.

    On a share `more` of turns it asks for the next hit instead, since RL can only learn what it samples.
    """
    rng = random.Random(env.seed)
    if more and rng.random() < more:
        return _reply_text([])
    sight = _sight(task.question, turn.messages, episode.passages)
    links = [link for link in await sight.links(env) if _reply_text([link]) not in sight.replies]
    candidates = links or sight.names()
    if candidates and rng.random() < explore:
        return _reply_text([rng.choice(candidates)])
    return _reply_text(full_names(links)[:1] or sight.choose("asked_or_read"))


def _sight(question: str, messages: Sequence[Message], passages: Sequence[Passage]) -> Sight:
    """It is read from the policy's own prompt, so that rules and teachers see just what the policy does."""
    first, *later = [message["content"] for message in messages if message["role"] == "user"]
    titles = [passage.title for passage in passages]
    openings = [first.removesuffix(question).removesuffix("\n\n")]
    for shown, title in zip(later, titles[1:]):
        is_bare_title = shown == defuse(title)  # it has no text to follow a link from
        openings.append("" if is_bare_title else shown)
    return Sight(
        question,
        openings,
        titles,
        replies=[message["content"] for message in messages if message["role"] == "assistant"],
    )


def _reply_text(names: list[str]) -> str:
    if not names:
        return "<more></more>"
    words = " ".join(names).split()[:_QUERY_WORDS]
    # After a space, a name has the tokens that it had in the text.
    return f"<search> {' '.join(words)}</search>"


# The questions that RL trains on.


def bridged(step: int, env: TaskEnv, view: PositiveInt = _VIEW) -> list[Task]:
    """Questions on which the policy can see the name of a supporting passage that it still lacks.

    On the rest, a reward is mostly luck, and a CPU's time is better spent on these. Of questions that lack
    the same passages one is kept, since MuSiQue builds many from a few hops.
    """
    return env.draw(_bridged_pool(env, view), step)


def distinct(step: int, env: TaskEnv) -> list[Task]:
    """Questions whose evidence is mostly their own. MuSiQue builds many from a few hops."""
    if "distinct" not in env.cache:
        pool = []
        covered: set[str] = set()
        for task in sorted(env.tasks, key=lambda task: len(task.supporting_titles)):
            evidence = set(task.supporting_titles)
            if len(evidence & covered) < len(evidence) / 2:
                pool.append(task)
                covered |= evidence
        env.cache["distinct"] = pool or env.tasks  # a file may have no supporting titles
    return env.draw(env.cache["distinct"], step)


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
