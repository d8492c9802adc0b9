"""A run's questions and corpus."""

from dataclasses import dataclass

from support.config import Data
from support.layouts import read_tasks
from support.records import Task


@dataclass
class Splits:
    train: list[Task]
    valid: list[Task]
    test: list[Task]
    corpus: list[str]


def load_data(config: Data) -> Splits:
    train, valid, test = (
        [task for path in _paths(sets) for task in read_tasks(path, config.columns)]
        for sets in (config.train, config.valid, config.test)
    )
    return Splits(train, valid[: config.sample], test[: config.sample], _paths(config.corpus))


def _paths(sets: str | list[str] | dict[str, str] | None) -> list[str]:
    return [sets] if isinstance(sets, str) else list(sets.values() if isinstance(sets, dict) else sets or [])
