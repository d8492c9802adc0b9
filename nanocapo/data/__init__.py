"""A run's questions and corpus: several sets joined, shares held out, samples drawn.

Splits and samples rank rows by a hash of the seed and the row, so they are the same on every rank
and whatever the order of the file.
"""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from urllib.parse import parse_qsl

from filelock import FileLock
from tqdm import tqdm

from nanocapo.config import Data, Plug, Retrieval
from nanocapo.data.files import resolve
from nanocapo.data.layouts import carries_paragraphs, is_prose, read_passages, read_tasks, stem
from nanocapo.errors import UserError, warn
from nanocapo.plugins import find_function, load_plug
from nanocapo.records import Task
from nanocapo.storage import HOME, cache_folder, digest, file_stamps, read_json, write_json

Paths = str | list[str] | dict[str, str] | None
Sets = dict[str, list[Task]]  # by name
_CODE_STAMPS = file_stamps(HOME.rglob("*.py"))  # taken now: a later edit does not change what runs
_last_made: dict[tuple[Path, str], list[Task]] = {}


@dataclass
class Splits:
    train: list[Task]
    valid: list[Task]
    test: list[Task]
    corpus: list[str]  # paths for read_passages; empty if the run has no passages of its own


def load_data(config: Data, retriever: Retrieval | None = None, keep_leaked: bool = False) -> Splits:
    """Held-out questions leave `train`. `keep_leaked` is for a run that was begun with them in it."""
    toy = {path.startswith("toy:") for path in _question_files(config) + listed(config.corpus)}
    if len(toy) > 1:  # it would search one world for another's answers
        raise UserError(
            "data mixes the toy world with other files; set each of data.train, "
            "data.valid, data.test and data.corpus to your own files or to null"
        )
    corpus = corpus_of(config)
    searched = corpus
    if retriever and retriever.kind == "remote":  # it is taken to hold only what data.corpus names
        searched = listed(config.corpus)

    def read_sets(paths: Paths) -> Sets:
        sets = {}
        for name, path in _by_name(paths).items():
            if is_function(path):
                tasks = _made_tasks(path, config, corpus)
            else:
                tasks = read_tasks(path, config.columns, name, indexed=_is_part_of(path, searched))
            if isinstance(paths, dict):
                tasks = [replace(task, dataset=name) for task in tasks]
            sets[name] = tasks
        return sets

    train = _joined(read_sets(config.train))
    test = read_sets(config.test)
    valid = read_sets(config.valid)
    total = len(train)
    # Test first, so that asking for a validation share later does not move it.
    for sets, share in (test, config.split.test), (valid, config.split.valid):
        if share:
            size = max(round(share * total), 1)
            train, sets["held-out"] = _hold_out(train, size, config.seed)
            if not train:
                raise UserError(f"data.split leaves none of {total} questions in data.train; lower it")

    # Before sampling, so that `train` does not depend on data.sample.
    unseen = set(map(_wording, _joined(test) + _joined(valid)))
    kept = [task for task in train if _wording(task) not in unseen]
    # To name every training file as a held-out set too is to ask for scores on the training questions.
    on_purpose = set(listed(config.train)).issubset(listed(config.valid) + listed(config.test))
    if leaked := len(train) - len(kept):
        if keep_leaked or on_purpose:
            warn(f"{leaked} training questions are also in valid or test: their scores are training scores")
        else:
            warn(f"left {leaked} of {len(train)} questions out of train, since they are in valid or test")
            train = kept
    return Splits(train, _joined(valid, config), _joined(test, config), corpus)


def corpus_of(config: Data) -> list[str]:
    """`data.corpus`, or else the question files that carry their own paragraphs."""
    if config.corpus:
        return listed(config.corpus)
    return [path for path in _question_files(config) if carries_paragraphs(path, config.columns)]


def listed(paths: Paths) -> list[str]:
    if isinstance(paths, str):
        return [paths]
    if isinstance(paths, dict):
        return list(paths.values())
    return list(paths or [])


def is_function(path: str) -> bool:
    """`file.py:function?key=value` in place of a question file: it makes question rows from the corpus."""
    return bool(re.fullmatch(r".+\.py:\w+(\?.*)?", path))


def _question_files(config: Data) -> list[str]:
    paths = listed(config.train) + listed(config.valid) + listed(config.test)
    return [path for path in dict.fromkeys(paths) if not is_function(path)]


def _is_part_of(path: str, corpus: list[str]) -> bool:
    """However the paths are spelled."""
    file = Path(path).expanduser().resolve()
    for name in corpus:
        part = Path(name).expanduser().resolve()
        if file == part or (file.is_relative_to(part) and not is_prose(part)):
            return True
    return False


def _by_name(paths: Paths) -> dict[str, str]:
    """Name each file by its stem, or by more of its path where stems clash: nq/test, hotpotqa/test."""
    if isinstance(paths, dict):
        return paths
    paths = listed(paths)
    with_folders = [f"{Path(path).parent.name}/{stem(path)}" for path in paths]
    for names in map(stem, paths), with_folders, paths:
        named = dict(zip(names, paths))
        if len(named) == len(paths):
            return named
    raise UserError(f"data lists {mode(paths)} twice; remove one")


def _made_tasks(path: str, config: Data, corpus: list[str]) -> list[Task]:
    """Each stage asks for them again, as does a resume, and a corpus may take an hour to read.

    So the last ones are kept. Only those of our own functions go to disk: a user's may read other files.
    """
    name, _, query = path.partition("?")
    make = load_plug(Plug.model_validate(dict(parse_qsl(query), name=name)), "data", {}, takes=1)
    source, _ = find_function(name)
    is_ours = source == (HOME / "ramp.py").resolve()
    files = [resolve(part).resolve() for part in corpus]
    reading = (config.columns, config.chunk_words, config.markdown)
    # The file is named by what was asked for. The stamp in it says whether that has been edited since.
    file = cache_folder() / "tasks" / f"{digest(source, path, corpus, files, reading)}.json"
    stamp = digest(file_stamps(files), _CODE_STAMPS)
    if (file, stamp) not in _last_made:
        # Under the lock one rank reads the corpus, and the others its result.
        with FileLock(f"{file}.lock") if is_ours else nullcontext():
            made = read_json(file) if is_ours and file.exists() else {}
            if made.get("stamp") != stamp:
                passages = tqdm(read_passages(corpus, *reading), "making tasks", unit=" passages", delay=2)
                made = {"stamp": stamp, "rows": list(make(iter(passages)))}
                if is_ours:
                    write_json(file, made, indent=None)
        rows = ((f"{name}: row {number}", row) for number, row in enumerate(made["rows"], 1))
        _last_made.clear()
        _last_made[file, stamp] = read_tasks(path, dataset="made", rows=rows)
    return _last_made[file, stamp]


def _joined(sets: Sets, sampled_by: Data | None = None) -> list[Task]:
    """Each set's tasks, or a sample of them, in order. Sets that share an id get their names as prefixes."""
    uses = Counter(task.id for tasks in sets.values() for task in tasks)
    joined = []
    for name, tasks in sets.items():
        ids = [task.id for task in tasks]
        prefix = f"{name}/" if any(uses[id] > 1 for id in ids) else ""
        if sampled_by and sampled_by.sample:
            drawn = set(_in_random_order(ids, sampled_by.seed)[: sampled_by.sample])
            tasks = [task for task in tasks if task.id in drawn]
        joined += [replace(task, id=prefix + task.id) for task in tasks]
    return joined


def _hold_out(tasks: list[Task], size: int, seed: int) -> tuple[list[Task], list[Task]]:
    """The tasks kept, and about `size` held out. Rows that ask the same question stay together."""
    copies = Counter(map(_wording, tasks))
    held = set()
    for wording in _in_random_order(copies, seed):
        if size > 0:
            held.add(wording)
            size -= copies[wording]
    kept = [task for task in tasks if _wording(task) not in held]
    return kept, [task for task in tasks if _wording(task) in held]


def _in_random_order(keys: Iterable[str], seed: int) -> list[str]:
    return sorted(keys, key=lambda key: digest(seed, key))


def _wording(task: Task) -> str:
    """The question, without the differences that copies of it pick up."""
    return " ".join(task.question.casefold().split()).rstrip("? ")
