"""s3: only the searcher is trained, and a frozen generator answers from the passages that it selects.

    Gain Beyond RAG = Acc(generator on the searcher's passages) - Acc(generator on naive RAG's)

A config names four functions here: the harness `searcher`, the reward `gain`, the task source `rag_misses`
and the teacher `scripted`. See configs/s3_cpu.yaml and docs/s3.md. To change the reward, start at `accuracy`.
"""

import functools
import json
import random
import re
from collections.abc import Sequence
from dataclasses import replace
from string import Template
from typing import Literal

from pydantic import PositiveInt, ValidationError

from nanocapo.actions import defuse
from nanocapo.config import Section, Share, read_settings
from nanocapo.data.tasks import TaskEnv
from nanocapo.errors import PolicyFailure, ServiceError, UserError
from nanocapo.harness import conversation, read, show
from nanocapo.records import Env, Episode, Message, Passage, Task, Turn
from nanocapo.rewards import judged, normalize, span_match
from nanocapo.sft import adds_evidence, next_query

PROMPT = (
    "Find passages for another model to answer from. Keep up to $select of the latest results, as "
    "<important_info>[1, 2]</important_info>. Then search again with <query>words</query>, or end with "
    "<search_complete>True</search_complete>."
)
TAGS = ("think", "important_info", "search_complete", "query")
STOP = ("</query>", "True</search_complete>")
BASELINE = "rag_accuracy"  # the key in a task's `extra`
PLACES = {"question": "prompt", "results": "prompt", "passages": "results", "text": "passage"}  # in a Wording


# The searcher and the generator.


async def searcher(
    question: str,
    env: Env,
    k: PositiveInt = 8,
    select: PositiveInt = 3,
    turns: PositiveInt = 3,
    rag_k: PositiveInt = 3,
    wording: str | None = None,
) -> str:
    """Search, select, stop. "8-3-3" is `k` retrieved a search, `select` kept of them, and `turns` searches.

    The first block is naive RAG's. Selections index the retriever's own results, so none can be forged.
    `wording` is a YAML file with the prompt and formats of a searcher that was trained elsewhere.
    """
    words = read_wording(wording)
    block = await env.search(question, rag_k)
    messages = words.opening(question=question, select=select, results=words.show(block, env))
    kept: dict[str, Passage] = {}
    for turn in range(turns + 1):  # the last only selects
        reply = await env.chat(messages, role="searcher", actions=TAGS, stop=STOP)
        said = {action.name: action.text for action in reply.actions}
        for passage in selection(block, said.get("important_info"), select):
            kept.setdefault(passage.id, passage)
        if turn == turns or said.get("search_complete", "").lower() == "true":
            break
        if "query" not in said:
            raise PolicyFailure("length" if reply.finish == "length" else "malformed")
        block = await env.search(query_text(said["query"]), k)
        words.add_turn(messages, reply.text, words.show(block, env))
    env.notes["selected"] = list(kept)
    return await generate(question, list(kept.values()), env)


def selection(block: Sequence[Passage], said: str | None, limit: int) -> list[Passage]:
    """The first `limit` passages named, counting from 1. No selection names all; an empty one, none."""
    if said is None:
        return list(block[:limit])
    numbers = map(int, re.findall(r"-?\b\d{1,9}\b", said))
    named = [block[number - 1] for number in dict.fromkeys(numbers) if 1 <= number <= len(block)]
    return named[:limit]


def query_text(said: str) -> str:
    """{"query": "..."}, or the text as it stands."""
    try:
        query = json.loads(said)["query"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return said
    return query if isinstance(query, str) else said


async def generate(question: str, passages: Sequence[Passage], env: Env) -> str:
    """A prompt too long for the generator is no outage: the episode ends with the status `length`."""
    return await read(question, passages, env, role="generator")


# The reward.


async def accuracy(task: Task, answer: str, env: Env) -> float:
    """GenAcc: a gold answer occurs as a run of whole tokens; failing that, `roles.judge` decides, if set."""
    matched = span_match(answer, task.answers)
    if matched or "judge" not in env.roles:
        return matched
    return float(await judged(task, answer, env))


async def gain(task: Task, episode: Episode, env: Env) -> dict[str, float]:
    """Gain Beyond RAG: -1, 0 or 1."""
    if BASELINE not in task.extra:
        raise UserError(f"question {task.id} has no naive-RAG baseline; set tasks=s3.py:rag_misses")
    own = await accuracy(task, episode.answer, env)
    baseline = task.extra[BASELINE]
    return {"accuracy": own, "baseline": baseline, "total": own - baseline}


# The training questions.


def rag_misses(
    step: int, env: TaskEnv, rag_k: PositiveInt = 3, limit: PositiveInt | None = None, keep_hits: bool = False
) -> list[Task]:
    """The questions that naive RAG gets wrong, among `limit` drawn from those that are not yes or no."""
    if "pool" in env.cache:
        return env.draw(env.cache["pool"], step)
    tasks = [task for task in env.tasks if {"yes", "no"}.isdisjoint(map(normalize, task.answers))]
    count = min(limit or len(tasks), len(tasks))
    tasks = random.Random(env.seed).sample(tasks, count)

    # Each pass is saved, and the next asks again where a service failed, so an outage costs no question.
    baseline: dict[str, float] = {}
    while todo := [task for task in tasks if task.id not in baseline]:
        name = f"naive-rag-after-{len(baseline)}" if baseline else "naive-rag"
        baseline |= env.once(name, lambda: naive_rag(todo, env, rag_k))

    pool = env.cache["pool"] = []
    for task in tasks:
        score = baseline[task.id]
        if keep_hits or score == 0:
            pool.append(replace(task, extra=task.extra | {BASELINE: score}))
    if not pool:
        raise UserError("naive RAG misses no question; use harder ones, or set tasks.keep_hits=true")
    return env.draw(pool, step)


def naive_rag(tasks: Sequence[Task], task_env: TaskEnv, k: int) -> dict[str, float]:
    """Accuracy by id, of the questions on which no service failed. It is an error if there are none."""

    async def score(task: Task, env: Env) -> float | ServiceError:
        try:
            passages = await env.search(task.question, k)
            answer = await generate(task.question, passages, env)
            return await accuracy(task, answer, env)
        except PolicyFailure:  # the generator ran out of room, and so gave no answer
            return 0.0
        except ServiceError as error:
            return error

    scores = {}
    for task, result in zip(tasks, task_env.map(score, tasks)):
        if not isinstance(result, ServiceError):
            scores[task.id] = result
    if not scores:
        raise ServiceError(f"{len(tasks)} questions have no naive-RAG baseline ({result}); fix it and resume")
    return scores


# Beyond the paper: a teacher for a small model's warm start, and the wording of other people's searchers.


async def scripted(
    task: Task,
    episode: Episode,
    turn: Turn,
    env: Env,
    queries: Sequence[Literal["title", "question"]] = ("title",),
    k: PositiveInt = 3,
    repeat: Share = 0.0,
) -> str:
    """Select the gold evidence and search for what is missing, as `sft.scripted` does.

    On a share `repeat` of questions it searches for the question again, which adds nothing to naive RAG.
    A generator that the policy serves is taught the answer where the passages hold it, and else "unknown".
    """
    if turn.role == "generator":
        passages, _, _ = turn.messages[-1]["content"].rpartition("Question: ")
        held = [answer for answer in task.answers if span_match(passages, [answer])]
        return held[0] if held else "unknown"
    *earlier, latest = episode.searches
    seen = [passage for search in earlier for passage in search.passages]
    numbers = [n for n, passage in enumerate(latest.passages, 1) if adds_evidence(task, seen, [passage])]
    query = await next_query(task, episode.passages, env, queries, k)
    if query and random.Random(task.id).random() < repeat:
        query = None if earlier else task.question
    step = f"<query>{query}</query>" if query else "<search_complete>True</search_complete>"
    return f"<important_info>{numbers}</important_info>{step}"


class Wording(Section):
    """Templates, in which $name stands for a value."""

    system: str = PROMPT  # empty for none
    prompt: str = "Question: $question\n$results"
    results: str = "<information>$passages</information>"
    passage: str | None = None  # a line, of $number, $title and $text; by default as harness.show has it
    continued: bool = False  # results go on in the searcher's one reply, and not in a turn of the user's

    def opening(self, **values: object) -> list[Message]:
        system = Template(self.system).safe_substitute(values)
        user = Template(self.prompt).safe_substitute(values)
        messages = conversation(system, user)
        return messages if system else messages[1:]

    def show(self, block: Sequence[Passage], env: Env) -> str:
        lines = []
        if self.passage is None:
            lines.append(show(block, env, numbered=True))
        else:
            for number, passage in enumerate(env.fit(block), 1):
                values = {"number": number, "title": defuse(passage.title), "text": defuse(passage.text)}
                lines.append(Template(self.passage).safe_substitute(values))
        return Template(self.results).safe_substitute(passages="\n".join(lines))

    def add_turn(self, messages: list[Message], reply: str, results: str) -> None:
        if not self.continued:
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": results})
        elif "prefix" in messages[-1]:
            messages[-1]["content"] += reply + results
        else:
            messages.append({"role": "assistant", "content": reply + results, "prefix": True})


@functools.cache
def read_wording(file: str | None) -> Wording:
    settings = read_settings(file) if file else {}
    try:
        words = Wording.model_validate(settings)
    except ValidationError as errors:
        error = errors.errors()[0]
        raise UserError(f"{file}: {error['loc'][0]}: {error['msg']}; see docs/s3.md") from None
    for name, key in PLACES.items():
        template = getattr(words, key)
        if template is not None and name not in Template(template).get_identifiers():
            raise UserError(f"{file}: {key} has no ${name}; put it where that belongs")
    return words
