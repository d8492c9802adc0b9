"""Train: the loop of one stage, and the stages of a config in turn.

    python train.py --config smoke [key.sub=value ...]
    torchrun --nproc-per-node 8 train.py --config ...

Read `train_stage`, `explore` and `update`; then harness.py, rollout.py, nanocapo/tree.py, attention.py and
losses.py, and capo.py. nanocapo/learner.py has the optimiser and the minibatches. The package links to each
script, so `nanocapo.capo` is capo.py. To change the harness, reward or loss, name your own in the config.

The policy exists twice: the `Learner` holds the fp32 weights that are trained, sharded over the ranks, and
each rank's `Runtime` samples from a whole copy, refreshed after every step. After a rollout every rank holds
every episode, so all derive the same advantages and denominators. Each then computes its share of the packs.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from nanocapo import flags

if __name__ == "__main__":
    flags.train()  # answers --help before the slow imports

import torch

from nanocapo import capo, cpu, distributed, losses, ppo, preflight
from nanocapo.config import Config, load_stages
from nanocapo.errors import UserError, run_command
from nanocapo.eval import score_stage, score_start, validate
from nanocapo.learner import Learner, load_policy, make_minibatches, schedule
from nanocapo.records import Episode, group_episodes
from nanocapo.rollout import TaskDraw, rollout, task_source
from nanocapo.run import folders
from nanocapo.run.monitor import Monitor, Row, episode_metrics, token_sums, update_metrics
from nanocapo.run.report import closing_words
from nanocapo.runtime import Runtime, lost_too_many
from nanocapo.sft import Demonstrations

PROBE_ATTEMPTS = 4  # a weak policy's successes come in clumps, and one draw may miss them


def train_stage(config: Config, folder: Path) -> None:
    """One stage, `rl` or `sft`, from its starting weights or its last checkpoint to its exported model."""
    data = folders.load_questions(folder, config)
    runtime = Runtime(config, training=True)  # the sampler, the harness, the reward and the retriever
    cache = folders.task_cache(folder, config)
    draw_tasks = task_source(runtime, data, folder.name, cache)
    demonstrations = Demonstrations(runtime, draw_tasks, folder, cache)  # SFT's episodes, made on first use
    distributed.broadcast_from_main(lambda: folders.record_start(folder, config, runtime.policy.model, data))
    distributed.broadcast_from_main(lambda: preflight.describe_stage(runtime, folder.name, data))

    routing = find_routing(runtime, draw_tasks, demonstrations, folder)  # CAPO's W; None without CAPO
    # `load_policy` freezes the weights that W never moves.
    policy = Learner(load_policy(config, runtime.policy.engine, routing), config)
    critic = Learner(ppo.load_critic(config, runtime.policy.engine), config) if config.critic else None
    last_step = folders.restore(folder, policy, critic)
    policy.copy_to(runtime.policy.model)

    with Monitor(folder, config, last_step, policy, critic) as monitor:
        if config.eval.every and last_step == 0:
            monitor.log_and_save(0, validate(runtime, data.valid))
        for step in range(last_step + 1, config.steps + 1):
            with monitor.timing("rollout"):
                if config.kind == "sft":
                    to_train = demonstrations.batch(step)
                    metrics = episode_metrics(to_train)
                else:
                    played, to_train, metrics = explore(runtime, draw_tasks, folder.name, step)
            with monitor.timing("update"):
                metrics |= update(runtime, policy, critic, routing, to_train, step)
                policy.copy_to(runtime.policy.model)
            if config.kind == "rl":
                folders.save_episodes(folder, step, played)
            try:
                if config.eval.every and (step % config.eval.every == 0 or step == config.steps):
                    with monitor.timing("eval"):
                        metrics |= validate(runtime, data.valid)
            finally:  # the step is finished, whatever a plug-in does in validation
                monitor.log_and_save(step, metrics)

    folders.export(folder, policy)  # the last weights, or those of `checkpoints.best`


def explore(
    runtime: Runtime, draw_tasks: TaskDraw, stage: str, step: int
) -> tuple[list[Episode], list[Episode], Row]:
    """A group of episodes a task, with rewards and advantages: all of them, those to train on, metrics."""
    config = runtime.config
    played: list[Episode] = []
    informative: list[list[Episode]] = []  # the groups in which some call did better than another
    for attempt in range(config.refills + 1):  # just once, unless tied groups are replaced (DAPO)
        first_group = played[-1].group + 1 if played else 0
        episodes = rollout(runtime, draw_tasks(step, attempt), (stage, step, attempt), config.group_size)
        for episode in episodes:
            episode.group += first_group
        played += episodes
        losses.assign_advantages(episodes, runtime.advantage, config.process_weight)
        informative += filter(losses.is_informative, group_episodes(episodes))
        if len(informative) >= config.batch_size:
            break

    if lost_too_many(played, config.max_void_rate):  # what survived an outage is not a fair sample
        return played, [], episode_metrics(played, outage=True)
    some_finished = any(episode.status == "ok" for episode in played)
    if some_finished and not any(episode.trained_calls for episode in played):
        raise UserError("the harness made no call to a role that the policy serves; check roles")
    metrics = episode_metrics(played) | {"refills": attempt}
    if config.group_size > 1:
        metrics["groups_with_variance"] = len(informative) / len(group_episodes(played))
    if not config.refills:
        return played, played, metrics
    to_train = list(chain(*informative[: config.batch_size]))
    trained_groups = {episode.group for episode in to_train}
    for episode in played:
        if episode.group not in trained_groups:  # its record should not look trained
            for call in episode.calls:
                call.advantage = 0.0
    return played, to_train, metrics


def update(
    runtime: Runtime,
    policy: Learner,
    critic: Learner | None,
    routing: capo.Routing | None,
    episodes: Sequence[Episode],
    step: int,
) -> Row:
    """From episodes with advantages to new weights: by default, in one optimiser step."""
    config = runtime.config
    episodes = [episode for episode in episodes if episode.trained_calls and not episode.void]
    # Each token gets its weight (losses.token_weights), and the calls are cut into packs (tree.pack_calls).
    batches = make_minibatches(episodes, runtime, step)

    # What must be known before the weights move. With one optimiser step, `old` is logprob.detach().
    several_steps = len(batches) * config.optim.epochs > 1
    with torch.no_grad():
        for batch in batches:
            if several_steps or (config.critic and config.critic.kl):
                batch.set_column("old", [policy.logprobs(pack)[0] for pack in batch.my_packs])
            if runtime.needs_reference:
                batch.set_column("ref", [runtime.reference.logprobs(pack) for pack in batch.my_packs])
            if critic:
                batch.set_column("value", [ppo.values(critic, pack) for pack in batch.my_packs])
    lr_share = schedule(step, config)
    if critic and batches:  # PPO: each token's advantage comes from the critic, in place of its group
        ppo.assign_advantages(batches, episodes, config)
        if reason := ppo.policy_waits(episodes, step, config):
            rows = [ppo.train_critic(critic, batch, lr_share) for batch in batches * config.optim.epochs]
            return update_metrics(rows, batches) | {reason: 1.0}

    rows = []
    for batch in batches * config.optim.epochs:
        gradients = capo.RouteGradients(policy.model, routing)  # without CAPO: one route, and W = 1
        sums: Row = defaultdict(float)
        loss = runtime.loss  # by default, losses.clipped. It sees one pack, unless it asks for `minibatch`
        if "minibatch" in inspect.signature(loss).parameters:
            loss = functools.partial(loss, minibatch=batch.all_tokens(policy))
        for pack in batch.my_packs:
            logprob, entropy = policy.logprobs(pack)  # one forward pass: tree.token_logprobs
            if not pack.members:  # padding: a zero loss, so that this rank joins the others' collectives
                gradients.backward([logprob.sum()] * len(gradients.routes))
                continue
            tokens = batch.tokens(pack, logprob, entropy)
            terms, loss_metrics = losses.checked_loss(loss, tokens)
            terms = terms * batch.column("weight", pack, terms.device)  # 1 / the minibatch's denominator
            token_sums(sums, tokens, terms, loss_metrics)
            terms = terms * distributed.world_size()  # FSDP averages over ranks, and we want the sum
            gradients.backward(gradients.split(terms, tokens.route))  # one backward pass a route
        row = gradients.combine(measure=step % config.capo.measure_every == 0)  # g = sum of W x gradient
        row |= policy.clip_and_step(lr_share * config.optim.lr)
        if critic:
            critic_row = ppo.train_critic(critic, batch, lr_share)
            row |= critic_row | {"nonfinite_steps": row["nonfinite_steps"] + critic_row["nonfinite_steps"]}
        rows.append(row | batch.means(sums) | {"lr": lr_share * config.optim.lr})
        if not runtime.needs_reference:
            rows[-1].pop("kl", None)  # it was not measured
    return update_metrics(rows, batches)


def find_routing(
    runtime: Runtime, draw_tasks: TaskDraw, demonstrations: Demonstrations, folder: Path
) -> capo.Routing | None:
    """CAPO's W: as this stage saved it, from `capo.file`, or probed on the starting weights."""
    config = runtime.config
    settings = config.capo
    if settings.mode == "off":
        return None
    saved = folder / "routing.json"
    is_resumed = distributed.broadcast_from_main(lambda: saved.exists() and folders.has_trained(folder))
    if file := saved if is_resumed else settings.file:
        routing = capo.load_routing(file, runtime.policy.model, settings)
    else:
        episodes: list[Episode] = []
        if settings.mode != "random" and config.kind == "sft":
            demonstrations.batch(1)  # this has the first round written
            episodes = demonstrations.kept(rounds=1)
        elif settings.mode != "random":
            for attempt in range(PROBE_ATTEMPTS):
                # Negative numbers keep these draws apart from those of any step.
                draws = range(attempt * settings.probe_rollouts, (attempt + 1) * settings.probe_rollouts)
                tasks = [task for number in draws for task in draw_tasks(1, -1 - number)]
                key = (folder.name, f"probe {attempt}" if attempt else "probe")
                episodes += rollout(runtime, tasks, key, config.group_size, label="probe")
                if len(capo.successful(episodes, settings)) >= settings.probe_min_episodes:
                    break
        probe = functools.partial(capo.probe, runtime.policy.model, runtime.policy.engine, episodes, config)
        routing = distributed.broadcast_from_main(probe)
    distributed.broadcast_from_main(lambda: routing.save(saved))
    return routing


def main(arguments: Sequence[str] | None = None) -> None:
    args = flags.train(arguments)
    if args.from_run and not args.from_stage:
        raise UserError("--from-run needs --from-stage NAME")

    stages = load_stages(args.config, args.overrides)
    first = next(iter(stages.values()))
    run = Path(first.out)
    cpu.tune_memory(first.memory.huge_pages)  # now, since a plug-in may make a tensor as it is imported
    start = folders.Start(args.resume, args.from_stage, args.from_run or run)
    preflight.check(stages, folders.kept_stages(stages, start), args.dry_run)
    if args.dry_run:
        preflight.dry_run(stages)
        return

    with distributed.joined(first.device), folders.open_run(run, stages, start) as stages:
        for name, config in stages.items():  # each starts from the weights of the one before
            is_finished = functools.partial(folders.is_finished, run / name, config.steps)
            if not distributed.broadcast_from_main(is_finished):
                score_start(run / name, stages)
                train_stage(config, run / name)
            score_stage(run / name, config)
        if distributed.is_main():
            print(closing_words(run))


if __name__ == "__main__":
    run_command(main)
