"""An SFT stage's data: have a teacher play episodes, keep the good ones, and deal them out in batches."""

import random
from collections.abc import Callable
from pathlib import Path

from rollout import rollout
from runtime import Runtime
from support import ranks
from support.errors import UserError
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
        self.runtime, self.config, self.draw = runtime, runtime.config, draw
        self.folder, self.scratch = folder, scratch
        self.rounds: list[list[Episode]] = []

    def batch(self, step: int) -> list[Episode]:
        config, rounds = self.config, self.config.demonstrations.rounds
        steps_of = [
            [s for s in range(1, config.steps + 1) if (s - 1) * rounds // config.steps == r]
            for r in range(rounds)
        ]
        current = (step - 1) * rounds // config.steps
        while len(self.rounds) <= current:
            self.rounds.append(self._round(len(self.rounds), steps_of[len(self.rounds)]))
        pool = self.kept(current + 1)

        # The first pass keeps the order in which tasks were drawn, and so a curriculum. Later ones shuffle.
        # If there is more than one pass needs, batches are spread over it, so as to reach its end.
        steps = steps_of[current]
        first = steps.index(step) * max(config.batch_size * len(steps), len(pool)) // len(steps)
        places = [divmod(i, len(pool)) for i in range(first, first + config.batch_size)]
        orders = {}
        for epoch in dict(places):
            shuffle = random.Random(f"{config.seed} {current} {epoch}").sample
            orders[epoch] = shuffle(pool, len(pool)) if epoch or current else pool
        return [orders[epoch][place] for epoch, place in places]

    def kept(self, rounds: int) -> list[Episode]:
        return [episode for episodes in self.rounds[:rounds] for episode in episodes]

    def _round(self, number: int, steps: list[int]) -> list[Episode]:
        settings = self.config.demonstrations
        path = self.folder / "episodes" / f"demonstrations-{number + 1}.jsonl"
        if ranks.on_main(path.exists):
            return read_episodes(path)
        if settings.file and number == 0:
            episodes = read_episodes(Path(settings.file))
            self.runtime.policy.chat.check(episodes, settings.file)
        else:
            tasks = self._tasks(steps)
            episodes = [e for i in range(0, len(tasks), PART) for e in self._play(number, tasks, i)]

        kept = [e for e in episodes if e.status == "ok" and e.trained_calls]
        kept = [e for e in kept if settings.min_reward is None or (e.reward or 0.0) >= settings.min_reward]
        if not kept and number == 0:
            ranks.on_main(lambda: remove(self.scratch / "drafts"))
            raise UserError(
                f"none of {len(episodes)} demonstrations finished with enough reward; "
                "use a better teacher, raise demonstrations.samples or lower demonstrations.min_reward"
            )
        for call in [call for episode in kept for call in episode.calls]:
            call.logprobs = []  # they go stale as SFT runs, and would pass for a sampler gap
        if ranks.is_main():
            print(f"round {number + 1}: kept {len(kept)} of {len(episodes)} demonstrations")
        ranks.on_main(lambda: write_episodes(path, kept))
        ranks.on_main(lambda: remove(self.scratch / "drafts"))
        return kept

    def _play(self, number: int, tasks: list[Task], start: int) -> list[Episode]:
        draft = self.scratch / "drafts" / f"{number}-{start}-of-{len(tasks)}.jsonl"
        if ranks.on_main(draft.exists):
            return read_episodes(draft)
        episodes = rollout(
            self.runtime,
            tasks[start : start + PART],
            key=(self.folder.name, "demonstrations", number, start),
            samples=self.config.demonstrations.samples,
            teacher=load_teacher(self.config) if number == 0 else None,
            label="demonstrations",
        )
        ranks.on_main(lambda: write_episodes(draft, episodes))
        return episodes

    def _tasks(self, steps: list[int]) -> list[Task]:
        """The task source's draws for these steps. For more it is asked again; fewer are spread out."""
        count = self.config.demonstrations.tasks or len(steps) * self.config.batch_size
        draws = -(-count // (len(steps) * self.config.batch_size))
        tasks = [task for step in steps for attempt in range(draws) for task in self.draw(step, attempt)]
        return [tasks[i * len(tasks) // count] for i in range(count)] if len(tasks) > count else tasks
