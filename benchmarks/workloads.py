"""Our side of what benchmarks/speed.py times. Each function does its work `config.steps` times.

It calls `lap` after each, with any counts to show. With made-up tokens no reply may end before its length,
so both sides compute the same number.
"""

import random
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from statistics import fmean

from nanocapo import losses, train
from nanocapo.capo import Routing, probe
from nanocapo.chat import ReplyText
from nanocapo.config import Config
from nanocapo.data import load_data
from nanocapo.learner import Learner, load_policy
from nanocapo.records import ACTION, ARGS, Call, Episode
from nanocapo.runtime import LocalModel, Runtime
from nanocapo.sampler import Request

Lap = Callable[..., None]
GROUP, SYSTEM, QUESTION, REPLY, OBSERVATION, TURNS = 8, 200, 20, 30, 100, 3


def ids(count: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 700), k=count)


def sample(model: LocalModel, prompts: list[list[int]], length: int) -> list[Call]:
    model.chat.end_ids = set()
    requests = [Request(prompt, ReplyText(model.chat), length, 1.0) for prompt in prompts]
    model.generate(requests)
    return [replace(as_call(r.prompt, r.reply.ids), logprobs=r.logprobs) for r in requests]


def as_call(prompt: list[int], reply: list[int]) -> Call:
    routes = [ACTION] + [ARGS] * (len(reply) - 1)
    return Call("agent", "agent", None, [], True, prompt_ids=prompt, sampled_ids=reply, routes=routes)


def scored(calls: list[list[Call]]) -> list[Episode]:
    episodes = [Episode("", "", group=i // GROUP, reward=i % 2, calls=own) for i, own in enumerate(calls)]
    losses.assign_advantages(episodes, losses.grpo, 0.0)
    return episodes


def three_turns(questions: int, reply_to: Callable[[list[list[int]]], list[Call]]) -> list[list[Call]]:
    prompts = [ids(SYSTEM, "system") + ids(QUESTION, i // GROUP) for i in range(questions * GROUP)]
    turns = []
    for turn in range(TURNS):
        turns.append(reply_to(prompts))
        prompts = [
            c.prompt_ids + c.sampled_ids + ids(OBSERVATION, (turn, i)) for i, c in enumerate(turns[-1])
        ]
    return [list(calls) for calls in zip(*turns)]


def rollout(config: Config, lap: Lap) -> None:
    model = LocalModel(config.model, config)
    for _ in range(config.steps):
        three_turns(4, lambda prompts: sample(model, prompts, REPLY))
        model.clear()
        lap()


def update(config: Config, lap: Lap) -> None:
    def made_up(prompts: list[list[int]]) -> list[Call]:
        return [as_call(prompt, ids(REPLY, (i, len(prompt)))) for i, prompt in enumerate(prompts)]

    runtime = Runtime(config, training=True)
    learner, routing = learner_of(runtime)
    episodes = scored(three_turns(1, made_up))
    for _ in range(config.steps):
        train.update(runtime, learner, None, routing, episodes, step=1)
        lap()


def step(config: Config, lap: Lap, prompt: int, reply: int) -> None:
    runtime = Runtime(config, training=True)
    learner, _ = learner_of(runtime)
    for _ in range(config.steps):
        calls = sample(runtime.policy, [ids(prompt, i // GROUP) for i in range(2 * GROUP)], reply)
        runtime.policy.clear()
        train.update(runtime, learner, None, None, scored([[call] for call in calls]), step=1)
        learner.copy_to(runtime.policy.model)
        lap()


def recipe(config: Config, lap: Lap, learn: bool) -> None:
    """An RL step of harness_rl_cpu, or only its rollout, on the training questions in their order."""
    runtime = Runtime(config, training=True)
    learner, routing = learner_of(runtime) if learn else (None, None)
    tasks = iter(load_data(config.data).train)
    passes = []
    runtime.policy.model.register_forward_hook(lambda *_: passes.append(1))
    for number in range(1, config.steps + 1):
        passes.clear()
        played, to_train, _ = train.explore(
            runtime, lambda *_: list(islice(tasks, config.batch_size)), "rl", number
        )
        if learner:
            train.update(runtime, learner, None, routing, to_train, number)
            learner.copy_to(runtime.policy.model)
        delegations = sum(len(episode.delegations) for episode in played)
        lap(delegations=delegations, passes=len(passes), reward=fmean(e.reward or 0 for e in played))


def learner_of(runtime: Runtime) -> tuple[Learner, Routing | None]:
    """Any CAPO is `random`, whose steps cost what those of `units` do, and which needs no probe."""
    config, policy = runtime.config, runtime.policy
    routing = None if config.capo.mode == "off" else probe(policy.model, policy.engine, [], config)
    return Learner(load_policy(config, policy.engine, routing), config), routing
