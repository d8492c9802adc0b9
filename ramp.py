"""RAMP, MaskSearch's pre-training task: mask salient spans of a passage, and fill them with a search tool.

    python ramp.py --corpus C --out FILE [--limit N]    # write tasks; run it again to go on after a stop

A config names the harness `fill`, the task source `curriculum` and `reward`; with `data.train:
ramp.py:from_corpus` it needs no task file. See configs/masksearch_cpu.yaml and docs/masksearch.md.
The rules that find spans are in nanocapo/methods/spans.py. To mask in another way, start at `make_task`.
"""

import argparse
import asyncio
import heapq
import math
import random
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt
from tqdm import tqdm

from nanocapo.actions import unlisted
from nanocapo.batcher import run_async
from nanocapo.config import Config, Data, Role
from nanocapo.data.files import resolve
from nanocapo.data.layouts import is_prose, read_passages
from nanocapo.endpoint import Endpoint
from nanocapo.errors import PolicyFailure, UserError, run_command
from nanocapo.harness import conversation, search
from nanocapo.methods.spans import MASK, find_spans, usable_spans
from nanocapo.records import Call, Env, Episode, Passage, Task
from nanocapo.rewards import exact_match, judged, normalize, token_recall
from nanocapo.storage import Record, append_rows, digest, lock_folder, parse_record, seed_of

if TYPE_CHECKING:  # it imports torch, which making tasks does not need
    from nanocapo.data.tasks import TaskEnv

Target = Literal["spans", "paragraph"]
Surprise = Callable[[Passage, list[str], list[str]], list[float]]  # (passage, masked, candidates) -> NLL

FILL_PROMPT = (
    f"Fill each {MASK}. You may reason in <think></think>. To look something up, write "
    "<search>query</search>, and results come back in <information></information>. "
    "End with <answer>{}</answer>."
)
ANSWER_FORMS = {"spans": "first span; second span", "paragraph": "the whole text, filled in"}
EXTRACT_PROMPT = (
    "List the names, dates, technical terms and numbers in the text that a reader would have to look up. "
    "Copy each exactly, one a line, and write nothing else."
)
CLOZE_PROMPT = f"Write the words that {MASK} stands for."
CHUNK_WORDS = Data().chunk_words
MAX_HELD = 250_000  # passages in memory while sampling
BATCH = 64  # passages whose spans an LLM is asked for at once


# Training: the harness, the curriculum and the reward.


async def fill(
    question: str, env: Env, turns: PositiveInt = 6, k: PositiveInt = 3, target: Target = "spans"
) -> str:
    """The `search` harness under another instruction, so that one action syntax carries over downstream."""
    return await search(question, env, turns, k, FILL_PROMPT.format(ANSWER_FORMS[target]))


def curriculum(step: int, env: "TaskEnv", order: Literal["rising", "mixed"] = "rising") -> list[Task]:
    """Each number of masks in turn, for an equal share of the steps; or all of them mixed."""
    if order == "mixed":
        return env.draw(env.tasks, step)
    if not env.cache:
        for task in env.tasks:
            if "masks" not in task.extra:
                raise UserError(f"question {task.id} has no masks; point data.train at tasks from ramp.py")
            env.cache.setdefault(len(task.extra["masks"]), []).append(task)
    counts = sorted(env.cache)
    level = (step - 1) * len(counts) // env.steps
    return env.draw(env.cache[counts[level]], step)


async def reward(
    task: Task,
    episode: Episode,
    env: Env,
    answer: Literal["recall", "penalized", "judge"] = "penalized",
    slack: PositiveFloat = 2.0,
) -> dict[str, float]:
    """(format + answer) / 2. On a downstream question, the answer is one span with several gold forms."""
    said = [episode.answer]
    gold = [task.answers]
    masks = task.extra.get("masks", [])
    if task.answers == ["; ".join(masks)]:  # the i-th part of the reply answers the i-th mask
        said = episode.answer.split(";") + [""] * len(masks)  # a mask with no part is answered with nothing
        gold = task.answer_parts
    recall = fmean(map(token_recall, said, gold))
    exact = fmean(map(exact_match, said, gold))

    score = recall
    if answer == "penalized":
        score -= length_penalty(episode.answer, task.answers, slack)
    elif answer == "judge":
        score = float(await judged(task, episode.answer, env))
    form = float(episode.status == "ok" and episode.answer.strip() != "")
    return {"format": form, "recall": recall, "spans": exact, "answer": score, "total": (form + score) / 2}


def length_penalty(answer: str, gold: Sequence[str], slack: float = 2.0) -> float:
    """0.2 x clamp(log2(answer length / (slack x gold length)), 0, 4), in words: no free guesses."""

    def words(text: str) -> int:
        # Guesses may be joined by commas or slashes alone. The comma of 1,000 joins none.
        spaced = re.sub(r"(?<!\d),|,(?!\d{3}\b)|[/|;]", " ", text)
        return len(normalize(spaced).split())

    ratio = words(answer) / (slack * max(1, *map(words, gold)))
    return 0.2 * min(math.log2(max(ratio, 1.0)), 4.0)


# Making tasks.


def make_task(
    passage: Passage,
    candidates: Iterable[str],
    seed: int = 0,
    max_masks: int = 4,
    surprise: Surprise | None = None,
    hide_source: bool = False,
    target: Target = "spans",
) -> Record | None:
    """Mask 1 to `max_masks` spans: at random, or greedily by perplexity. None if it has no span."""
    if not (spans := usable_spans(passage, candidates)):
        return None
    rng = random.Random(f"{seed} {passage.id}")
    count = rng.randint(1, min(max_masks, len(spans)))
    if surprise:
        chosen: list[str] = []
        for _ in range(count):
            scores = surprise(passage, chosen, spans)
            hardest = scores.index(max(scores))
            chosen.append(spans.pop(hardest))
    else:
        chosen = rng.sample(spans, count)

    masks = sorted(chosen, key=passage.text.find)
    text = passage.text
    for span in masks:  # each occurs once
        text = text.replace(span, MASK)
    row: Record = {
        "id": f"{passage.id}-{digest(masks)[:8]}",
        "question": f"Title: {passage.title}\n{text}",
        "masks": masks,
        "k": count,
        "passage_id": passage.id,
        "dataset": f"ramp-k{count}",
    }
    if target == "paragraph":
        row["answers"] = [passage.text]
    if hide_source:
        return row | {"hidden_ids": [passage.id]}
    return row | {"supporting_ids": [passage.id], "supporting_titles": [passage.title]}


def from_corpus(
    passages: Iterable[Passage],
    limit: PositiveInt | None = None,
    seed: int = 0,
    max_masks: PositiveInt = 4,
    hide_source: bool = False,
    target: Target = "spans",
) -> Iterator[Record]:
    """Rule-based tasks, made as a run starts: `data.train: ramp.py:from_corpus?limit=1000` takes a sample."""
    # Reservoir sampling: a heap of (random key, position, task) keeps the `limit` highest keys.
    sample: list[tuple[int, int, Record]] = []
    for position, passage in enumerate(passages):
        key = seed_of(seed, passage.id)
        is_full = len(sample) == limit
        if is_full and key < sample[0][0]:
            continue
        if row := make_task(passage, find_spans(passage), seed, max_masks, None, hide_source, target):
            add = heapq.heapreplace if is_full else heapq.heappush
            add(sample, (key, position, row))
    sample.sort(key=lambda entry: entry[1])
    return (row for _, _, row in sample)


# The command, which can also take spans from an LLM and choose among them by perplexity.


async def extract(passages: Iterable[Passage], role: Role) -> list[list[str]]:
    """Candidate spans from an LLM. What it invents or gives away, `usable_spans` drops."""
    endpoint = Endpoint(role)

    async def ask(passage: Passage) -> list[str]:
        try:
            reply = await endpoint.chat(conversation(EXTRACT_PROMPT, passage.text), max_tokens=256)
        except PolicyFailure:  # too long for its context
            return []
        lines = map(str.strip, reply.conclusion.splitlines())
        return [line if line in passage.text else unlisted(line) for line in lines]

    try:
        return await asyncio.gather(*map(ask, passages))
    finally:
        await endpoint.close()


def model_surprise(name: str) -> Surprise:
    """Each candidate's mean NLL under a model that sees neither it nor the spans already masked."""
    import torch  # here, so that random masking starts at once

    from nanocapo.runtime import LocalModel
    from nanocapo.tree import pack_calls, token_logprobs

    config = Config(model=name)
    scorer = LocalModel(name, config)

    @torch.no_grad()
    def surprise(passage: Passage, masked: list[str], candidates: list[str]) -> list[float]:
        text = passage.text
        for span in masked:
            text = text.replace(span, "...")
        calls = []
        for span in candidates:
            messages = conversation(CLOZE_PROMPT, f"{passage.title}\n{text.replace(span, MASK)}")
            prompt = scorer.chat.prompt_ids(messages)
            reply = scorer.chat.encode(span)
            calls.append(Call("", "", None, [], prompt_ids=prompt, sampled_ids=reply))
        nll = [0.0] * len(calls)
        for pack in pack_calls(calls, config.memory, scorer.engine):
            logprobs, _ = token_logprobs(scorer.model, pack, scorer.engine)
            lengths = [len(calls[index].sampled_ids) for index in pack.members]
            for index, span_logprobs in zip(pack.members, logprobs.split(lengths)):
                nll[index] = -span_logprobs.mean().item()
        return nll

    return surprise


def shuffled(read: Callable[[], Iterable[Passage]], seed: int, chunk: int = MAX_HELD) -> Iterator[Passage]:
    """Every passage once. The corpus is read again for each chunk, since it may not fit in memory."""
    last_key = (-1, -1)
    while True:
        keyed = (((seed_of(seed, p.id), position), p) for position, p in enumerate(read()))
        drawn = heapq.nsmallest(chunk, (entry for entry in keyed if entry[0] > last_key))
        yield from (passage for _, passage in drawn)
        if len(drawn) < chunk:
            return
        last_key = drawn[-1][0]


def last_row(path: Path) -> Record:
    """The last complete row of a file that may be too large to hold; empty if it has none yet."""
    if not path.exists():
        return {}
    with path.open("rb") as file:
        if not b'{"version"'.startswith(file.read(10)):
            raise UserError(f"{path} was not written by nanocapo; choose another path")
        file.seek(0)
        lines = deque((line for line in file if line.endswith(b"\n")), maxlen=1)
    return parse_record(lines[0], path) if lines else {}


def write_tasks(args: argparse.Namespace) -> int:
    """Stream the corpus. Each row says where it came from, so a rerun resumes from the file itself."""
    options = [args.seed, args.max_masks, args.llm_model, args.perplexity, args.hide_source, args.target]
    if args.chunk_words != CHUNK_WORDS:
        options.append(args.chunk_words)
    if args.markdown == "parsed" and is_prose(resolve(args.corpus)):
        options.append("parsed")
    read = partial(read_passages, args.corpus, chunk_words=args.chunk_words, markdown=args.markdown)
    last = last_row(args.out)
    # With a limit, passages come in a random order, so that the tasks are a sample. A file keeps its order.
    is_sample = last.get("recipe") != digest(*options) if last else bool(args.limit)
    if is_sample:
        options.append("shuffled")
    recipe = digest(*options)
    chunk = min(10 * (args.limit or MAX_HELD), MAX_HELD)  # most passages give a task
    passages = enumerate(shuffled(read, args.seed, max(chunk, 1000)) if is_sample else read())
    if last:
        found = last.get("recipe") == recipe and next(islice(passages, last["position"], None), None)
        if not found or found[1].id != last["passage_id"]:
            raise UserError(f"{args.out} was written from another corpus or options; choose another --out")
    llm = args.llm_url and Role(url=args.llm_url, model=args.llm_model, api_key_env=args.llm_key_env)
    surprise = model_surprise(args.perplexity) if args.perplexity else None

    count = last.get("number", 0)
    limit = args.limit or math.inf
    with tqdm(total=args.limit, initial=count, unit=" tasks", disable=None) as progress:
        # A passage gives at most one task, so no batch overshoots the limit.
        while count < limit and (batch := dict(islice(passages, min(BATCH, limit - count)))):
            proposed = run_async(extract(batch.values(), llm)) if llm else map(find_spans, batch.values())
            for (position, passage), spans in zip(batch.items(), proposed):
                row = make_task(
                    passage, spans, args.seed, args.max_masks, surprise, args.hide_source, args.target
                )
                if row:
                    count += 1
                    row.update(number=count, position=position, recipe=recipe)
                    append_rows(args.out, [row])
                    progress.update()
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description="Write masked-span tasks from a corpus, one a passage.")
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--out", type=Path, required=True, help="a JSONL file; one of ours is continued")
    parser.add_argument("--limit", type=int, help="stop at this many tasks, from passages drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-masks", type=int, default=4)
    parser.add_argument("--chunk-words", type=int, default=CHUNK_WORDS, help="as data.chunk_words will be")
    parser.add_argument("--markdown", choices=["parsed", "verbatim"], default="parsed", help="likewise")
    parser.add_argument("--llm-url", help="find spans with the model at this endpoint, not by rules")
    parser.add_argument("--llm-model")
    parser.add_argument("--llm-key-env", metavar="VARIABLE", help="the variable that holds its key")
    parser.add_argument("--perplexity", metavar="MODEL", help="mask the spans that surprise this model most")
    parser.add_argument("--hide-source", action="store_true", help="search never finds a task's own passage")
    parser.add_argument("--target", choices=list(ANSWER_FORMS), default="spans", help="what an answer holds")
    args = parser.parse_args()
    if args.limit == 0 or min(args.max_masks, args.chunk_words, args.limit or 1) < 1:
        raise UserError("--chunk-words, --limit and --max-masks must be 1 or more")
    if bool(args.llm_url) != bool(args.llm_model):
        raise UserError("finding spans with an LLM needs both --llm-url and --llm-model")
    out = args.out.resolve()
    with lock_folder(out.with_name(f".{out.name}.lock")):  # its own, since other outputs may share the folder
        count = write_tasks(args)
    if not count:
        raise UserError(f"no passage of {args.corpus} has a span to mask; the rules need English prose")
    print(f"{args.out} holds {count} tasks")


if __name__ == "__main__":
    run_command(main)
