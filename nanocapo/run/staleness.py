"""Whether what a run stored still holds. Settings name files, and a file can be edited under its name."""

import contextlib
import functools
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanocapo.errors import UserError, warn
from nanocapo.plugins import find_function
from nanocapo.records import Task, read_episodes, write_episodes
from nanocapo.storage import digest, file_hash

if TYPE_CHECKING:
    from nanocapo.runtime import Runtime

_Row = dict[str, Any]


class Inputs:
    """Marks each prediction with a hash of what it was made from. On the main rank only."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    def marked(self, task: Task, row: _Row) -> _Row:
        return row | {"inputs": self._hash(task, row)}

    def without_stale(self, rows: dict[str, _Row], tasks: Sequence[Task], folder: Path) -> dict[str, _Row]:
        """The rows, by task id, that still hold. The others' episodes are removed from the folder."""
        stale = set()
        for task in tasks:
            row = rows.get(task.id, {})
            if "inputs" in row and row["inputs"] != self._hash(task, row):  # an earlier release marked none
                stale.add(task.id)
        if stale:
            warn(
                f"{len(stale)} predictions in {folder} are made again, "
                "as their questions, the corpus or the harness's files have changed"
            )
            _remove_episodes(folder, stale)
        return {id: row for id, row in rows.items() if id not in stale}

    def _hash(self, task: Task, row: _Row) -> str:
        labels = task.answers, task.supporting_ids, task.supporting_titles  # a row holds recalls of them
        corpus = self._runtime.retriever.identity.get("corpus") if row["searches"] else None
        return digest(task.question, labels, corpus, self.harness_files)

    @functools.cached_property
    def harness_files(self) -> str:
        """A hash of the files that the harness and the roles' tools name: code, or s3's `wording`."""
        config = self._runtime.config
        files = []
        for plug in [config.harness, *chain(*(role.tools for role in config.roles.values()))]:
            files += _named_files(list(plug.model_dump().values()))
        return digest([file_hash(file) for file in files])


def _named_files(setting: Any) -> list[Path]:
    """As `file.py:function`, as a path, or as a word of a command."""
    if isinstance(setting, list):
        return list(chain(*map(_named_files, setting)))
    if not isinstance(setting, str):
        return []
    with contextlib.suppress(UserError, OSError):  # a prompt may be too long for a file's name
        return [find_function(setting)[0]]
    words = [setting] if os.path.isfile(setting) else setting.split()
    return [Path(word) for word in words if os.path.isfile(word)]


def _remove_episodes(folder: Path, task_ids: set[str]) -> None:
    for file in folder.glob("episodes/batch-*.jsonl"):
        if kept := [episode for episode in read_episodes(file) if episode.task_id not in task_ids]:
            write_episodes(file, kept)
        else:
            file.unlink()
