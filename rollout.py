"""Run harnesses concurrently, and record every call with the exact ids that it saw and sampled.

`EpisodeEnv` is the `env` of a harness. `rollout` turns tasks into scored episodes, alike on every rank.
"""

import asyncio
import copy
import functools
import random
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tqdm import tqdm

from capo import label_routes
from losses import overlong_penalty
from runtime import LocalModel, Query, Runtime
from sampler import Request
from support import ranks
from support.actions import parse_actions, tool_schema
from support.batching import Batcher
from support.chat import ReplyText, inline_tools
from support.endpoint import Endpoint
from support.errors import PolicyFailure, ServiceError, UserError
from support.records import Action, Call, Env, Episode, Message, Passage, Reply, Search, Task, Tool, Turn
from support.storage import seed_of

T = TypeVar("T")
Teacher = Callable[[Task, Episode, Turn, Env], Awaitable[str]]
SEARCH, FROZEN, POLICY = range(3)  # served in this order, so that the policy's batches are the fullest

# The latest call of the running coroutine. `asyncio.gather` copies it, so a sub-agent knows its parent.
_latest_call: ContextVar[int | None] = ContextVar("latest_call", default=None)


@dataclass
class EpisodeEnv:
    """`support.records.Env`, for one episode."""

    runtime: Runtime
    batcher: Batcher
    endpoints: dict[str, Endpoint]
    job: int
    seed: int
    temperature: float
    episode: Episode
    hidden: Sequence[str] = ()  # ids of passages that no search returns
    teach: Callable[[Turn], Awaitable[str]] | None = None  # writes the policy's replies in a demonstration
    replies: list[tuple[Call, Reply]] = field(default_factory=list)

    @property
    def notes(self) -> dict[str, Any]:
        return self.episode.notes

    @property
    def roles(self) -> list[str]:
        return list(self.runtime.config.roles)

    def tools(self, role: str) -> list[Callable[..., Any]]:
        return list(self.runtime.tools.get(role, []))

    def aside(self, purpose: str) -> "EpisodeEnv":
        """An env for a reward or a teacher. What they ask is no part of the episode, and is never trained."""
        scratch, seed = Episode(self.episode.task_id, self.episode.question), seed_of(self.seed, purpose)
        return replace(self, episode=scratch, seed=seed, teach=None, replies=[])

    async def search(self, query: str, k: int = 3, skip: Collection[str] = ()) -> list[Passage]:
        if k < 1:
            raise UserError(f"the harness searched with k={k}; ask for 1 passage or more")
        unwanted = {*self.hidden, *skip}
        request = Query(query, k + len(unwanted))
        await self._watch(self.batcher.submit(self.runtime.search, request, SEARCH, self.job))
        passages = [passage for passage in request.passages if passage.id not in unwanted][:k]
        calls = self.episode.calls
        self.episode.searches.append(Search(query, passages, len(calls), _parent(calls, session=None)))
        return list(passages)

    def fit(self, passages: Sequence[Passage]) -> list[Passage]:
        chat, room = self.runtime.policy.chat, self.runtime.config.budget.observation
        ids, fitted = [chat.encode(passage.text) for passage in passages], list(passages)
        # Shortest first: each gets an equal share of what is left, and passes on what it does not need.
        for done, i in enumerate(sorted(range(len(ids)), key=lambda i: len(ids[i]))):
            share = room // (len(ids) - done)
            if len(ids[i]) > share:
                fitted[i] = replace(passages[i], text=chat.decode(ids[i][:share]).rstrip("\ufffd"))
                self.episode.passages_cut += 1
            room -= min(len(ids[i]), share)
        return fitted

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
        settings, calls, session = self.runtime.role(role), self.episode.calls, session or role
        turn = Turn(
            role, copy.deepcopy(list(messages)), [*map(tool_schema, tools)], list(actions), list(stop)
        )
        budget = settings.max_tokens or self.runtime.config.budget.reply
        max_tokens = min(max_tokens or budget, budget)

        index = len(calls)
        call = Call(role, session, _parent(calls, session), turn.messages, settings.served_by == "policy")
        self.episode.overlapped |= call.trained and any(c.trained and not c.finish for c in calls)
        calls.append(call)

        if settings.served_by == "endpoint":
            reply = await self._watch(self._ask_endpoint(turn, index, max_tokens, schema))
        else:
            model = self.runtime.policy if call.trained else self.runtime.frozen(settings.model)
            reply = await self._watch(self._ask_local(model, turn, index, max_tokens))
        _latest_call.set(index)  # only now, since a teacher's own calls move it
        call.text, call.finish, call.actions = reply.text, reply.finish, [a.name for a in reply.actions]
        call.prompt_tokens, call.reply_tokens = reply.prompt_tokens, reply.reply_tokens
        self.replies.append((call, reply))
        return reply

    async def _ask_endpoint(
        self, turn: Turn, index: int, max_tokens: int, schema: dict[str, Any] | None
    ) -> Reply:
        if turn.role not in self.endpoints:
            self.endpoints[turn.role] = Endpoint(self.runtime.role(turn.role))
        # Tools go in the prompt, which works whether or not the server parses tool calls.
        messages = inline_tools(turn.messages, turn.tools)
        with self.batcher.remote():
            reply = await self.endpoints[turn.role].chat(
                messages,
                stop=turn.stop,
                max_tokens=max_tokens,
                schema=schema,
                seed=seed_of(self.seed, index) % 2**31,
            )
        return replace(reply, actions=_actions(reply.text, turn))

    async def _ask_local(self, model: LocalModel, turn: Turn, index: int, max_tokens: int) -> Reply:
        call, prompt = self.episode.calls[index], model.chat.prompt_ids(turn.messages, turn.tools)
        if len(prompt) >= model.context:
            call.finish = "length"
            raise PolicyFailure("length")
        request = Request(
            prompt,
            ReplyText(model.chat),
            max_tokens=min(max_tokens, model.context - len(prompt)),
            temperature=self.temperature if call.trained else self.runtime.role(turn.role).temperature,
            stop=turn.stop,
            rng=random.Random(seed_of(self.seed, index)),
        )
        if call.trained and self.teach:
            _dictate(request, await self.teach(turn))
        else:
            await self.batcher.submit(
                model.generate, request, POLICY if call.trained else FROZEN, self.job, index
            )

        sampled = request.reply
        actions = _actions(sampled.text, turn)
        if call.trained:
            call.prompt_ids, call.sampled_ids, call.logprobs = prompt, sampled.ids, request.logprobs
            call.routes, call.pieces = label_routes(sampled.spans, actions), sampled.pieces()
        return Reply(sampled.text, request.finish, actions, len(prompt), len(sampled.ids))

    async def _watch(self, work: Awaitable[T]) -> T:
        """A failed service voids the episode even if the harness catches the error and goes on."""
        try:
            return await work
        except ServiceError as error:
            self.episode.error = str(error)
            raise


def _parent(calls: Sequence[Call], session: str | None) -> int | None:
    """The session's last call; else this coroutine's; else, for a request from outside, the last answered."""
    in_session = [i for i, call in enumerate(calls) if call.session == session]
    latest = _latest_call.get()
    own = [latest] if latest is not None and latest < len(calls) else []
    return max(in_session or own or [i for i, call in enumerate(calls) if call.finish], default=None)


def _actions(text: str, turn: Turn) -> list[Action]:
    return parse_actions(text, [tool["function"]["name"] for tool in turn.tools], turn.actions)


def _dictate(request: Request, text: str) -> None:
    """Fill a request as if `text` had been sampled: the same stop strings and limits end it."""
    for token in [*request.reply.chat.encode(text), request.reply.chat.end_of_turn]:
        if not request.finish:
            request.push(token, 0.0)
    request.logprobs.clear()


async def play(task: Task, env: EpisodeEnv, teacher: Teacher | None = None, score: bool = True) -> Episode:
    """One episode: the harness, then the reward."""
    runtime, episode = env.runtime, env.episode
    if teacher:
        env.teach = lambda turn: teacher(task, episode, turn, env.aside(f"teacher {len(episode.calls)}"))
    try:
        try:
            answer = await runtime.harness(task.question, env)
            episode.answer = "" if answer is None else str(answer)
        except PolicyFailure as failure:
            episode.status = failure.status
        finally:  # before the reward, which may add to these or replace them
            for call, reply in env.replies:
                call.process_reward = reply.process_reward
        if score and not episode.error:
            _set_reward(episode, await runtime.reward(task, episode, env.aside("reward")), runtime)
    except ServiceError as error:
        episode.error = str(error)
    if episode.error:
        episode.status = "void"
    return episode


def _set_reward(episode: Episode, parts: Any, runtime: Runtime) -> None:
    parts = dict(parts) if isinstance(parts, dict) else {"total": parts}
    try:
        episode.reward_parts = {name: float(value) for name, value in parts.items()}
        episode.reward = episode.reward_parts.pop("total")
        if not abs(episode.reward) < float("inf"):
            raise ValueError
    except (TypeError, ValueError, KeyError):
        name = runtime.config.reward.name
        raise UserError(
            f"reward {name} returned {parts}; return numbers by name, with a finite total"
        ) from None
    if (limit := runtime.config.overlong) and runtime.config.kind == "rl":
        length = sum(len(call.sampled_ids) for call in episode.trained_calls)
        episode.reward_parts["overlong"] = limit.penalty * overlong_penalty(length, limit.limit, limit.buffer)
        episode.reward += episode.reward_parts["overlong"]


def map_tasks(
    runtime: Runtime,
    work: Callable[[Task, EpisodeEnv], Awaitable[T]],
    tasks: Sequence[Task],
    key: Any = None,
    temperature: float = 0.0,
    label: str | None = None,
) -> list[T]:
    """`await work(task, env)` for each task, shared among the ranks; every rank gets all the results.

    A call's seed comes from `key`, the task's place in the list and the call's place in the episode.
    """
    mine = ranks.share(list(enumerate(tasks)))
    progress = tqdm(
        total=len(mine), desc=label, leave=False, disable=None if label and ranks.is_main() else True
    )

    async def run_all() -> list[T]:
        batcher, endpoints = Batcher(), dict[str, Endpoint]()

        async def run_one(job: int, place: int, task: Task) -> T:
            seed = seed_of(runtime.config.seed, key, place)
            episode, hidden = (
                Episode(task.id, task.question, task.answers),
                task.extra.get("hidden_ids") or (),
            )
            env = EpisodeEnv(runtime, batcher, endpoints, job, seed, temperature, episode, hidden)
            result = await work(task, env)
            progress.update()
            return result

        try:
            jobs = [functools.partial(run_one, job, *item) for job, item in enumerate(mine)]
            return await batcher.run(jobs, runtime.config.memory.episodes)
        finally:
            for endpoint in endpoints.values():
                await endpoint.close()

    with progress:
        results = asyncio.run(run_all())
    runtime.clear_caches()
    return [result for part in ranks.gather(results) for result in part]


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
    """`samples` episodes a task. Each place in `tasks` is a group, whatever its id."""
    temperature = 0.0 if greedy else runtime.config.sampling.temperature
    repeated = [task for task in tasks for _ in range(samples)]
    work = functools.partial(play, teacher=teacher, score=score)
    episodes = map_tasks(runtime, work, repeated, key, temperature, label)
    for place, episode in enumerate(episodes):
        episode.group = place // samples

    runtime.recent_errors.extend(episode.error for episode in episodes)
    recent = max(list(runtime.recent_errors), [episode.error for episode in episodes], key=len)
    errors = [error for error in recent if error]
    if len(recent) >= 8 and len(errors) > runtime.config.max_void_rate * len(recent):
        raise ServiceError(
            f"{len(errors)} of the last {len(recent)} episodes were lost ({errors[-1]}); "
            "mend that, then resume"
        )
    return episodes
