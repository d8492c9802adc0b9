"""A researcher that is no chat model: one search for its task, then the best span by an extractive reader.

`harness.specialists: {researcher: researcher.py:extractive}` gives it to the central agent.
"""

import asyncio
import functools
from typing import Any

import torch
import transformers
from pydantic import PositiveInt

from nanocapo import cpu
from nanocapo.distributed import pick_device
from nanocapo.model import compute_dtype
from nanocapo.records import Passage
from nanocapo.rollout import EpisodeEnv

READER = "deepset/roberta-base-squad2"
MAX_TOKENS = 320  # of a question with its passage
MAX_SPAN = 15  # tokens
MARGIN = 3.0  # a passage that scores this far below the best seldom wins, and is not worth reading
Reader = tuple[str, torch.device, torch.dtype]


async def extractive(task: str, env: EpisodeEnv, k: PositiveInt = 2, reader: str = READER) -> str:
    """Answers one simple question in a few words."""
    hits = await env.search(task, k)
    passages = [hit for hit in hits if hit.score >= hits[0].score - MARGIN]
    config = env.runtime.config
    model = (reader, pick_device(config.device), compute_dtype(config))
    spans = await asyncio.gather(*(env.batched(best_spans, (model, task, hit)) for hit in passages))
    # A reranker's score and the reader's are both logits, so they add.
    scored = [(hit.score + score, text) for hit, (score, text) in zip(passages, spans)]
    return max(scored)[1] if scored else "Nothing was found."


async def one_search(question: str, env: EpisodeEnv, k: PositiveInt = 2, reader: str = READER) -> str:
    """The baseline, as a harness: the researcher gets the whole question, and its report is the answer."""
    return await extractive(question, env, k, reader)


@torch.no_grad()
def best_spans(requests: list[tuple[Reader, str, Passage]]) -> list[tuple[float, str]]:
    """For each (reader, question, passage): the best span's score, and its text."""
    results = []
    for reader, question, passage in requests:  # on a CPU, padding would cost more than a batch saves
        tokenizer, model, packed = load_reader(*reader)
        text = f"{passage.title}: {passage.text}"
        inputs = tokenizer(
            question,
            text,
            truncation=True,
            max_length=MAX_TOKENS,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        offsets = inputs.pop("offset_mapping")[0]  # [T, 2], in characters
        in_passage = torch.tensor([part == 1 for part in inputs.sequence_ids()])
        allowed = in_passage & (offsets[:, 0] > len(passage.title))  # the title is only context
        with cpu.using(packed):
            output = model(**inputs.to(model.device))
        start = output.start_logits[0].float().cpu()
        end = output.end_logits[0].float().cpu()

        is_span = (allowed[:, None] & allowed).triu().tril(MAX_SPAN - 1)  # [T, T]: first token, last token
        scores = (start[:, None] + end).masked_fill(~is_span, -torch.inf)
        first, last = divmod(int(scores.argmax()), len(scores))
        results.append((float(scores[first, last]), text[offsets[first, 0] : offsets[last, 1]]))
    return results


@functools.cache
def load_reader(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name, dtype=dtype).to(device)
    return transformers.AutoTokenizer.from_pretrained(name), model, cpu.pack_linears(model)
