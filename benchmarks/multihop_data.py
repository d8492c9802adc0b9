"""A HotpotQA, 2WikiMultihopQA or MuSiQue file, as downloaded, made into training, test and corpus files."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nanocapo.data.layouts import carries_paragraphs, read_passages, read_tasks, stem
from nanocapo.errors import UserError, warn
from nanocapo.records import Task
from nanocapo.storage import digest, file_hash, read_json, replacing, write_json

MAX_TRAIN = 5000  # more than the recipe's steps can use
MAX_TEST = 400
TEST_SHARE = 0.2


def data_files(source: str, folder: Path) -> dict[str, Path]:
    """`train`, `test` and `corpus`: those of a folder that has them, or made from `source` here."""
    if ready := _ready_made(Path(source)):
        return ready
    if not folder.exists():
        _prepare(source, folder)
        return _ready_made(folder)
    earlier = read_json(folder / "source.json")
    if earlier["source"] != source:
        raise UserError(f"{folder} was made from {earlier['source']}; choose another OUT for {source}")
    present = _local_hash(source)  # the download may have been deleted since
    if present and earlier.get("hash") not in (None, present):
        raise UserError(f"{source} has changed since {folder} was made from it; choose another OUT")
    return _ready_made(folder)


def _local_hash(source: str) -> str | None:
    return file_hash(Path(source)) if Path(source).is_file() else None


def _ready_made(folder: Path) -> dict[str, Path]:
    files = {}
    for part in ("train", "test", "corpus"):
        candidates = sorted(folder.glob(f"{part}.jsonl*"))  # the plain file, then compressed ones
        if not (found := [file for file in candidates if stem(file.name) == part]):
            return {}
        files[part] = found[0]
    return files


def _prepare(source: str, folder: Path) -> None:
    if not carries_paragraphs(source):
        raise UserError(
            f"{source} has no paragraphs to search; give a HotpotQA, 2WikiMultihopQA or MuSiQue file"
        )
    tasks = read_tasks(source)
    usable = [task for task in tasks if len(task.supporting_ids) >= max(len(set(task.supporting_titles)), 1)]
    if len(usable) < len(tasks):
        warn(
            f"left out {len(tasks) - len(usable)} questions that do not carry all their supporting paragraphs"
        )
    train, test = split(usable)
    if not train or not test:
        raise UserError(
            f"{source} has too few questions with evidence of their own to split; give a larger file"
        )
    with replacing(folder) as partial:
        _write(partial / "train.jsonl", map(_row, train))
        _write(partial / "test.jsonl", map(_row, test))
        _write(partial / "corpus.jsonl", map(asdict, read_passages(source)))
        write_json(partial / "source.json", {"source": source, "hash": _local_hash(source)})


def split(tasks: list[Task]) -> tuple[list[Task], list[Task]]:
    """Training and test questions that share no supporting passage. The order of the file does not matter."""
    tasks = sorted(tasks, key=lambda task: digest(task.question, task.id))
    wanted = max(min(round(TEST_SHARE * len(tasks)), MAX_TEST), 1)
    largest = max(wanted // 10, 1)  # so that no one cluster makes the test score
    train: list[Task] = []
    test: list[Task] = []
    for cluster in _clusters(tasks):
        fits = len(cluster) <= min(largest, wanted - len(test))
        (test if fits else train).extend(cluster)
    train.sort(key=lambda task: digest(task.id))
    return train[:MAX_TRAIN], test


def _clusters(tasks: list[Task]) -> list[list[Task]]:
    """Questions that are linked, directly or through others, by a supporting passage or by their wording."""
    sharing = defaultdict(list)
    for index, task in enumerate(tasks):
        for link in [task.question, *task.supporting_ids]:
            sharing[link].append(index)

    clusters = []
    placed = set()
    for first in range(len(tasks)):
        cluster = []
        waiting = [first]
        while waiting:
            index = waiting.pop()
            if index not in placed:
                placed.add(index)
                cluster.append(tasks[index])
                for link in [tasks[index].question, *tasks[index].supporting_ids]:
                    waiting += sharing.pop(link, [])
        if cluster:
            clusters.append(cluster)
    return clusters


def _row(task: Task) -> dict[str, Any]:
    return {name: value for name, value in asdict(task).items() if name != "extra"}


def _write(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    with file.open("w", encoding="utf-8") as stream:
        for row in rows:
            stream.write(json.dumps(row) + "\n")
