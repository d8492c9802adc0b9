"""Task sources: `(step, env) -> tasks`. A source keeps no state, so a resumed run draws what it would have."""

import functools
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support.errors import UserError
from support.records import Env, Task


@dataclass
class TaskEnv:
    """The `env` of a task source. It is the same on every rank."""

    tasks: list[Task]  # data.train
    size: int  # how many to return
    steps: int  # in the stage; `step` counts from 1
    seed: str
    folder: Path  # the stage's
    # Await a function for each task, batched and shared among the ranks, with the env of a harness.
    map: Callable[[Callable[[Task, Env], Awaitable[Any]], Sequence[Task]], list[Any]]
    attempt: int = 0  # above 0 for a further draw within a step
    cache: dict[str, Any] = field(default_factory=dict)  # for work worth doing once; empty after a resume

    def draw(self, tasks: Sequence[Task], step: int) -> list[Task]:
        """This step's part of an endless series of shuffles of `tasks`."""
        if not tasks:
            raise UserError("the task source has no tasks to draw from; check data.train and tasks")
        places = [divmod(i, len(tasks)) for i in range((step - 1) * self.size, step * self.size)]
        return [tasks[_shuffle(len(tasks), f"{self.seed} {self.attempt} {epoch}")[i]] for epoch, i in places]


@functools.lru_cache(maxsize=8)
def _shuffle(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def shuffled(step: int, env: TaskEnv) -> list[Task]:
    return env.draw(env.tasks, step)


SOURCES = {"shuffled": shuffled}
