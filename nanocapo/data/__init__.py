"""A run's questions and corpus: several sets joined, shares held out, samples drawn.

Splits and samples rank rows by a hash of the seed and the row, so they are the same on every rank
and whatever the order of the file.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl

from nanocapo.config import Data, Plug, Retrieval
from nanocapo.data.layouts import (
    carries_paragraphs,
    is_prose,
    read_passages,
    read_tasks,
    stem,
    tasks_from_rows,
)
from nanocapo.errors import UserError, warn
from nanocapo.plugins import load_plug
from nanocapo.records import Passage, Task
from nanocapo.storage import digest

_Paths = str | list[str] | dict[str, str] | None
_Sets = dict[str, list[Task]]  # by name
_HELD_OUT = "held-out"  # names the set that data.split takes from data.train


@dataclass
class Splits:
    train: list[Task]
    valid: list[Task]
    test: list[Task]
    corpus: list[str]  # paths for read_passages; empty if the run has no passages of its own


def corpus_of(config: Data) -> list[str]:
    """`data.corpus`, or else the question files that carry their own paragraphs."""
    return listed(config.corpus) or _carriers(config)


def load_data(config: Data, retriever: Retrieval | None = None) -> Splits:
    _refuse_toy_with_real(_question_files(config) + listed(config.corpus))
    corpus = corpus_of(config)
    searches_elsewhere = config.corpus or (retriever and retriever.kind == "remote")
    unindexed = set()
    if searches_elsewhere:
        unindexed = {path for path in _carriers(config) if not _is_read_with(path, listed(config.corpus))}

    train = _joined(_read_sets(config.train, config, corpus, unindexed))
    valid_sets = _read_sets(config.valid, config, corpus, unindexed)
    test_sets = _read_sets(config.test, config, corpus, unindexed)
    total = len(train)
    # Test first, so that asking for a validation share later does not move it.
    for name, share, sets in (
        ("test", config.split.test, test_sets),
        ("valid", config.split.valid, valid_sets),
    ):
        if share:
            train, sets[_HELD_OUT] = _hold_out(train, max(round(share * total), 1), config.seed)
            if not train:
                raise UserError(f"data.split.{name} leaves none of {total} questions in data.train; lower it")
    valid = _joined(valid_sets, config.sample, config.seed)
    test = _joined(test_sets, config.sample, config.seed)

    trained = set(map(_wording, train))
    for name, tasks in (("valid", valid), ("test", test)):
        if leaked := [task for task in tasks if _wording(task) in trained]:
            warn(
                f"{len(leaked)} of {len(tasks)} {name} questions are also in train (the first has id "
                f"{leaked[0].id}), so {name} scores will be too high"
            )
    return Splits(train, valid, test, corpus)


def _question_files(config: Data) -> list[str]:
    paths = listed(config.train) + listed(config.valid) + listed(config.test)
    return [path for path in dict.fromkeys(paths) if not is_function(path)]


def _carriers(config: Data) -> list[str]:
    return [path for path in _question_files(config) if carries_paragraphs(path, config.columns)]


def _is_read_with(path: str, corpus: list[str]) -> bool:
    """Whether a file is part of the corpus, however the paths are spelled."""
    file = Path(path).expanduser().resolve()
    for name in corpus:
        part = Path(name).expanduser().resolve()
        if file == part or (file.is_relative_to(part) and not is_prose(part)):
            return True
    return False


def listed(paths: _Paths) -> list[str]:
    if isinstance(paths, str):
        return [paths]
    return list(paths.values() if isinstance(paths, dict) else paths or [])


def _refuse_toy_with_real(paths: list[str]) -> None:
    """Overriding only some paths of a toy config would search one world for another's answers."""
    toy = [path for path in paths if path.startswith("toy:")]
    real = [path for path in paths if not path.startswith("toy:")]
    if toy and real:
        raise UserError(
            f"data mixes the toy world ({toy[0]}) with other files ({real[0]}); set each of data.train, "
            "data.valid, data.test and data.corpus to your own files or to null"
        )


def _read_sets(paths: _Paths, config: Data, corpus: list[str], unindexed: set[str]) -> _Sets:
    sets = {}
    for name, path in (paths if isinstance(paths, dict) else _named(listed(paths))).items():
        if is_function(path):
            sets[name] = _made(path, config, corpus)
        else:
            sets[name] = read_tasks(path, config.columns, name, indexed=path not in unindexed)
        if isinstance(paths, dict):
            for task in sets[name]:
                task.dataset = name
    return sets


def is_function(path: str) -> bool:
    """`file.py:function?key=value` in place of a question file: it makes question rows from the corpus."""
    return bool(re.fullmatch(r".+\.py:\w+(\?.*)?", path))


def _made(path: str, config: Data, corpus: list[str]) -> list[Task]:
    def passages() -> Iterator[Passage]:
        if not corpus:
            raise UserError(f"{path} makes questions from passages; set data.corpus")
        yield from read_passages(corpus, config.columns, config.chunk_words)

    name, _, query = path.partition("?")
    make = load_plug(Plug.model_validate({**dict(parse_qsl(query)), "name": name}), "data", {}, takes=1)
    rows = make(passages())
    return tasks_from_rows(((f"row {n} of {name}", row) for n, row in enumerate(rows, 1)), path, None, "made")


def _named(paths: list[str]) -> dict[str, str]:
    """Name each file by its stem, or by more of its path where stems clash: nq/test, hotpotqa/test."""
    for names in (map(stem, paths), (f"{Path(path).parent.name}/{stem(path)}" for path in paths), paths):
        if len(named := dict(zip(names, paths))) == len(paths):
            return named
    raise UserError(f"data lists {Counter(paths).most_common(1)[0][0]} twice; remove one")


def _joined(sets: _Sets, sample: int | None = None, seed: int = 0) -> list[Task]:
    """Up to `sample` tasks of each set, in order. Sets that share an id get their names as prefixes."""
    uses = Counter(task.id for tasks in sets.values() for task in tasks)
    joined = []
    for name, tasks in sets.items():
        prefix = f"{name}/" if any(uses[task.id] > 1 for task in tasks) else ""
        if sample:
            by_lot = sorted(tasks, key=lambda task: digest(seed, task.id))
            drawn = {task.id for task in by_lot[:sample]}
            tasks = [task for task in tasks if task.id in drawn]
        joined += [replace(task, id=prefix + task.id) for task in tasks]
    return joined


def _hold_out(tasks: list[Task], size: int, seed: int) -> tuple[list[Task], list[Task]]:
    """The tasks kept, and about `size` held out. Rows that ask the same question stay together."""
    copies = Counter(map(_wording, tasks))
    held = set()
    for wording in sorted(copies, key=lambda wording: digest(seed, wording)):
        if size <= 0:
            break
        held.add(wording)
        size -= copies[wording]
    kept = [task for task in tasks if _wording(task) not in held]
    held_out = [task for task in tasks if _wording(task) in held]
    return kept, held_out


def _wording(task: Task) -> str:
    """The question, without the differences that copies of it pick up."""
    return " ".join(task.question.casefold().split()).rstrip("? ")
