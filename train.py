"""Train: one RL step, and the stages of a config that repeat it.

    python train.py --config smoke [key.sub=value ...]
    torchrun --nproc-per-node 8 train.py --config ...

A step is `explore` and then `learn`, as `Stage.step` calls them. Read them first, and then harness.py,
rollout.py, tree.py, losses.py and capo.py.
To change the harness, reward or loss, name your own function in the config.

The policy exists twice: the `Learner` holds the fp32 weights that are trained, sharded over the ranks, and
each rank's `Runtime` samples from a whole copy, refreshed after every step. After a rollout every rank holds
every episode, so all derive the same advantages and denominators. Each then computes its share of the packs.
"""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanocapo import capo, distributed, losses, ppo, preflight
from nanocapo import model as loading
from nanocapo.checks import checked_loss
from nanocapo.command_line import train_command
from nanocapo.config import Config, Stages
from nanocapo.data import Splits, load_data
from nanocapo.data.tasks import SOURCES, TaskEnv
from nanocapo.errors import UserError, run_command
from nanocapo.eval import score_stage, validate
from nanocapo.learner import Learner
from nanocapo.minibatch import Minibatch, Sample, add_metrics, update_metrics
from nanocapo.plugins import load_plug
from nanocapo.records import Episode, Task, group_episodes
from nanocapo.rollout import map_tasks, rollout
from nanocapo.run import folders, saving
from nanocapo.run.monitor import Monitor, Row, episode_metrics, outage_metrics, rollout_metrics
from nanocapo.run.outages import lost_too_many
from nanocapo.runtime import LocalModel, Runtime, load_advantage, load_loss, loss_needs
from nanocapo.sft import Demonstrations
from nanocapo.tree import Pack, pack_calls, token_logprobs

PROBE_ATTEMPTS = 4  # a weak policy's successes come in clumps, and one draw may miss them


def explore(stage: "Stage", step: int) -> tuple[list[Episode], list[Episode], Row]:
    """The first half of a step. It gives all the episodes played, those to train on, and their metrics."""
    config = stage.config
    played: list[Episode] = []
    informative: list[list[Episode]] = []  # the groups in which some call did better than another
    for attempt in range(config.refills + 1):  # just once, unless uninformative groups are replaced (DAPO)
        tasks = stage.draw(step, attempt)  # 1. tasks
        key = (stage.folder.name, step, attempt)
        episodes = rollout(stage.runtime, tasks, key, config.group_size)  # 2. rollout, and 3. rewards
        for group in _add_groups(played, episodes):
            if losses.is_informative(group, stage.advantage, config.process_weight):
                informative.append(group)
        if len(informative) >= config.batch_size:
            break

    chosen = list(chain(*informative[: config.batch_size])) if config.refills else played
    if lost_too_many(played, config.max_void_rate):  # what survived an outage is not a fair sample
        return played, [], outage_metrics(played)
    losses.assign_advantages(chosen, stage.advantage, config.process_weight)  # 4. advantages
    return played, chosen, rollout_metrics(played, len(informative), attempt, config)


def learn(updater: "Updater", episodes: Sequence[Episode], step: int) -> Row:
    """The second half: from episodes with advantages to new weights. SFT has only this half."""
    config, policy = updater.config, updater.policy
    batches = updater.prepare(episodes, step)  # 5. pack: prefix trees of calls, a forward pass each
    scale = schedule(step, config)
    measure = step % config.capo.measure_every == 0  # the routes' gradient norms, and their cosine
    rows = []
    for batch in batches * config.optim.epochs:  # by default, one batch once
        sums: Row = defaultdict(float)  # of metrics
        routed = capo.RouteGradients(policy.model, policy.routing, measure) if policy.routing else None
        for pack in batch.my_packs():
            route_losses = updater.route_losses(batch, pack, sums)  # 6. loss: one forward pass
            route_losses = [
                loss * distributed.world_size() for loss in route_losses
            ]  # FSDP averages over ranks
            if routed:
                routed.backward(route_losses)  # 7. backward: with CAPO, a pass for each route, kept apart
            else:
                route_losses[0].backward()  # without, one pass for the whole loss
        row = routed.combine() if routed else {}  # CAPO: .grad = the sum over routes of W x gradient
        row |= policy.clip_and_step(scale * config.optim.lr)  # 8. optimiser: clip once, AdamW, zero .grad
        if updater.critic:
            row["nonfinite_steps"] += ppo.train_critic(updater.critic, batch, sums, scale)
            row |= ppo.explained_variance(batch.samples)
        rows.append(row | batch.all_means(sums))
    return update_metrics(rows, batches, scale * config.optim.lr)


def schedule(step: int, config: Config) -> float:
    """The share of the learning rate at a step, counted from 1."""
    warmup = config.optim.warmup
    if step <= warmup:
        return step / warmup
    if config.optim.decay == "linear":
        return (config.steps - step + 1) / (config.steps - warmup)
    return 1.0


def _add_groups(played: list[Episode], episodes: list[Episode]) -> list[list[Episode]]:
    """Add a rollout to a step's episodes, numbering its groups on from theirs."""
    first = played[-1].group + 1 if played else 0
    for episode in episodes:
        episode.group += first
    played += episodes
    return group_episodes(episodes)


class Updater:
    """What `learn` works with: the policy in training, its loss, and a reference and a critic if needed."""

    def __init__(self, config: Config, policy: Learner, reference: Callable[[], LocalModel]) -> None:
        self.config = config
        self.policy = policy
        self.reference = reference
        self.critic = Learner(config, policy.engine, critic=True) if config.critic else None
        self.loss = load_loss(config)
        # SFT, a KL or entropy term, a critic and a user's loss need even the calls with no advantage.
        self.needs_reference, self.needs_every_call = loss_needs(config)
        # Sampler, trainer and reference must agree on the distribution: softmax(logits / temperature).
        self.temperature = config.sampling.temperature if config.kind == "rl" else 1.0

    def prepare(self, episodes: Sequence[Episode], step: int) -> list[Minibatch]:
        """Minibatches, with all that must be computed before the weights move.

        `fill` adds a per-token column to each sample. If unfilled, "old" is the present log-prob, detached,
        and "ref" is "old", which makes a KL term 0.
        """
        config = self.config
        episodes = [episode for episode in episodes if episode.trained_calls and not episode.void]
        batches = self.minibatches(episodes, step)
        several_steps = len(batches) * config.optim.epochs > 1
        kl_in_reward = config.critic and config.critic.kl
        for batch in batches:
            if several_steps or kl_in_reward:
                batch.fill("old", lambda pack: self._logprobs(pack)[0])
            if self.needs_reference:
                batch.fill("ref", self._reference_logprobs)
        if self.critic and batches:
            ppo.estimate_advantages(self.critic, batches, episodes)
        return batches

    def minibatches(self, episodes: Sequence[Episode], step: int) -> list[Minibatch]:
        """Deal the episodes out, one minibatch for each optimiser step, and cut each into packs."""
        config = self.config
        count = config.optim.minibatches
        order = list(range(len(episodes)))
        if count > 1:
            random.Random(f"{config.seed} {step}").shuffle(order)

        batches = []
        for first in range(count):
            samples = []  # a trained call each, with per-token columns: advantage, route, episode, weight
            for index in order[first::count]:
                for call in episodes[index].trained_calls:  # the policy's, that sampled something
                    samples.append(Sample.of(call, episode=index))
            if samples:
                self._weigh(samples)
            if not self.needs_every_call:  # no advantage, no gradient; but it has counted in the denominator
                samples = [sample for sample in samples if sample.call.advantage]
            if samples:
                batches.append(Minibatch(samples, self._pack(samples)))
        return batches

    def _weigh(self, samples: list[Sample]) -> None:
        by_episode = self.config.optim.average == "episode"
        by_route = self.config.capo.mode != "off" and self.config.capo.denominator == "route"
        episode = torch.cat([sample.columns["episode"] for sample in samples])
        route = torch.cat([sample.columns["route"] for sample in samples])
        weights = losses.token_weights(episode, route, by_episode, by_route)
        lengths = [sample.length for sample in samples]
        for sample, own_weights in zip(samples, weights.split(lengths)):
            sample.columns["weight"] = own_weights

    def _pack(self, samples: list[Sample]) -> list[Pack]:
        memory = self.config.memory
        calls = [sample.call for sample in samples]
        together = [sample.episode for sample in samples] if memory.pack_whole_episodes else None
        engine = self.policy.engine
        if self.needs_reference and self.reference().engine == "hf":  # both models must run every pack
            engine = "hf"
        return pack_calls(calls, memory, engine, together)

    def route_losses(self, batch: Minibatch, pack: Pack, sums: Row) -> list[Tensor]:
        """A pack's part of the loss, split by route under CAPO and else whole. Metrics add up in `sums`."""
        routing = self.policy.routing
        routes = len(routing.routes) if routing else 1
        logprob, entropy = self._logprobs(pack)  # [T] each
        if not pack.members:  # padding: zero, but joined to the graph
            return [logprob.sum()] * routes

        tokens = batch.tokens(pack, logprob, entropy)  # a losses.Tokens, from the samples' columns
        result = self.loss(tokens)  # by default, losses.clipped
        terms, metrics = checked_loss(result, logprob, self.config.loss.name)
        terms = terms * batch.column("weight", pack, terms.device)
        if self.config.kind == "rl" and not self.needs_reference:
            metrics.pop("kl", None)  # with no reference it was not measured
        add_metrics(sums, tokens, terms, metrics)

        if not routing:
            return [terms.sum()]
        return [terms[tokens.route == route].sum() for route in range(routes)]

    def _logprobs(self, pack: Pack) -> tuple[Tensor, Tensor]:
        with loading.autocast(self.config):
            return token_logprobs(self.policy.model, pack, self.policy.engine, self.temperature)

    def _reference_logprobs(self, pack: Pack) -> Tensor:
        reference = self.reference()
        with reference.weights():  # under LoRA, this turns the adapters off
            logprob, _ = token_logprobs(reference.model, pack, reference.engine, self.temperature)
        return logprob

    def update(self, episodes: Sequence[Episode], step: int) -> Row:
        return learn(self, episodes, step)

    def policy_losses(self, batch: Minibatch, sums: Row) -> Iterator[list[Tensor]]:
        """`route_losses` pack by pack, for a loop of your own. `learn` does not use this."""
        for pack in batch.my_packs():
            yield self.route_losses(batch, pack, sums)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        state = {"policy": self.policy.state()}
        if self.critic:
            state["critic"] = self.critic.state()
        return state


class Stage:
    """One stage of a config, `sft` or `rl`, with a fresh optimiser and a CAPO probe of its own."""

    def __init__(self, config: Config, folder: Path, data: Splits) -> None:
        self.config = config
        self.folder = Path(folder)
        self.data = data
        self.runtime = Runtime(config, training=True)
        self.advantage = load_advantage(config)
        self.source = load_plug(config.tasks, "tasks", SOURCES, takes=2)
        self.task_env = TaskEnv(
            data.train,
            config.batch_size,
            config.steps,
            seed=f"{config.seed} {self.folder.name}",
            folder=folders.task_cache(self.folder, config),
            map=functools.partial(map_tasks, self.runtime, label="tasks"),
            _corpus_hash=lambda: self.runtime.retriever.identity.get("corpus") if data.corpus else None,
        )
        self.demonstrations = Demonstrations(self.runtime, self.draw, self.folder, self.task_env.folder)
        distributed.broadcast_from_main(lambda: preflight.describe_stage(self.runtime, self.folder, data))
        saving.record_start(self.folder, config, self.runtime.policy.model)

        # The learner freezes what the routing does not let move: see `Routing.restrict`.
        self.learner = Learner(config, self.runtime.policy.engine, self.routing())
        self.updater = Updater(config, self.learner, self.runtime.reference)
        self.done = saving.restore(self.folder, self.updater.state())  # steps, if this is a resume
        self.learner.copy_to(self.runtime.policy.model)
        self.monitor = Monitor(self.folder, config, self.done)

    def train(self) -> None:
        with saving.logging_and_saving(self.folder, self.monitor, self.updater.state) as record:
            for step in range(self.done + 1, self.config.steps + 1):
                record(step, self.step(step))
        weights = self.learner.gather_weights()
        distributed.broadcast_from_main(lambda: self.save_model(weights))

    def step(self, step: int) -> Row:
        config = self.config
        if config.kind == "sft":
            with self.monitor.untimed():  # the first batch waits for the demonstrations to be written
                chosen = self.demonstrations.batch(step)
            row = episode_metrics(chosen)
        else:
            with self.monitor.timing("rollout"):
                played, chosen, row = self.explore(step)

        with self.monitor.timing("update"):
            row |= self.updater.update(chosen, step)
            self.learner.copy_to(self.runtime.policy.model)

        if config.kind == "rl":
            saving.save_episodes(self.folder, step, played)
        if config.eval.every and step % config.eval.every == 0:
            with self.monitor.timing("eval"):
                row |= validate(self.runtime, self.data.valid)
        return row

    def explore(self, step: int) -> tuple[list[Episode], list[Episode], Row]:
        return explore(self, step)

    def draw(self, step: int, attempt: int = 0) -> list[Task]:
        """`batch_size` tasks: by default, the next of a shuffle of the training questions."""
        return list(self.source(step, replace(self.task_env, attempt=attempt)))

    def routing(self) -> capo.Routing | None:
        """CAPO's W: as this stage saved it, from `capo.file`, or probed on the starting weights."""
        settings = self.config.capo
        policy = self.runtime.policy
        if settings.mode == "off":
            return None
        file = saving.saved_routing(self.folder) or settings.file
        if file:
            routing = capo.load_routing(file, policy.model, settings.mode)
        else:
            episodes = [] if settings.mode == "random" else self.probe_episodes()
            probe = functools.partial(capo.probe, policy.model, policy.engine, episodes, self.config)
            routing = distributed.broadcast_from_main(probe)
        if routing.routes != settings.routes:
            raise UserError(f"{file} has the routes {routing.routes}; set capo.routes to those")
        distributed.broadcast_from_main(lambda: routing.save(self.folder / "routing.json"))
        return routing

    def probe_episodes(self) -> list[Episode]:
        if self.config.kind == "sft":
            self.demonstrations.batch(1)
            return self.demonstrations.kept(rounds=1)
        settings = self.config.capo
        key = (self.folder.name, "probe")
        episodes: list[Episode] = []
        draws = 0
        for _ in range(PROBE_ATTEMPTS):
            tasks = []
            for _ in range(settings.probe_rollouts):
                draws += 1
                tasks += self.draw(1, attempt=-draws)  # apart from the draws of any step
            episodes += rollout(self.runtime, tasks, key, self.config.group_size, label="probe")
            if len(capo.successful(episodes, settings)) >= settings.probe_min_episodes:
                break
        return episodes

    def save_model(self, weights: dict) -> None:
        saving.export_model(self.folder, weights, self.config)


def run_stages(stages: Stages, run: Path | str) -> None:
    """Each stage starts from the weights of the one before, and ends with its scores on `data.test`."""
    for name, config in stages.items():
        folder = Path(run, name)
        if not saving.is_trained(folder, config):
            Stage(config, folder, load_data(config.data, config.retriever)).train()
        score_stage(folder, config)


def main(arguments: Sequence[str] | None = None) -> None:
    train_command(arguments, run_stages)


if __name__ == "__main__":
    run_command(main)
