"""How much a retriever finds, and how BM25 scales.

python benchmarks/retrieval.py recall --corpus C --questions Q [--encoder intfloat/e5-small-v2]
python benchmarks/retrieval.py scale --corpus C --questions Q [--times 1 3 10]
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

sys.path.insert(0, str(Path(__file__).parents[1]))

from nanocapo.config import Data, Retrieval
from nanocapo.data.layouts import read_passages, read_tasks
from nanocapo.errors import UserError, run_command
from nanocapo.retriever import open_retriever

DEPTHS = (1, 5, 20)
WORD = re.compile(r"\w+")


def recall(corpus: str, questions: str, encoder: str | None) -> None:
    """The share of a question's supporting passages among its first k hits, averaged over questions."""
    tasks = [task for task in read_tasks(questions) if task.supporting_ids]
    if not tasks:
        raise UserError(f"no question in {questions} has supporting_ids; name a file that has them")
    settings = Retrieval(kind="dense", encoder=encoder) if encoder else Retrieval()
    retriever = open_retriever(settings, Data(corpus=corpus))
    results = retriever.search([task.question for task in tasks], max(DEPTHS))
    print(f"{encoder or 'BM25'}, {len(tasks)} questions")
    for k in DEPTHS:
        shares = []
        for task, hits in zip(tasks, results):
            found = {hit.id for hit in hits[:k]}
            shares.append(mean(id in found for id in set(task.supporting_ids)))
        print(f"recall at {k}: {mean(shares):.3f}")


def scale(corpus: str, questions: str, times: list[int]) -> None:
    queries = [task.question for task in read_tasks(questions)[:1000]]
    for copies in times:
        with tempfile.TemporaryDirectory() as folder:
            _in_fresh_process(_enlarge, corpus, copies, folder)
            _in_fresh_process(_measure, folder, [])
            _in_fresh_process(_measure, folder, queries)


def _enlarge(corpus: str, copies: int, folder: str) -> None:
    """Write a larger corpus.

    Each further copy respells half of the rare words. As in real text, the vocabulary then grows while
    the common words, which are what a query pays for, stay as common.
    """
    passages = list(read_passages(corpus))
    counts: Counter[str] = Counter()
    for passage in passages:
        counts.update(WORD.findall(f"{passage.title} {passage.text}".lower()))
    rare = [word for word, count in counts.items() if count <= 5]
    words = len(counts)
    spellings: dict[str, str] = {}

    def respell(text: str) -> str:
        return WORD.sub(lambda word: spellings.get(word[0].lower(), word[0]), text)

    with open(f"{folder}/corpus.jsonl", "w") as file:
        for copy in range(copies):
            spellings.clear()
            for word in rare:
                if copy and zlib.adler32(f"{copy}{word}".encode()) % 2:
                    spellings[word] = f"{word}x{copy}"
            words += len(spellings)
            for p in passages:
                row = {"id": f"{copy}-{p.id}", "title": respell(p.title), "text": respell(p.text)}
                print(json.dumps(row), file=file)
    print(f"{copies * len(passages):,} passages, {words:,} distinct words")


def _measure(folder: str, queries: list[str]) -> None:
    """The first call builds the index, and the next opens it."""
    start = time.perf_counter()
    retriever = open_retriever(Retrieval(index=f"{folder}/index"), Data(corpus=f"{folder}/corpus.jsonl"))
    opened = time.perf_counter()
    for query in queries:
        retriever.search([query], 5)
    if queries:
        rate = len(queries) / (time.perf_counter() - opened)
        print(f"  opening: {opened - start:.2f} s, then {rate:.0f} queries a second")
    else:
        print(f"  indexing: {opened - start:.1f} s")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"    peak: {peak // 10**6} MB")


def _in_fresh_process(function: Callable[..., None], *arguments: object) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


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
