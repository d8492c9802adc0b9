"""What benchmarks/speed.py times. Each function sets one side up, and returns the work to time.

Token counts are the same on both sides, because no reply may end before its length.
"""

import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers

from nanocapo import losses, train
from nanocapo.capo import probe
from nanocapo.chat import ReplyText
from nanocapo.config import Config
from nanocapo.learner import Learner, load_policy
from nanocapo.model import compute_dtype, locate
from nanocapo.records import ACTION, ARGS, Call, Episode
from nanocapo.runtime import LocalModel, Runtime
from nanocapo.sampler import Request

Work = Callable[[], object]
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


def rollout(config: Config, questions: int = 4) -> Work:
    model = LocalModel(config.model, config)
    return lambda: (three_turns(questions, lambda prompts: sample(model, prompts, REPLY)), model.clear())


def update(config: Config, questions: int = 4) -> Work:
    def made_up(prompts: list[list[int]]) -> list[Call]:
        return [as_call(prompt, ids(REPLY, (i, len(prompt)))) for i, prompt in enumerate(prompts)]

    runtime = Runtime(config, training=True)
    episodes = scored(three_turns(questions, made_up))
    policy = runtime.policy
    routing = None if config.capo.mode == "off" else probe(policy.model, policy.engine, episodes[:8], config)
    learner = Learner(load_policy(config, policy.engine, routing), config)
    return lambda: train.update(runtime, learner, None, routing, episodes, step=1)


def step(config: Config, prompt: int, reply: int, questions: int = 2) -> Work:
    runtime = Runtime(config, training=True)
    policy = runtime.policy
    learner = Learner(load_policy(config, policy.engine, None), config)

    def work() -> None:
        calls = sample(policy, [ids(prompt, i // GROUP) for i in range(questions * GROUP)], reply)
        policy.clear()
        train.update(runtime, learner, None, None, scored([[call] for call in calls]), step=1)
        learner.copy_to(policy.model)

    return work


def trl_step(config: Config, prompt: int, reply: int, weights: str = "float32") -> Work:
    """One step of GRPOTrainer, with no reference model, activation checkpointing, logging or saving."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    path = locate(config.model, config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["".join(random.Random(i).choices("0123456789", k=prompt)) for i in range(2)]
    assert all(len(tokenizer.encode(text)) == prompt for text in texts), "the tokenizer must split digits"

    def alternate(completions: list[str], **_: Any) -> list[float]:
        return [float(i % 2) for i in range(len(completions))]

    settings = GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        num_generations=GROUP,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2 * GROUP // 4,
        max_completion_length=reply,
        generation_kwargs={"min_new_tokens": reply},
        max_steps=1,
        beta=0.0,
        bf16=compute_dtype(config) == torch.bfloat16,
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=False,
        model_init_kwargs={"dtype": weights},
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        path, alternate, settings, Dataset.from_dict({"prompt": texts}), processing_class=tokenizer
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train
