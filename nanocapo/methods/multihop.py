"""A searcher for multi-hop questions, with its baselines, teachers and task sources. See docs/multihop.md.

On each turn the policy fetches one passage: it writes a query, or asks for the next hit of the last one,
which at first is the question. So every episode ends with the same number of passages, and only better
choices can raise its recall. To change what the policy sees or can do, start at `searcher`.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from nanocapo import s3
from nanocapo.actions import defuse, parse_actions
from nanocapo.config import Share
from nanocapo.data.layouts import page_key
from nanocapo.data.tasks import TaskEnv
from nanocapo.harness import conversation
from nanocapo.methods.spans import find_names
from nanocapo.records import Env, Episode, Message, Passage, Reply, Task, Turn
from nanocapo.rewards import span_match
from nanocapo.search.terms import content_words, page_name

PROMPT = "Find what the question needs. Write <search>words</search>, or <more></more> for the next hit."
TAGS = ("search", "more")
STOP = ("</search>", "</more>")
VIEW = 60  # words of the first passage
QUERY_WORDS = 6
PENALTY = -0.1  # the process reward of too long a query, or of no action, which is played as <more>

Rule = Literal[  # see `pick`
    "more", "asked", "read", "all_read", "asked_or_read", "asked_or_all_read",
    "latest", "all_latest", "asked_or_latest", "asked_or_all_latest",
]  # fmt: skip


async def searcher(
    question: str,
    env: Env,
    turns: PositiveInt = 2,
    answer: bool = False,
    view: PositiveInt = VIEW,
    later_view: NonNegativeInt = 0,
    head_start: bool = True,
    rules: Sequence[Rule] = (),
) -> str:
    """The policy sees each passage's title, `view` words of the first and `later_view` of the others.

    With `head_start`, the question fetches a passage before the first turn. With `answer`, s3's frozen
    generator answers. With `rules`, those take turns in the policy's place, as a baseline.
    """
    query = question
    passages = await env.search(query, 1) if head_start else []
    messages = first_prompt(question, passages, view)
    for turn in range(turns):
        if rules:
            asked, read = new_names(question, messages, passages)
            text = search_for(pick(rules[turn % len(rules)], asked, read))
            reply = Reply(text, actions=parse_actions(text, tags=TAGS))
        else:
            reply = await env.chat(messages, role="searcher", actions=TAGS, stop=STOP)

        actions = [action for action in reply.actions if not action.error]
        if not actions:
            reply.process_reward = PENALTY
        elif actions[0].name == "search":
            written = actions[0].text.split()
            if len(written) > QUERY_WORDS:  # the rest is cut; if that were free, replies would grow
                reply.process_reward = PENALTY
            query = full_query(" ".join(written[:QUERY_WORDS]), question, passages)

        fetched = [passage.id for passage in passages]
        hits = await env.search(query, 1, skip=fetched)
        if not hits:  # the budget is always spent
            query = question
            hits = await env.search(query, 1, skip=fetched)
        passages += hits
        if hits and not fetched:  # episodes that reach the same first passage share one prompt from here
            messages = first_prompt(question, passages, view)
        else:
            shown = opening(hits[0], later_view) if hits else "No results."
            messages.append({"role": "assistant", "content": reply.text})
            messages.append({"role": "user", "content": shown})
    return await s3.generate(question, passages, env) if answer else ""


async def one_shot(question: str, env: Env, turns: PositiveInt = 2, head_start: bool = True) -> str:
    """A baseline: as many passages, from the question alone."""
    await env.search(question, turns + 1 if head_start else turns)
    return ""


def full_query(name: str, question: str, passages: Sequence[Passage]) -> str:
    """The words of the question that no title accounts for yet, then [[a name]], whose page comes first."""
    covered = title_words(passages)
    words = re.findall(r"\w+", question.lower())
    open_words = [word for word in words if word not in covered]
    return " ".join([*open_words, f"[[{name}]]"])


def first_prompt(question: str, passages: Sequence[Passage], view: int) -> list[Message]:
    if passages:
        question = f"{opening(passages[0], view)}\n\n{question}"
    return conversation(PROMPT, question)


def opening(passage: Passage, view: int) -> str:
    words = " ".join(passage.text.split()[:view])
    return defuse(f"{passage.title}: {words}" if view else passage.title)


def title_words(passages: Sequence[Passage]) -> set[str]:
    return content_words(" ".join(passage.title for passage in passages))


# Rules and teachers. They read the policy's own prompt, and see no label or answer.


def pick(rule: Rule, asked: list[str], read: list[list[str]]) -> list[str]:
    """The names to search for, from those in the question and in each passage. None at all is <more>."""
    seen = read[-1] if rule.endswith("latest") else read[0]
    match rule:
        case "more":
            return []
        case "asked":
            return asked[:1]
        case "read" | "latest":
            return full_names(seen)[:1]
        case "all_read" | "all_latest":
            return seen
        case "asked_or_read" | "asked_or_latest":
            return full_names(asked + seen)[:1]
        case "asked_or_all_read" | "asked_or_all_latest":
            return full_names(asked)[:1] or full_names(seen)


async def teacher(
    task: Task,
    episode: Episode,
    turn: Turn,
    env: Env,
    rules: Sequence[Rule] = ("asked_or_read",),
    explore: Share = 0.5,
) -> str:
    """Follow the rules; but on a share `explore` of turns, try any one name, so that RL can sample each."""
    asked, read = new_names(task.question, turn.messages, episode.passages)
    names = list(dict.fromkeys(chain(asked, *read)))
    rng = random.Random(env.seed)
    if names and rng.random() < explore:
        return search_for([rng.choice(names)])
    earlier_turns = len(episode.calls) - 1  # the last call is this one
    rule = rules[earlier_turns % len(rules)]
    return search_for(pick(rule, asked, read))


async def link_teacher(
    task: Task, episode: Episode, turn: Turn, env: Env, explore: Share = 0.8, more: Share = 0.0
) -> str:
    """Prefer a name that has a page of its own: any one on a share `explore` of turns, and else the first
    of several words. It asks the corpus about every name in view, which the policy can only learn to guess.

    On a share `more` of turns it asks for the next hit instead, since RL can only learn what it samples.
    """
    rng = random.Random(env.seed)
    if more and rng.random() < more:
        return search_for([])
    question = task.question
    texts = shown_texts(question, turn.messages, episode.passages)
    fetched = [content_words(page_name(passage.title)) for passage in episode.passages]
    replies = contents(turn.messages, "assistant")
    links = []
    for link in await find_links("\n".join([question, *texts]), env):
        if content_words(link) not in fetched and search_for([link]) not in replies:
            links.append(link)

    asked, read = new_names(question, turn.messages, episode.passages)
    candidates = links or list(dict.fromkeys(chain(asked, *read)))
    if candidates and rng.random() < explore:
        return search_for([rng.choice(candidates)])
    return search_for(full_names(links)[:1] or pick("asked_or_read", asked, read))


async def find_links(text: str, env: Env) -> list[str]:
    """The spans of a text that name a page of the corpus, in order. It takes a search for each name."""
    mentions: list[re.Match[str]] = []
    for name in find_names(text):
        for hit in await env.search(f"[[{name}]]", 5):
            page = page_name(hit.title)
            if content_words(page):
                mentions += re.finditer(rf"(?i)(?<!\w){re.escape(page)}(?!\w)", text)

    links = []
    end = 0
    for mention in sorted(mentions, key=lambda mention: (mention.start(), -mention.end())):
        if mention.end() > end and not mention[0].islower():  # not "York" in "New York", nor "a house"
            links.append(mention[0])
            end = mention.end()
    return list(dict.fromkeys(links))


def new_names(
    question: str, messages: Sequence[Message], passages: Sequence[Passage]
) -> tuple[list[str], list[list[str]]]:
    """The names not yet found or searched for: those in the question, and those in each passage."""
    said = " ".join(contents(messages, "assistant"))
    found = title_words(passages)
    known = found | content_words(question)
    asked = []
    for name in find_names(question):
        if name not in said and content_words(name) - found:
            asked.append(name)
    read = []
    for text in shown_texts(question, messages, passages):
        untried = [name for name in find_names(text) if name not in said]
        read.append([name for name in untried if not content_words(name) & known])
    return asked, read


def shown_texts(question: str, messages: Sequence[Message], passages: Sequence[Passage]) -> list[str]:
    """As much of each passage as the prompt holds. A bare title has no text to follow a link from."""
    first, *later = contents(messages, "user")
    texts = [first.removesuffix(question).removesuffix("\n\n")]
    for shown, passage in zip(later, passages[1:]):
        texts.append("" if shown == defuse(passage.title) else shown)
    return texts


def contents(messages: Sequence[Message], role: str) -> list[str]:
    return [message["content"] for message in messages if message["role"] == role]


def full_names(names: Sequence[str]) -> list[str]:
    """A name of several words is less often a mere place or adjective."""
    return [name for name in names if " " in name]


def search_for(names: list[str]) -> str:
    """After a space, a name has the tokens that it had in the text."""
    words = " ".join(names).split()[:QUERY_WORDS]
    return f"<search> {' '.join(words)}</search>" if names else "<more></more>"


# The questions that RL trains on. MuSiQue builds many from a few hops, so each source thins those out.


def distinct(step: int, env: TaskEnv) -> list[Task]:
    """Questions whose evidence is mostly their own."""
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


def bridged(step: int, env: TaskEnv, view: PositiveInt = VIEW) -> list[Task]:
    """Questions on which the policy can see the name of a passage that it lacks. The rest are luck."""
    return env.draw(bridged_pool(env, view), step)


def bridged_misses(
    step: int, env: TaskEnv, rag_k: PositiveInt = 3, limit: PositiveInt | None = None
) -> list[Task]:
    """For s3: those of the `bridged` questions that naive RAG gets wrong."""
    return s3.rag_misses(step, replace(env, tasks=bridged_pool(env, VIEW)), rag_k, limit)


def bridged_pool(env: TaskEnv, view: int) -> list[Task]:
    async def named_evidence(task: Task, env: Env) -> frozenset[str]:
        visible = task.question
        lacking = set(map(page_key, task.supporting_titles))
        for hit in await env.search(task.question, 1):
            visible += " " + opening(hit, view)
            lacking.discard(page_key(hit.title))
        return frozenset(title for title in lacking if span_match(visible, [page_name(title)]))

    if "bridged" not in env.cache:
        evidence = env.map(named_evidence, env.tasks)
        one_each = dict(zip(evidence, env.tasks))
        one_each.pop(frozenset(), None)
        env.cache["bridged"] = list(one_each.values()) or env.tasks  # a file may have no supporting titles
    return env.cache["bridged"]
