"""A researcher that is no chat model: one search for its task, then a short answer by a frozen Flan-T5.

`harness.specialists: {researcher: researcher.py:read}` gives it to the central agent.
"""

import functools
from typing import Any

import torch
import transformers
from pydantic import PositiveInt

from nanocapo import cpu
from nanocapo.distributed import pick_device
from nanocapo.model import compute_dtype
from nanocapo.rollout import EpisodeEnv

READER = "google/flan-t5-base"
MARGIN = 5.0  # a passage that scores this far below the best seldom holds the answer
PASSAGE_WORDS = 90
ANSWER_TOKENS = 12
BATCH = 4  # on a CPU, padding costs a larger batch more than it saves
Reader = tuple[str, torch.device, torch.dtype]


async def read(task: str, env: EpisodeEnv, k: PositiveInt = 3, reader: str = READER) -> str:
    """Answers one simple question in a few words."""
    hits = await env.search(task, k)
    if not hits:
        return "Nothing was found."
    passages = [
        f"{hit.title}: {' '.join(hit.text.split()[:PASSAGE_WORDS])}"
        for hit in hits
        if hit.score >= hits[0].score - MARGIN
    ]
    prompt = "\n".join([*passages, f"Question: {task}", "Answer:"])
    config = env.runtime.config
    model = (reader, pick_device(config.device), compute_dtype(config))
    return await env.batched(answers, (model, prompt))


async def one_search(question: str, env: EpisodeEnv, k: PositiveInt = 3, reader: str = READER) -> str:
    """The baseline, as a harness: the researcher gets the whole question, and its report is the answer."""
    return await read(question, env, k, reader)


def answers(requests: list[tuple[Reader, str]]) -> list[str]:
    """The greedy answer to each (reader, prompt)."""
    results = {}
    for reader in dict.fromkeys(reader for reader, _ in requests):
        tokenizer, model, packed = load_reader(*reader)
        prompts = sorted((prompt for asked, prompt in requests if asked == reader), key=len)
        for start in range(0, len(prompts), BATCH):
            batch = prompts[start : start + BATCH]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(model.device)
            with cpu.using(packed):
                ids = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
            for prompt, text in zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True)):
                results[reader, prompt] = text.strip()
    return [results[request] for request in requests]


@functools.cache
def load_reader(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    # On a CPU, SDPA is the slower with T5's position bias.
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
    model = model.to(device)
    return transformers.AutoTokenizer.from_pretrained(name), model, cpu.pack_linears(model)
