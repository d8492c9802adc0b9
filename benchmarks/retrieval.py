"""How much a retriever finds, and how BM25 scales.

    python benchmarks/retrieval.py recall --corpus C --questions Q [--encoder intfloat/e5-small-v2]
    python benchmarks/retrieval.py scale --corpus C --questions Q [--times 1 3 10]

Each prints a Markdown table.
"""

import argparse
import json
import multiprocessing
import re
import resource
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from nanocapo.config import Data, Retrieval
from nanocapo.data.layouts import read_passages, read_tasks
from nanocapo.errors import UserError, run_command
from nanocapo.records import Passage
from nanocapo.retriever import open_retriever

DEPTHS = (1, 5, 20)
WORD = re.compile(r"\w+")


def recall(corpus: str, questions: str, encoder: str | None) -> None:
    """The share of a question's supporting passages among its first k hits, averaged over questions."""
    tasks = [task for task in read_tasks(questions) if task.supporting_ids]
    if not tasks:
        raise UserError(f"no question in {questions} has supporting_ids; name a file that has them")
    settings = Retrieval(kind="dense", encoder=encoder) if encoder else Retrieval()
    results = open_retriever(settings, Data(corpus=corpus)).search([t.question for t in tasks], max(DEPTHS))
    gold = [set(task.supporting_ids) for task in tasks]
    shares = [
        mean(len(ids & {hit.id for hit in hits[:k]}) / len(ids) for ids, hits in zip(gold, results))
        for k in DEPTHS
    ]
    _header("retriever", "questions", *(f"recall at {k}" for k in DEPTHS))
    _row(encoder or "BM25", len(tasks), *(f"{share:.3f}" for share in shares))


def scale(corpus: str, questions: str, times: list[int]) -> None:
    queries = [task.question for task in read_tasks(questions)][:1000]
    _header("passages", "words", "indexing (s)", "its peak (MB)", "opening (s)", "queries/s", "peak (MB)")
    for copies in times:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "corpus.jsonl"
            size, words = _in_fresh_process(_enlarge, corpus, copies, file)
            setup = Retrieval(index=f"{folder}/index"), Data(corpus=str(file))
            indexing, _, indexing_peak = _in_fresh_process(_measure, *setup, [])
            opening, rate, peak = _in_fresh_process(_measure, *setup, queries)
        _row(f"{size:,}", f"{words:,}", f"{indexing:.1f}", indexing_peak, f"{opening:.2f}", rate, peak)


def _enlarge(corpus: str, copies: int, file: Path) -> tuple[int, int]:
    """Write a larger corpus, and return its numbers of passages and of distinct words.

    Each further copy respells half of the rare words. As in real text, the vocabulary then grows while
    the common words, which are what a query pays for, stay as common.
    """
    passages = list(read_passages(corpus))
    counts = Counter(word for p in passages for word in WORD.findall(f"{p.title} {p.text}".lower()))
    rare = [word for word, count in counts.items() if count <= 5]
    words = len(counts)
    with file.open("w") as out:
        for copy in range(copies):
            chosen = [word for word in rare if copy and zlib.adler32(f"{copy}{word}".encode()) % 2]
            spellings = {word: f"{word}x{copy}" for word in chosen}
            words += len(spellings)
            out.writelines(_respelt(passage, copy, spellings) for passage in passages)
    return copies * len(passages), words


def _respelt(passage: Passage, copy: int, spellings: dict[str, str]) -> str:
    def respell(text: str) -> str:
        return WORD.sub(lambda word: spellings.get(word[0].lower(), word[0]), text)

    row = {"id": f"{copy}-{passage.id}", "title": respell(passage.title), "text": respell(passage.text)}
    return json.dumps(row) + "\n"


def _measure(settings: Retrieval, data: Data, queries: list[str]) -> tuple[float, int, int]:
    """Seconds to build or open the index, single queries a second, and peak memory in MB."""
    start = time.perf_counter()
    retriever = open_retriever(settings, data)
    opened = time.perf_counter()
    for query in queries:
        retriever.search([query], 5)
    rate = len(queries) / (time.perf_counter() - opened) if queries else 0
    unit = 1 if sys.platform == "darwin" else 1024
    return opened - start, round(rate), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _header(*names: str) -> None:
    _row(*names)
    print("|---" * len(names) + "|")


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["recall", "scale"])
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--questions", required=True)
    parser.add_argument("--encoder", help="recall: search densely with this encoder instead of by BM25")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 3, 10], help="scale: corpus sizes")
    args = parser.parse_args()
    if args.table == "recall":
        recall(args.corpus, args.questions, args.encoder)
    else:
        scale(args.corpus, args.questions, args.times)


if __name__ == "__main__":
    run_command(main)
