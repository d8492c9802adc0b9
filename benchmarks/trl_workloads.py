"""TRL's side of what benchmarks/speed.py times: GRPOTrainer, on the work that workloads.py gives ours."""

import functools
import random
import re
import tempfile
from statistics import fmean
from typing import Any

import torch
import transformers
from workloads import GROUP, Lap

from nanocapo.config import Config, Plug
from nanocapo.data import load_data
from nanocapo.model import compute_dtype, locate
from nanocapo.records import Task
from nanocapo.rewards import token_f1
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime

# With these two, TRL's own tool loop reads and writes the tags that the warm start has learned.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | replace('tool', 'user') }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL = {"type": "function", "function": {"name": "researcher", "arguments": {"task": "{content}"}}}
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {"open": "<researcher>", "close": "</researcher>", "repeats": True, "transform": CALL},
        "content": {"close": "<|im_end|>"},
    },
}


def train(config: Config, lap: Lap, rows: list[dict], settings: dict[str, Any], **parts: Any) -> None:
    """With no reference model, activation checkpointing, logging or saving."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Laps(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            lap()

    arguments = GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        max_steps=config.steps,
        shuffle_dataset=False,
        beta=0.0,
        bf16=compute_dtype(config) == torch.bfloat16,
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"model_init_kwargs": {"dtype": "float32"}, "per_device_train_batch_size": 4} | settings,
    )
    path = locate(config.model, config)
    trainer = GRPOTrainer(path, args=arguments, train_dataset=Dataset.from_list(rows), **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Laps)
    # Stop strings need the tokenizer, which TRL does not pass on.
    trainer.model.generate = functools.partial(trainer.model.generate, tokenizer=trainer.processing_class)
    trainer.train()


def tokenizer_of(config: Config) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(config.model, config), padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def step(config: Config, lap: Lap, prompt: int, reply: int, **settings: Any) -> None:
    tokenizer = tokenizer_of(config)
    texts = ["".join(random.Random(i).choices("0123456789", k=prompt)) for i in range(2)]
    assert all(len(tokenizer.encode(text)) == prompt for text in texts), "the tokenizer must split digits"

    def alternate(completions: list[str], **_: Any) -> list[float]:
        return [float(i % 2) for i in range(len(completions))]

    settings |= {
        "num_generations": GROUP,
        "gradient_accumulation_steps": 2 * GROUP // settings.get("per_device_train_batch_size", 4),
        "max_completion_length": reply,
        "generation_kwargs": {"min_new_tokens": reply},
    }
    rows = [{"prompt": text} for text in texts]
    train(config, lap, rows, settings, reward_funcs=alternate, processing_class=tokenizer)


def recipe(config: Config, lap: Lap, **settings: Any) -> None:
    """A report comes as a new turn, where `central` renders its prompt afresh. There is no CAPO."""
    ours = Runtime(config.model_copy(update={"harness": Plug(name="researcher.py:one_search")}))
    delegations = []
    rewards = []

    @functools.cache  # as ours is
    def report(task: str) -> str:
        return rollout(ours, [Task("", task, [])], key=0, score=False)[0].answer

    def researcher(task: str) -> str:
        """Answers one simple question in a few words.

        Args:
            task: The question.
        """
        delegations.append(task)
        return f"report: ({task}) {report(task)}\n"

    def f1(completions: list[list[dict]], answers: list[list[str]], **_: Any) -> list[float]:
        finishes = [re.search("<finish>(.*?)</finish>", turns[-1]["content"]) for turns in completions]
        rewards[:] = [token_f1(found[1], gold) if found else 0.0 for found, gold in zip(finishes, answers)]
        return list(rewards)

    def counted_lap() -> None:
        lap(delegations=len(delegations), reward=fmean(rewards))
        delegations.clear()
        report.cache_clear()

    tasks = load_data(config.data).train[: config.steps * config.batch_size]
    [episode] = rollout(Runtime(config), tasks[:1], key=0)
    system = episode.calls[0].messages[0]
    rows = []
    for task in tasks:
        prompt = [system, {"role": "user", "content": f"{task.question}\n"}]
        rows.append({"prompt": prompt, "answers": task.answers})
    tokenizer = tokenizer_of(config)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.response_template = RESPONSE_TEMPLATE
    episodes = config.batch_size * config.group_size
    stops = ["</researcher>", "</finish>"]
    settings |= {
        "num_generations": config.group_size,
        "gradient_accumulation_steps": episodes // settings.get("per_device_train_batch_size", 4),
        "temperature": config.sampling.temperature,
        "learning_rate": config.optim.lr,
        "max_tool_calling_iterations": dict(config.harness)["turns"] - 1,
        "max_completion_length": config.budget.context,
        "generation_kwargs": {"max_new_tokens": config.budget.reply, "stop_strings": stops},
    }
    parts = {"reward_funcs": f1, "tools": [researcher], "processing_class": tokenizer}
    train(config, counted_lap, rows, settings, **parts)
