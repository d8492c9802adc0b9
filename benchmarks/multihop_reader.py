"""One fixed reader, which answers from whatever passages a searcher fetched."""

from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from support.config import Config
from support.model import loading, ranks
from support.records import Episode
from support.storage import append_rows, digest, read_rows

PASSAGE_WORDS = 100
BATCH = 8


def read_all(episodes: list[Episode], reader: str, cache: Path, config: Config) -> list[str]:
    """A greedy answer for each episode, from an encoder-decoder model. `cache` keeps those given before."""
    prompts = [_prompt(episode) for episode in episodes]
    answers = {row["key"]: row["answer"] for row in read_rows(cache)}
    todo = {prompt for prompt in prompts if digest(reader, prompt) not in answers}
    ordered = sorted(todo, key=lambda prompt: (len(prompt), prompt))  # so that little is padding
    if ordered:
        tokenizer = transformers.AutoTokenizer.from_pretrained(reader)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            reader, dtype=loading.compute_dtype(config)
        )
        model.to(ranks.pick_device(config.device))
    for start in tqdm(range(0, len(ordered), BATCH), "reading", leave=False, disable=None):
        batch = ordered[start : start + BATCH]
        inputs = tokenizer(batch, return_tensors="pt", padding=True, return_token_type_ids=False)
        with torch.no_grad():
            ids = model.generate(**inputs.to(model.device), max_new_tokens=12, do_sample=False)
        rows = []
        for prompt, answer in zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True)):
            answers[digest(reader, prompt)] = answer
            rows.append({"key": digest(reader, prompt), "answer": answer})
        append_rows(cache, rows)
    return [answers[digest(reader, prompt)] for prompt in prompts]


def _prompt(episode: Episode) -> str:
    """Passages are sorted, so that an answer depends on which were fetched and not on their order."""
    lines = []
    for passage in episode.passages:
        lines.append(f"{passage.title}: {' '.join(passage.text.split()[:PASSAGE_WORDS])}")
    return "\n".join([*sorted(lines), f"Answer from the text above. {episode.question}"])
