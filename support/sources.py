"""Task sources: `(step, env) -> tasks`. They keep no state, so a resumed run draws what it would have."""

import functools
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from support import formats
from support.errors import UserError
from support.records import Env, Task
from support.storage import read_json, write_json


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

    def draw(self, tasks: Sequence[Task], step: int) -> list[Task]:
        """This step's part of an endless series of shuffles of `tasks`."""
        if not tasks:
            raise UserError("the task source has no tasks to draw from; check data.train and tasks")
        places = [divmod(i, len(tasks)) for i in range((step - 1) * self.size, step * self.size)]
        return [tasks[_shuffle(len(tasks), f"{self.seed} {self.attempt} {epoch}")[i]] for epoch, i in places]

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """The JSON value that `compute` gives, saved so that a resumed run does not pay for it again."""
        from support import ranks  # it needs torch, which importing a task source should not

        path = self.folder / f"{name}.json"
        if saved := ranks.on_main(lambda: path.exists() and read_json(path, formats.TASK_CACHE)):
            return saved["value"]
        value = compute()
        ranks.on_main(lambda: write_json(path, {"value": value}, indent=None, format=formats.TASK_CACHE))
        return value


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
    if not (groups := [group for group in env.cache.values() if len(group) >= min_size]):
        raise UserError(f"no {min_size} questions share their evidence; lower tasks.min_size")
    first, count = (env.attempt * env.steps + step - 1) * env.size, sum(map(len, groups))
    places = [divmod(i, count) for i in range(first, first + env.size)]
    orders = {
        epoch: [task for i in _shuffle(len(groups), f"{env.seed} {epoch}") for task in groups[i]]
        for epoch in dict(places)
    }
    return [orders[epoch][i] for epoch, i in places]


SOURCES = {"shuffled": shuffled, "grouped": grouped}
