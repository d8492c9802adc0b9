"""A HotpotQA, 2WikiMultihopQA or MuSiQue file, as downloaded, made into training, test and corpus files."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from nanocapo.data.layouts import carries_paragraphs, read_passages, read_tasks, stem
from nanocapo.errors import UserError
from nanocapo.records import Task
from nanocapo.storage import digest, file_hash, read_json, replacing, write_json

MAX_TRAIN = 5000  # more than the recipe's steps can use
MAX_TEST = 400
TEST_SHARE = 0.2


def data_overrides(source: str, folder: Path) -> list[str]:
    """The settings that name the three files: those of a folder that has them, or made from `source` here."""
    if ready := _overrides(Path(source)):
        return ready
    # A download may be deleted once it has been split.
    content = file_hash(Path(source)) if Path(source).is_file() else None
    if not folder.exists():
        with replacing(folder) as partial:
            _prepare(source, partial)
            write_json(partial / "source.json", {"source": source, "hash": content})
    earlier = read_json(folder / "source.json")
    has_changed = content and earlier.get("hash") not in (None, content)
    if earlier["source"] != source or has_changed:
        raise UserError(f"{folder} was made from another file, or it has changed since; choose another OUT")
    return _overrides(folder)


def _overrides(folder: Path) -> list[str]:
    overrides = []
    for part in ("train", "test", "corpus"):
        candidates = sorted(folder.glob(f"{part}.jsonl*"))  # the plain file, then compressed ones
        found = [str(file) for file in candidates if stem(file.name) == part]
        if not found:
            return []
        overrides.append(f"data.{part}={json.dumps(found[0])}")
    return overrides


def _prepare(source: str, folder: Path) -> None:
    if not carries_paragraphs(source):
        raise UserError(f"{source} has no paragraphs to search; give a HotpotQA, 2Wiki or MuSiQue file")
    tasks = read_tasks(source)
    usable = []
    for task in tasks:
        pages = set(task.supporting_titles)
        if len(task.supporting_ids) >= max(len(pages), 1):
            usable.append(task)
    print(f"{len(usable)} of {len(tasks)} questions carry all their supporting paragraphs")
    train, test = split(usable)
    if not train or not test:
        raise UserError(f"{source} has too few questions with evidence of their own; give a larger file")
    for part, records in {"train": train, "test": test, "corpus": read_passages(source)}.items():
        with open(folder / f"{part}.jsonl", "w") as file:
            for row in map(asdict, records):
                row.pop("extra", None)
                print(json.dumps(row), file=file)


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
