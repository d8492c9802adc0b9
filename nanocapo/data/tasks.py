"""Task sources: `(step, env) -> tasks`. They keep no state, so a resumed run draws what it would have."""

import functools
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import PositiveInt

from nanocapo.data.layouts import published_steps
from nanocapo.distributed import broadcast_from_main
from nanocapo.errors import UserError
from nanocapo.records import Env, Task
from nanocapo.storage import digest, read_json, write_json

T = TypeVar("T")


@dataclass
class TaskEnv:
    """The `env` of a task source. It is the same on every rank."""

    tasks: list[Task]  # data.train
    size: int  # how many to return
    steps: int  # in the stage; `step` counts from 1
    seed: str
    folder: Path  # for what `once` saves; other settings get another
    # Await a function for each task, batched and shared among the ranks, with the env of a harness.
    map: Callable[[Callable[[Task, Env], Awaitable[Any]], Sequence[Task]], list[Any]]
    attempt: int = 0  # above 0 for a further draw within a step
    cache: dict[Any, Any] = field(default_factory=dict)  # lasts from step to step, but not over a resume
    corpus_hash: Callable[[], str | None] = lambda: None  # asked on the main rank only

    def draw(self, tasks: Sequence[Task], step: int) -> list[Task]:
        """This step's part of an endless series of shuffles of `tasks`."""
        if not tasks:
            raise UserError("the task source has no tasks to draw from; check data.train and tasks")

        def order(epoch: int) -> list[int]:
            return _shuffle(len(tasks), f"{self.seed} {self.attempt} {epoch}")

        first = (step - 1) * self.size
        return [tasks[index] for index in epoch_slice(order, len(tasks), first, self.size)]

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """The JSON value that `compute` gives, saved for a resumed run with the same tasks and corpus."""
        path = self.folder / f"{name}.json"
        tasks = digest([(task.id, task.question, task.answers) for task in self.tasks])
        inputs = {"tasks": tasks, "corpus": broadcast_from_main(self.corpus_hash)}
        saved = broadcast_from_main(lambda: path.exists() and read_json(path))
        # A file that the first release saved has no record of its inputs.
        if saved and all(saved.get(key, now) == now for key, now in inputs.items()):
            return saved["value"]
        saved = {"value": compute()} | inputs
        broadcast_from_main(lambda: write_json(path, saved, indent=None))
        return saved["value"]


@functools.lru_cache(maxsize=8)
def _shuffle(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def shuffled(step: int, env: TaskEnv) -> list[Task]:
    return env.draw(env.tasks, step)


def grouped(step: int, env: TaskEnv, min_size: PositiveInt = 1) -> list[Task]:
    """Questions with the same gold evidence come together, so that the trie computes their passage once.

    Leaving out evidence with fewer than `min_size` questions buys more questions for the same tokens.
    """
    if not env.cache:
        for task in env.tasks:
            evidence = tuple(task.supporting_ids or task.supporting_titles or [task.id])
            env.cache.setdefault(evidence, []).append(task)
    groups = [group for group in env.cache.values() if len(group) >= min_size]
    if not groups:
        raise UserError(f"no {min_size} questions share their evidence; lower tasks.min_size")

    def order(epoch: int) -> list[Task]:
        return [task for index in _shuffle(len(groups), f"{env.seed} {epoch}") for task in groups[index]]

    first = (env.attempt * env.steps + step - 1) * env.size
    return epoch_slice(order, sum(map(len, groups)), first, env.size)


def with_steps(
    step: int, env: TaskEnv, limit: PositiveInt | None = None, longest: PositiveInt = 100
) -> list[Task]:
    """The first `limit` questions with published steps, at most `longest` each; if none, the first of all."""
    if not env.cache:
        have_steps = [task for task in env.tasks if 0 < len(published_steps(task)) <= longest]
        env.cache["tasks"] = have_steps or env.tasks
    return env.draw(env.cache["tasks"][:limit], step)


SOURCES = {"shuffled": shuffled, "grouped": grouped, "with_steps": with_steps}


def epoch_slice(order: Callable[[int], Sequence[T]], length: int, first: int, count: int) -> list[T]:
    """`count` items from place `first` of the endless series order(0), order(1), ..., each `length` long."""
    order = functools.cache(order)
    places = (divmod(place, length) for place in range(first, first + count))
    return [order(epoch)[index] for epoch, index in places]
