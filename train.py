"""Train: the stages of a config, one after another, and the step.

    tasks -> harness -> calls -> rewards -> advantages -> trie -> loss per route -> routed gradient -> step

    python train.py --config configs/smoke.yaml [key.sub=value ...]
    torchrun --nproc-per-node 8 train.py --config ...

Read `Stage.step` first. To change the harness, reward or loss, name your own function in the config.
"""

import argparse
import functools
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import capo
import losses
import preflight
from demonstrations import Demonstrations
from eval import evaluate
from learner import Learner
from rollout import map_tasks, rollout
from runtime import Runtime
from support import cpu, models, ranks, runs
from support.config import Config
from support.data import Splits, load_data
from support.errors import UserError, run_command
from support.monitor import Monitor, Row, episode_metrics
from support.plugins import load_plug
from support.records import Episode, Task, write_episodes
from support.report import write_report
from support.scores import format_runs
from support.sources import SOURCES, TaskEnv
from support.stages import Stages, load_settings, load_stages, save_settings
from support.storage import remove, replacing
from update import Updater, assign_advantages

PROBE_ATTEMPTS = 4  # a weak policy's successes come in clumps, and one draw may miss them


class Stage:
    """One stage, `sft` or `rl`, with a fresh optimiser and a CAPO probe of its own."""

    def __init__(self, config: Config, folder: Path, data: Splits) -> None:
        self.config, self.folder, self.data = config, folder, data
        self.runtime = Runtime(config, training=True)
        self.advantage = load_plug(config.advantage, "advantage", losses.ADVANTAGES, takes=1)
        self.source = load_plug(config.tasks, "tasks", SOURCES, takes=2)
        self.task_env = TaskEnv(
            data.train,
            config.batch_size,
            config.steps,
            seed=f"{config.seed} {folder.name}",
            folder=runs.task_cache(folder, config),
            map=functools.partial(map_tasks, self.runtime, label="tasks"),
        )
        self.demonstrations = Demonstrations(self.runtime, self.draw, folder, self.task_env.folder)
        ranks.on_main(lambda: preflight.describe_stage(self.runtime, folder, data))  # may build an index

        self.learner = Learner(config, self.runtime.policy.engine, self.routing())
        self.updater = Updater(config, self.learner, reference=self.runtime.frozen)
        self.done = runs.load_checkpoint(folder, self.updater.state())
        self.learner.copy_to(self.runtime.policy.model)
        ranks.on_main(lambda: runs.rewind(folder, self.done))
        self.monitor = Monitor(folder, config, self.done)

    def train(self) -> None:
        config = self.config
        with runs.stop_requests() as signals, self.monitor.bar:  # an error gets a line of its own
            for step in range(self.done + 1, config.steps + 1):
                self.monitor.log(step, self.step(step))
                stopping = max(ranks.gather(max(signals, default=0)))
                if stopping or step % config.checkpoints.every == 0 or step == config.steps:
                    runs.save_checkpoint(self.folder, step, self.updater.state(), config.checkpoints.keep)
                    ranks.on_main(lambda: write_report(self.folder.parent))
                if stopping:
                    self.monitor.close()
                    ranks.on_main(lambda: print("stopped and saved; go on with --resume", file=sys.stderr))
                    sys.exit(128 + stopping)
        self.monitor.close()
        weights = self.learner.gather_weights()
        ranks.on_main(lambda: self.save_model(weights))

    def step(self, step: int) -> Row:
        config, timing = self.config, self.monitor.timing
        with timing("rollout"):
            if config.kind == "sft":
                episodes = chosen = self.demonstrations.batch(step)
                row = episode_metrics(episodes)
            else:
                episodes, chosen, row = self.explore(step)
                assign_advantages(chosen, self.advantage, config.process_weight)

        with timing("update"):
            row |= self.updater.update(chosen, step)
            self.learner.copy_to(self.runtime.policy.model)

        if config.kind == "rl":
            ranks.on_main(
                lambda: write_episodes(self.folder / "episodes" / f"step-{step:06d}.jsonl", episodes)
            )
        if config.eval.every and step % config.eval.every == 0:
            with timing("eval"):
                summary = evaluate(self.runtime, self.data.valid)
            row |= {f"valid/{m}": summary[m] for m in ("em", "f1", "judge") if summary.get(m) is not None}
        return row

    def draw(self, step: int, attempt: int = 0) -> list[Task]:
        return list(self.source(step, replace(self.task_env, attempt=attempt)))

    def explore(self, step: int) -> tuple[list[Episode], list[Episode], Row]:
        """All of a step's episodes, those to train on, and their metrics.

        With `refills` (DAPO's dynamic sampling), groups of equal rewards are dropped and more are drawn.
        """
        config, groups, varied = self.config, list[list[Episode]](), list[list[Episode]]()
        for attempt in range(config.refills + 1):
            drawn, key = defaultdict(list), (self.folder.name, step, attempt)
            for episode in rollout(self.runtime, self.draw(step, attempt), key, config.group_size):
                episode.group += len(groups)
                drawn[episode.group].append(episode)
            groups += drawn.values()
            varied = [group for group in groups if _outcomes_differ(group)]
            if len(varied) >= config.batch_size:
                break

        episodes = [episode for group in groups for episode in group]
        if any(e.status == "ok" for e in episodes) and not any(e.trained_calls for e in episodes):
            raise UserError("the harness made no call to a role that the policy serves; check roles")
        row = episode_metrics(episodes) | {"refills": attempt}
        if config.group_size > 1:
            row["groups_with_variance"] = len(varied) / len(groups)
        chosen = [e for group in varied[: config.batch_size] for e in group] if config.refills else episodes
        return episodes, chosen, row

    def routing(self) -> capo.Routing | None:
        """CAPO's W: as this stage saved it, from `capo.file`, or probed on the starting weights."""
        settings, policy, path = self.config.capo, self.runtime.policy, self.folder / "routing.json"
        if settings.mode == "off":
            return None
        if ranks.on_main(lambda: path.exists() and runs.has_trained(self.folder.parent, self.folder.name)):
            routing = capo.load_routing(path, policy.model, settings.mode)
        elif settings.file:
            routing = capo.load_routing(Path(settings.file), policy.model, settings.mode)
        else:
            episodes = self.probe_episodes() if settings.mode != "random" else []
            routing = ranks.on_main(lambda: capo.probe(policy.model, policy.engine, episodes, self.config))
        ranks.on_main(lambda: routing.save(path))
        return routing

    def probe_episodes(self) -> list[Episode]:
        if self.config.kind == "sft":
            self.demonstrations.batch(1)
            return self.demonstrations.kept(rounds=1)
        settings, key = self.config.capo, (self.folder.name, "probe")
        episodes: list[Episode] = []
        for attempt in range(PROBE_ATTEMPTS):
            draws = range(attempt * settings.probe_rollouts, (attempt + 1) * settings.probe_rollouts)
            tasks = [task for n in draws for task in self.draw(1, attempt=-1 - n)]
            episodes += rollout(self.runtime, tasks, key, self.config.group_size, label="probe")
            if len(capo.successful(episodes, settings)) >= settings.probe_min_episodes:
                break
        return episodes

    def save_model(self, weights: dict) -> None:
        remove(self.folder / "eval")  # a stage that was given more steps has scores of an older model
        with replacing(self.folder / "model") as folder:
            models.save_model(weights, self.config, folder)
            save_settings(self.config, folder)


def _outcomes_differ(group: list[Episode]) -> bool:
    """Leaving out the overlong penalty: wrong answers of different lengths are still all wrong."""
    outcomes = [(e.reward or 0.0) - e.reward_parts.get("overlong", 0.0) for e in group if not e.void]
    return bool(outcomes) and max(outcomes) - min(outcomes) >= losses.SAME_REWARD


def run_stages(stages: Stages, run: Path) -> None:
    for name, config in stages.items():
        folder = run / name
        finished = ranks.on_main(functools.partial(runs.is_finished, folder, config.steps))
        if finished and (folder / "eval" / "summary.json").exists():
            continue
        data = load_data(config.data)
        if not finished:
            Stage(config, folder, data).train()
            cpu.release_memory()
        if data.test:  # scored once, from the saved model, as a user would load it
            saved = load_settings(folder / "model").model_copy(
                update={key: getattr(config, key) for key in runs.MAY_CHANGE}
            )
            evaluate(Runtime(saved), data.test, folder / "eval")
            cpu.release_memory()
        ranks.on_main(lambda: write_report(run))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train the stages of a config.")
    parser.add_argument("--config", required=True, help="a YAML file, or the name of a shipped one")
    parser.add_argument(
        "overrides", nargs="*", metavar="key.sub=value", help="stages.NAME.key sets one stage"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    mode.add_argument(
        "--from-stage", metavar="NAME", help="train from this stage on, reusing those before it"
    )
    parser.add_argument("--from-run", type=Path, metavar="DIR", help="where those stages are (default: out)")
    parser.add_argument("--dry-run", action="store_true", help="check the config and estimate memory")
    args = parser.parse_intermixed_args(arguments)
    if args.from_run and not args.from_stage:
        raise UserError("--from-run needs --from-stage NAME")

    stages = load_stages(args.config, args.overrides)
    preflight.check(stages)
    if args.dry_run:
        return preflight.dry_run(stages)

    first = next(iter(stages.values()))
    run = Path(first.out)
    cpu.tune_memory()
    with ranks.joined(first.device), runs.locked(run):
        if args.from_stage:
            stages = ranks.on_main(lambda: runs.branch(run, stages, args.from_stage, args.from_run or run))
        else:
            stages = ranks.on_main(lambda: (runs.resume if args.resume else runs.start)(run, stages))
        run_stages(stages, run)
        if ranks.is_main():
            if any(run.glob("*/eval/summary.json")):
                print(format_runs([run]))
            print(f"report: {run / 'report.html'}")


if __name__ == "__main__":
    run_command(main)
