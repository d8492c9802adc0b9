"""An SFT stage's data: have a teacher play episodes, keep the good ones, and deal them out in batches."""

import math
import random
from collections.abc import Callable
from pathlib import Path

from rollout import rollout
from runtime import Runtime
from support._plumbing import deal
from support.errors import UserError, warn
from support.model import ranks
from support.model.actions import MALFORMED
from support.records import Episode, Task, read_episodes, write_episodes
from support.storage import remove
from teacher import load_teacher

PART = 512  # questions tried between saves: a large teacher's work should outlast a kill


class Demonstrations:
    """An SFT stage's batches. Its steps are cut into rounds: generate, filter, then train on all kept so far.

    The configured teacher writes the first round, and the model in training each later one.
    """

    def __init__(
        self, runtime: Runtime, draw: Callable[[int, int], list[Task]], folder: Path, scratch: Path
    ) -> None:
        self.runtime = runtime
        self.config = runtime.config
        self.draw = draw
        self.folder = folder
        self.scratch = scratch
        self.rounds: list[list[Episode]] = []

    def batch(self, step: int) -> list[Episode]:
        current = self._round_of(step)
        while len(self.rounds) <= current:
            self.rounds.append(self._round(len(self.rounds)))
        pool = self.kept(current + 1)

        # If the pool holds more than one pass needs, batches are spread over it, so as to reach its end.
        steps = self._steps_of(current)
        size = self.config.batch_size
        covered = max(size * len(steps), len(pool))
        first = steps.index(step) * covered // len(steps)

        def order(epoch: int) -> list[Episode]:
            if epoch == 0 and current == 0:  # as the tasks were drawn, which keeps a curriculum
                return pool
            return random.Random(f"{self.config.seed} {current} {epoch}").sample(pool, len(pool))

        return deal(order, len(pool), first, size)

    def kept(self, rounds: int) -> list[Episode]:
        episodes = []
        for written in self.rounds[:rounds]:
            episodes += written
        return episodes

    def _round_of(self, step: int) -> int:
        return (step - 1) * self.config.demonstrations.rounds // self.config.steps

    def _steps_of(self, number: int) -> list[int]:
        return [step for step in range(1, self.config.steps + 1) if self._round_of(step) == number]

    def _round(self, number: int) -> list[Episode]:
        settings = self.config.demonstrations
        path = self.folder / "episodes" / f"demonstrations-{number + 1}.jsonl"
        if ranks.broadcast_from_main(path.exists):
            return read_episodes(path)
        if settings.file and number == 0:
            episodes = self._recorded(settings.file)
        else:
            tasks = self._tasks(self._steps_of(number))
            episodes = []
            for start in range(0, len(tasks), PART):
                episodes += self._play(number, tasks, start)

        kept = list(filter(self._is_good, episodes))
        if number == 0 and (problem := self._problem(kept, len(episodes))):
            ranks.broadcast_from_main(lambda: remove(self.scratch / "drafts"))
            raise UserError(problem)
        for episode in kept:
            for call in episode.calls:
                call.logprobs = []  # they go stale as SFT runs, and would pass for a sampler gap

        def save() -> None:
            print(f"round {number + 1}: kept {len(kept)} of {len(episodes)} demonstrations")
            write_episodes(path, kept)
            remove(self.scratch / "drafts")

        ranks.broadcast_from_main(save)
        return kept

    def _recorded(self, file: str) -> list[Episode]:
        """Their prompts and CAPO labels are trained as they were recorded."""
        episodes = read_episodes(file)
        self.runtime.policy.chat.check(episodes, file)
        capo = self.config.capo
        if capo.mode == "off":
            return episodes
        if capo.labels:
            warn(f"capo.labels does not act on {file}, whose tokens keep their recorded routes")
        for episode in episodes:
            for call in episode.trained_calls:
                if max(call.routes, default=0) >= len(capo.routes):  # those tokens would get no gradient
                    raise UserError(f"{file} has more routes than {capo.routes}; name them in capo.routes")
        return episodes

    def _is_good(self, episode: Episode) -> bool:
        if episode.status != "ok" or not episode.trained_calls:
            return False
        least = self.config.demonstrations.min_reward
        if least is None:
            return True
        slipped = any(MALFORMED in call.actions for call in episode.trained_calls)  # SFT would teach that too
        return not slipped and (episode.reward or 0.0) >= least

    def _problem(self, kept: list[Episode], tried: int) -> str | None:
        if not kept:
            return (
                f"none of {tried} demonstrations finished with enough reward; "
                "use a better teacher, raise demonstrations.samples or lower demonstrations.min_reward"
            )
        settings = self.config.demonstrations
        scripted = not settings.file and settings.teacher and settings.teacher.name == "scripted"
        outside = self.config.harness.name.endswith("outside.py:agent")
        if scripted and outside and not any(episode.searches for episode in kept):
            return (
                "the scripted teacher does not know how this agent searches, and would teach it to guess; "
                "set demonstrations.teacher to model, or to your own as in examples/agents_sdk_teacher.py"
            )
        return None

    def _play(self, number: int, tasks: list[Task], start: int) -> list[Episode]:
        draft = self.scratch / "drafts" / f"{number}-{start}-of-{len(tasks)}.jsonl"
        if ranks.broadcast_from_main(draft.exists):
            return read_episodes(draft)
        episodes = rollout(
            self.runtime,
            tasks[start : start + PART],
            key=(self.folder.name, "demonstrations", number, start),
            samples=self.config.demonstrations.samples,
            teacher=load_teacher(self.config) if number == 0 else None,
            label="demonstrations",
        )
        ranks.broadcast_from_main(lambda: write_episodes(draft, episodes))
        return episodes

    def _tasks(self, steps: list[int]) -> list[Task]:
        """The task source's draws for these steps. For more it is asked again; fewer are spread out."""
        one_pass = len(steps) * self.config.batch_size
        count = self.config.demonstrations.tasks or one_pass
        tasks = []
        for step in steps:
            for attempt in range(math.ceil(count / one_pass)):
                tasks += self.draw(step, attempt)
        if len(tasks) <= count:
            return tasks
        return [tasks[number * len(tasks) // count] for number in range(count)]
