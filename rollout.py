"""Play episodes concurrently, and record every call with the exact ids that it saw and sampled.

An episode is not one token sequence but a list of calls, each with a prompt of its own. So a sub-agent, a
backtrack or a summary needs no special care: each call is trained on the very prompt that it saw.

Start at `rollout`, then `play`. `EpisodeEnv` is the `env` that a harness is given.
"""

import asyncio
import copy
import functools
import random
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from nanocapo import distributed
from nanocapo.actions import parse_actions, tool_schema
from nanocapo.batcher import BatchCache, Batcher, run_async
from nanocapo.capo import label_routes
from nanocapo.chat import ReplyText, inline_tools
from nanocapo.data import Splits
from nanocapo.data.tasks import SOURCES, TaskEnv
from nanocapo.endpoint import Endpoint
from nanocapo.errors import PolicyFailure, ServiceError, UserError, warn
from nanocapo.losses import overlong_penalty
from nanocapo.plugins import load_plug, with_env
from nanocapo.records import Call, Delegation, Env, Episode, Message, Passage, Reply, Search, Task, Tool, Turn
from nanocapo.rewards import total_and_parts
from nanocapo.runtime import LocalModel, Query, Runtime
from nanocapo.sampler import Request
from nanocapo.storage import seed_of

T = TypeVar("T")
Teacher = Callable[[Task, Episode, Turn, Env], Awaitable[str]]
TaskDraw = Callable[[int, int], list[Task]]  # (step, attempt) -> tasks
# Requests are served in this order, so that the policy's batches are the fullest.
SEARCH, FROZEN, POLICY = range(3)

# The latest call of the running coroutine. `asyncio.gather` copies it, so a sub-agent knows its parent.
latest_call: ContextVar[int | None] = ContextVar("latest_call", default=None)


def rollout(
    runtime: Runtime,
    tasks: Sequence[Task],
    key: Any,
    samples: int = 1,
    greedy: bool = False,
    teacher: Teacher | None = None,
    score: bool = True,
    label: str | None = None,
) -> list[Episode]:
    """A group of `samples` scored episodes for each task. The same `key` gives the same samples.

    A `teacher` writes the policy's replies in its place, to make demonstrations. `label` shows progress.
    """
    temperature = 0.0 if greedy else runtime.config.sampling.temperature
    repeated = []
    for task in tasks:
        repeated += [task] * samples
    work = functools.partial(play, teacher=teacher, score=score)
    episodes = map_tasks(runtime, work, repeated, key, temperature, label)
    for place, episode in enumerate(episodes):
        episode.group = place // samples  # by place and not by id: a task drawn twice makes two groups
    runtime.outages.check(episodes)
    return episodes


async def play(task: Task, env: "EpisodeEnv", teacher: Teacher | None = None, score: bool = True) -> Episode:
    """One episode: the harness, then the reward.

    The policy's own failure, such as a malformed action, is scored. A service's failure voids the episode.
    """
    episode = env.episode
    if teacher:
        env.teach = lambda turn: teacher(task, episode, turn, env.aside(f"teacher {len(episode.calls)}"))
    stall = env.batcher.timeouts[env.job] = asyncio.timeout(None)  # the batcher ends it if the episode stalls
    try:
        async with stall:
            await _answer(task, episode, env)
            if score and not episode.error:
                await _score(task, episode, env)
    except ServiceError as error:
        episode.error = str(error)
    except PolicyFailure as failure:
        episode.error = f"a model that the reward asked could not reply ({failure.status})"
    except TimeoutError:
        if not stall.expired():
            raise
        episode.error = f"question {task.id!r} made no call for {env.batcher.stall:g} seconds (budget.stall)"
        warn(f"{episode.error}, so its episode is void")
    if episode.error:
        episode.status = "void"
    return episode


async def _answer(task: Task, episode: Episode, env: "EpisodeEnv") -> None:
    try:
        answer = await env.runtime.harness(task.question, env)
        if isinstance(answer, Reply):
            raise UserError("the harness returned a Reply; return its .text")
        episode.answer = "" if answer is None else str(answer)
    except PolicyFailure as failure:
        episode.status = failure.status
    for call, reply in env.replies:  # before the reward function, which may change them
        call.process_reward = reply.process_reward


async def _score(task: Task, episode: Episode, env: "EpisodeEnv") -> None:
    config = env.runtime.config
    result = await env.runtime.reward(task, episode, env.aside("reward"))
    total, parts = total_and_parts(result, task)
    if config.overlong and config.kind == "rl":
        length = sum(len(call.sampled_ids) for call in episode.trained_calls)
        penalty = overlong_penalty(length, config.overlong.limit, config.overlong.buffer)
        parts["overlong"] = config.overlong.penalty * penalty
        total += parts["overlong"]
    episode.reward = total
    episode.reward_parts = parts


def map_tasks(
    runtime: Runtime,
    work: Callable[[Task, "EpisodeEnv"], Awaitable[T]],
    tasks: Sequence[Task],
    key: Any = None,
    temperature: float = 0.0,
    label: str | None = None,
) -> list[T]:
    """`await work(task, env)` for all the tasks at once. Ranks share them out, and each gets every result."""
    places = distributed.share(range(len(tasks)))
    batcher = Batcher(runtime.config.budget.stall)
    endpoints: dict[str, Endpoint] = {}  # by role, opened on first use
    shown = label and distributed.is_main()
    progress = tqdm(total=len(places), desc=label, leave=False, disable=None if shown else True)

    async def run_task(job: int) -> T:
        task = tasks[places[job]]
        seed = seed_of(runtime.config.seed, key, places[job])  # not of the rank, so any number of ranks agree
        episode = Episode(task.id, task.question, task.answers)
        hidden = task.extra.get("hidden_ids") or ()
        result = await work(
            task, EpisodeEnv(runtime, batcher, endpoints, job, seed, temperature, episode, hidden)
        )
        progress.update()
        return result

    async def run_share() -> list[T]:
        try:
            jobs = [functools.partial(run_task, job) for job in range(len(places))]
            return await batcher.run(jobs, runtime.config.memory.episodes)
        finally:
            for endpoint in endpoints.values():
                await endpoint.close()

    with progress, distributed.failing_together():
        own_results = run_async(run_share())
    runtime.clear_caches()  # the weights are about to change
    return [result for of_rank in distributed.all_gather(own_results) for result in of_rank]


def task_source(runtime: Runtime, data: Splits, stage: str, cache: Path) -> TaskDraw:
    """What draws a step's `batch_size` tasks: by default, the next of a shuffle of the training questions."""
    config = runtime.config
    source = load_plug(config.tasks, "tasks", SOURCES, takes=2)
    env = TaskEnv(
        data.train,
        config.batch_size,
        config.steps,
        seed=f"{config.seed} {stage}",
        folder=cache,
        map=functools.partial(map_tasks, runtime, label="tasks"),
        corpus_hash=lambda: runtime.retriever.identity.get("corpus") if data.corpus else None,
    )

    def draw_tasks(step: int, attempt: int) -> list[Task]:
        if tasks := list(source(step, replace(env, attempt=attempt))):
            return tasks
        raise UserError(f"the task source {config.tasks.name} gave no task; return env.size of them")

    return draw_tasks


@dataclass
class EpisodeEnv:
    """What a harness can do in one episode. `records.Env` documents each method."""

    runtime: Runtime  # the models and the retriever
    batcher: Batcher  # holds each request until every episode waits, then serves them as one batch
    endpoints: dict[str, Endpoint]
    job: int  # this episode's number in the batcher
    seed: int
    temperature: float
    episode: Episode  # the record
    hidden: Sequence[str] = ()  # ids of passages that no search returns
    teach: Callable[[Turn], Awaitable[str]] | None = None  # writes the policy's replies in a demonstration
    replies: list[tuple[Call, Reply]] = field(default_factory=list)
    session: str | None = None  # a specialist's

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        role: str = "agent",
        session: str | None = None,
        tools: Sequence[Tool] = (),
        actions: Sequence[str] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        schema: dict[str, Any] | None = None,
    ) -> Reply:
        """Ask whoever serves `role`: the policy, a frozen model or an endpoint. Only the first is trained."""
        settings = self.runtime.role(role)
        budget = settings.max_tokens or self.runtime.config.budget.reply
        max_tokens = min(max_tokens or budget, budget)
        schemas = [tool_schema(tool) for tool in tools]
        turn = Turn(role, copy.deepcopy(list(messages)), schemas, list(actions), list(stop))

        calls = self.episode.calls
        session = session or self.session or role
        trained = settings.served_by == "policy"
        if trained and any(other.trained and not other.finish for other in calls):
            self.episode.overlapped = True  # its calls have no one order, which PPO needs
        call = Call(role, session, _parent(calls, session), turn.messages, trained)
        index = len(calls)
        calls.append(call)

        if settings.served_by == "endpoint":
            reply = await self._use(role, self._ask_endpoint(turn, index, max_tokens, schema))
        elif settings.served_by == "frozen":
            frozen = self.runtime.frozen(settings.model)
            reply = await self._use(role, self._ask_local(frozen, turn, index, max_tokens))
        else:
            reply = await self._ask_local(self.runtime.policy, turn, index, max_tokens)

        latest_call.set(index)  # only now, since a teacher's own calls move it
        call.text = reply.text
        call.finish = reply.finish
        call.only_thought = bool(reply.text.strip()) and not reply.conclusion
        call.actions = [action.name for action in reply.actions]
        call.prompt_tokens = reply.prompt_tokens
        call.reply_tokens = reply.reply_tokens
        self.replies.append((call, reply))
        return reply

    async def _ask_local(self, model: LocalModel, turn: Turn, index: int, max_tokens: int) -> Reply:
        call = self.episode.calls[index]
        prompt = model.chat.prompt_ids(turn.messages, turn.tools, turn.actions)
        room = model.context - len(prompt)
        if room < 1:
            call.finish = "length"
            raise PolicyFailure("length")

        sampled = ReplyText(model.chat, prompt, turn.messages)  # the ids, and the characters of each
        temperature = self.temperature if call.trained else self.runtime.role(turn.role).temperature
        rng = random.Random(seed_of(self.seed, index))
        request = Request(prompt, sampled, min(max_tokens, room), temperature, turn.stop, rng)
        if call.trained and self.teach:
            request.dictate(await self._use("teacher", self.teach(turn)))
        else:
            priority = POLICY if call.trained else FROZEN
            await self.batcher.submit(model.generate, request, priority, self.job, index)

        actions = sampled.actions(turn)
        if call.trained:  # the ids are kept as they were sampled: the text might encode differently
            call.prompt_ids = prompt
            call.sampled_ids = sampled.ids
            call.logprobs = request.logprobs
            call.pieces = sampled.pieces()  # each id's text, for the report
            call.routes = self.runtime.relabelled(sampled, label_routes(sampled.spans, actions))
        return Reply(
            sampled.text,
            request.finish,
            actions,
            len(prompt),
            len(sampled.ids),
            open_thought=sampled.open_thought,
        )

    async def _ask_endpoint(
        self, turn: Turn, index: int, max_tokens: int, schema: dict[str, Any] | None
    ) -> Reply:
        if turn.role not in self.endpoints:
            self.endpoints[turn.role] = Endpoint(self.runtime.role(turn.role))
        endpoint = self.endpoints[turn.role]
        # Tools go in the prompt, which works whether or not the server parses tool calls.
        messages = inline_tools(turn.messages, turn.tools)
        seed = seed_of(self.seed, index)
        with self.batcher.remote(self.job):
            reply = await endpoint.chat(
                messages, stop=turn.stop, max_tokens=max_tokens, schema=schema, seed=seed
            )
        reply.actions = parse_actions(reply.text, turn.tool_parameters, turn.actions)
        return reply

    async def search(self, query: str, k: int = 3, skip: Collection[str] = ()) -> list[Passage]:
        if k < 1:
            raise UserError(f"the harness searched with k={k}; ask for 1 passage or more")
        unwanted = {*self.hidden, *skip}
        request = Query(query, k + len(unwanted))
        await self._use("retriever", self.batcher.submit(self.runtime.search, request, SEARCH, self.job))
        wanted = [passage for passage in request.passages if passage.id not in unwanted]
        calls = self.episode.calls
        caller = _parent(calls, session=None)
        self.episode.searches.append(Search(query, wanted[:k], len(calls), caller, skipped=sorted(skip)))
        return wanted[:k]

    async def delegate(self, name: str, specialist: Callable[[str, Env], Awaitable[Any]], task: str) -> str:
        record = Delegation(name, task)
        self.episode.delegations.append(record)
        own_env = replace(self, session=f"{name}-{len(self.episode.delegations)}")
        try:
            record.report = str(await specialist(task, own_env))
        except PolicyFailure as failure:
            if failure.status != "length":
                raise
            record.report = f"The {name} ran out of room."
        return record.report

    async def batched(self, function: Callable[[list[Any]], list[Any]], request: Hashable) -> Any:
        cache = self.runtime.batch_caches.setdefault(function, BatchCache(function))
        await self.batcher.submit(cache.fill, request, FROZEN, self.job)
        return cache.results[request]

    async def _use(self, service: str, request: Awaitable[T]) -> T:
        """A failed service voids the episode even if the harness catches the error and goes on."""
        if service not in self.episode.services:
            self.episode.services.append(service)
        try:
            return await request
        except ServiceError as error:
            self.episode.error = str(error)
            raise

    def aside(self, purpose: str) -> "EpisodeEnv":
        """An env for a reward or a teacher. What they ask is no part of the episode, and is never trained."""
        scratch = Episode(self.episode.task_id, self.episode.question, services=self.episode.services)
        return replace(self, episode=scratch, seed=seed_of(self.seed, purpose), teach=None, replies=[])

    def fit(self, passages: Sequence[Passage]) -> list[Passage]:
        fitted = self.runtime.policy.chat.fit(passages, self.runtime.config.budget.observation)
        self.episode.passages_cut += sum(cut is not whole for cut, whole in zip(fitted, passages))
        return fitted

    def tools(self, role: str) -> list[Callable[..., Any]]:
        return [with_env(tool, self) for tool in self.runtime.tools.get(role, [])]

    @property
    def notes(self) -> dict[str, Any]:
        return self.episode.notes

    @property
    def roles(self) -> list[str]:
        return list(self.runtime.config.roles)


def _parent(calls: Sequence[Call], session: str | None) -> int | None:
    """The index of the call that led to a new call, or with no session to a search, and gets its credit."""
    newest_first = range(len(calls) - 1, -1, -1)
    for index in newest_first:
        if calls[index].session == session:
            return index
    latest = latest_call.get()
    if latest is not None and latest < len(calls):  # a new session: this coroutine's own last call
        return latest
    for index in newest_first:  # an outside agent's requests come from no coroutine of ours
        if calls[index].finish:
            return index
    return None
