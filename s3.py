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
from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveInt, ValidationError

from nanocapo.actions import defuse
from nanocapo.config import Section, Share, read_settings
from nanocapo.data.tasks import TaskEnv
from nanocapo.errors import PolicyFailure, ServiceError, UserError
from nanocapo.harness import conversation, read, show
from nanocapo.records import Env, Episode, Message, Passage, Task, Turn
from nanocapo.rewards import judged, normalize, span_match
from nanocapo.sft import missing_evidence, next_query

PROMPT = (
    "Find passages for another model to answer from. Keep up to $select of the latest results, as "
    "<important_info>[1, 2]</important_info>. Then search again with <query>words</query>, or end with "
    "<search_complete>True</search_complete>."
)
TAGS = ("think", "important_info", "search_complete", "query")
STOP = ("</query>", "True</search_complete>")
BASELINE = "rag_accuracy"  # the key in a task's `extra`


class Wording(Section):
    """Templates, in which $name stands for a value."""

    system: str = PROMPT  # empty for none
    prompt: str = "Question: $question\n$results"
    results: str = "<information>$passages</information>"
    passage: str | None = None  # a line, of $number, $title and $text; by default as harness.show has it
    continued: bool = False  # results go on in the searcher's one reply, and not in a turn of the user's

    def show(self, block: Sequence[Passage], env: Env) -> str:
        if self.passage is None:
            return Template(self.results).safe_substitute(passages=show(block, env, numbered=True))
        lines = []
        for number, passage in enumerate(env.fit(block), 1):
            values = {"number": number, "title": defuse(passage.title), "text": defuse(passage.text)}
            lines.append(Template(self.passage).safe_substitute(values))
        return Template(self.results).safe_substitute(passages="\n".join(lines))


@functools.cache
def read_wording(file: str | None) -> Wording:
    try:
        words = Wording.model_validate(read_settings(file) if file else {})
    except ValidationError as errors:
        error = errors.errors()[0]
        raise UserError(f"{file}: {error['loc'][0]}: {error['msg']}; see docs/s3.md") from None
    needed = {"prompt": {"question", "results"}, "results": {"passages"}, "passage": {"text"}}
    for key, names in needed.items():
        template = getattr(words, key)
        if template is not None and (missing := names - set(Template(template).get_identifiers())):
            raise UserError(f"{file}: {key} has no ${min(missing)}; put it where that belongs")
    return words


def check_wording(file: str) -> str:
    read_wording(file)  # with the config, so that a mistake need not wait for the first episode
    return file


async def searcher(
    question: str,
    env: Env,
    k: PositiveInt = 8,
    select: PositiveInt = 3,
    turns: PositiveInt = 3,
    rag_k: PositiveInt = 3,
    wording: Annotated[str, AfterValidator(check_wording)] | None = None,
) -> str:
    """Search, select, stop. "8-3-3" is `k` retrieved a search, `select` kept of them, and `turns` searches.

    The first block is naive RAG's. Selections index the retriever's own results, so none can be forged.
    `wording` is a YAML file with the prompt and formats of a searcher that was trained elsewhere.
    """
    words = read_wording(wording)
    block = await env.search(question, rag_k)
    values = {"question": question, "select": select, "results": words.show(block, env)}
    system = Template(words.system).safe_substitute(values)
    user = Template(words.prompt).safe_substitute(values)
    messages = conversation(system, user) if system else [{"role": "user", "content": user}]
    so_far = ""  # of a continued reply
    kept: dict[str, Passage] = {}
    for searches_left in range(turns, -1, -1):
        prefix: list[Message] = [{"role": "assistant", "content": so_far, "prefix": True}] if so_far else []
        reply = await env.chat(messages + prefix, role="searcher", actions=TAGS, stop=STOP)
        said = {action.name: action.text for action in reply.actions}
        for passage in selection(block, said.get("important_info"), select):
            kept.setdefault(passage.id, passage)
        if said.get("search_complete", "").lower() == "true" or not searches_left:
            break
        if "query" not in said:
            raise PolicyFailure("length" if reply.finish == "length" else "malformed")
        block = await env.search(query_text(said["query"]), k)
        if words.continued:
            so_far += reply.text + words.show(block, env)
        else:
            messages.append({"role": "assistant", "content": reply.text})
            messages.append({"role": "user", "content": words.show(block, env)})
    env.notes["selected"] = list(kept)
    return await generate(question, list(kept.values()), env)


def selection(block: Sequence[Passage], said: str | None, limit: int) -> list[Passage]:
    """The first `limit` passages named, counting from 1. No selection names all; an empty one, none."""
    if said is None:
        return list(block[:limit])
    numbers = dict.fromkeys(map(int, re.findall(r"-?\b\d{1,9}\b", said)))
    named = [block[number - 1] for number in numbers if 1 <= number <= len(block)]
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


def rag_misses(
    step: int, env: TaskEnv, rag_k: PositiveInt = 3, limit: PositiveInt | None = None, keep_hits: bool = False
) -> list[Task]:
    """The questions that naive RAG gets wrong, among `limit` drawn from those that are not yes or no."""
    if "pool" not in env.cache:
        tasks = [task for task in env.tasks if not {"yes", "no"} & set(map(normalize, task.answers))]
        tasks = random.Random(env.seed).sample(tasks, min(limit or len(tasks), len(tasks)))
        # Each pass is saved, and the next asks again where a service failed, so an outage costs no question.
        baseline: dict[str, float] = {}
        while todo := [task for task in tasks if task.id not in baseline]:
            name = f"naive-rag-after-{len(baseline)}" if baseline else "naive-rag"
            baseline |= env.once(name, functools.partial(naive_rag, todo, env, rag_k))
        pool = []
        for task in tasks:
            if keep_hits or not baseline[task.id]:
                pool.append(replace(task, extra=task.extra | {BASELINE: baseline[task.id]}))
        if not pool:
            raise UserError("naive RAG misses no question; use harder ones, or set tasks.keep_hits=true")
        env.cache["pool"] = pool
    return env.draw(env.cache["pool"], step)


def naive_rag(tasks: Sequence[Task], task_env: TaskEnv, k: int) -> dict[str, float]:
    """Accuracy by id, of the questions on which no service failed. It is an error if there are none."""

    async def score(task: Task, env: Env) -> float | ServiceError:
        try:
            answer = await generate(task.question, await env.search(task.question, k), env)
            return await accuracy(task, answer, env)
        except PolicyFailure:  # the generator ran out of room, and so gave no answer
            return 0.0
        except ServiceError as error:
            return error

    results = task_env.map(score, tasks)
    scored = {task.id: result for task, result in zip(tasks, results) if isinstance(result, float)}
    if not scored:
        raise ServiceError(
            f"{len(tasks)} questions have no naive-RAG baseline, such as {tasks[0].id} ({results[0]}); "
            "fix that, then resume"
        )
    return scored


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
        passages = turn.messages[-1]["content"].rpartition("Question: ")[0]
        return next((answer for answer in task.answers if span_match(passages, [answer])), "unknown")
    *earlier, block = (search.passages for search in episode.searches)
    seen = [passage for passages in earlier for passage in passages]
    missing = missing_evidence(task, seen)
    numbers = [n for n, p in enumerate(block, 1) if missing_evidence(task, [*seen, p]) != missing]
    query = await next_query(task, [*seen, *block], env, queries, k)
    if query and random.Random(task.id).random() < repeat:
        query = None if earlier else task.question
    step = f"<query>{query}</query>" if query else "<search_complete>True</search_complete>"
    return f"<important_info>{numbers}</important_info>{step}"
