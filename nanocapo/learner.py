"""What an update works on: a model in training with its optimiser, and minibatches of calls."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.utils import find_adapter_config_file

from nanocapo import distributed
from nanocapo.capo import Routing
from nanocapo.config import Config
from nanocapo.errors import UserError
from nanocapo.losses import Tokens, token_weights
from nanocapo.model import add_adapters, compute_dtype, decoder_layers, load_model, locate
from nanocapo.records import Call, Episode
from nanocapo.runtime import Runtime
from nanocapo.tree import Pack, engine_of, pack_calls, token_logprobs


def load_policy(config: Config, engine: str, routing: Routing | None) -> Any:
    """The stage's starting model, with all frozen that LoRA or CAPO does not let move."""
    path = locate(config.model, config)
    if find_adapter_config_file(path):  # transformers would attach the adapter, and freeze the weights
        raise UserError(
            f"{path} holds an adapter, and whole weights that may already include it; "
            "give a folder with only the one or the other"
        )
    model = load_model(path, engine, compute_dtype(config) if config.lora else torch.float32)
    if config.lora:
        add_adapters(model, config)
    if routing:
        routing.restrict(model)
    return model


def schedule(step: int, config: Config) -> float:
    """The share of the learning rate at a step, counted from 1."""
    warmup = config.optim.warmup
    if step <= warmup:
        return step / warmup
    if config.optim.decay == "linear":
        return (config.steps - step + 1) / (config.steps - warmup)
    return 1.0


class Learner:
    """A policy or a critic. Trained weights stay in fp32, where small steps are not rounded away."""

    def __init__(self, model: Any, config: Config) -> None:
        self.model = model
        self.config = config
        self.engine = engine_of(model)
        self.steps = 0  # that the optimiser has begun in this process
        device = distributed.pick_device(config.device)
        dtype = compute_dtype(config)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        if config.optim.activation_checkpointing:
            for layer in decoder_layers(model):  # transformers' own switch needs train mode, and so dropout
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

        if dist.is_initialized():
            mesh = init_device_mesh(device.type, (distributed.world_size(),))
            # The model casts its own inputs; FSDP's cast would round the rotary angles a second time.
            precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            for module in [*decoder_layers(model), model]:
                fully_shard(module, mesh=mesh, mp_policy=precision)
        else:
            model.to(device)
        # FSDP casts the weights as it gathers them. Without it, autocast does.
        unsharded_bf16 = dtype == torch.bfloat16 and not dist.is_initialized()
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=unsharded_bf16)

        self.parameters = distributed.trained_parameters(model)
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(),
            betas=config.optim.betas,
            weight_decay=config.optim.weight_decay,
            fused=True,
        )
        for parameter in self.parameters.values():  # made now, so that every checkpoint has the same contents
            self.optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def logprobs(self, pack: Pack) -> tuple[Tensor, Tensor]:
        with self.autocast:
            return token_logprobs(self.model, pack, self.engine, self.config.loss_temperature)

    def clip_and_step(self, lr: float) -> dict[str, float]:
        """Apply the gradient in `.grad`, unless it is not finite, and clear it."""
        self.steps += 1
        norm_tensor = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.optim.clip)
        norm = distributed.whole(norm_tensor).item()
        metrics = {"nonfinite_steps": 1.0}
        if math.isfinite(norm):  # the same number on every rank, so all of them step or none does
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
            metrics = {"grad_norm": norm, "nonfinite_steps": 0.0}
        self.optimizer.zero_grad()
        return metrics

    @torch.no_grad()
    def copy_to(self, model: Any) -> None:
        """A collective: refresh an unsharded copy, one tensor at a time."""
        for name, parameter in self.parameters.items():
            model.get_parameter(name).copy_(distributed.whole(parameter))

    def gather_weights(self) -> dict[str, Tensor]:
        """A collective: the trained weights, on the main rank's CPU."""
        weights = {}
        for name, parameter in self.parameters.items():
            weight = distributed.whole(parameter.detach())
            if distributed.is_main():
                weights[name] = weight.cpu()
        return weights

    def state(self) -> dict[str, Any]:
        """The tensors that a checkpoint saves, and loads into in place."""
        return {
            name: {"weight": p.detach(), **self.optimizer.state[p]} for name, p in self.parameters.items()
        }


@dataclass
class Minibatch:
    """The calls of one optimiser step. A column has a value for each of their sampled tokens, in order."""

    calls: list[Call]
    packs: list[Pack]  # of all ranks
    columns: dict[str, Tensor]  # call, episode, route, advantage, weight; perhaps sampler, old, ref, value...

    @functools.cached_property
    def my_packs(self) -> list[Pack]:
        """This rank's share, padded with empty packs to the same count on every rank."""
        mine = self.packs[distributed.rank() :: distributed.world_size()]
        count = math.ceil(len(self.packs) / distributed.world_size())
        return mine + [Pack() for _ in range(count - len(mine))]

    @functools.cached_property
    def places(self) -> list[Tensor]:
        """For each call, where its tokens stand in a column."""
        lengths = [len(call.sampled_ids) for call in self.calls]
        return list(torch.arange(sum(lengths)).split(lengths))

    def column(self, name: str, pack: Pack, device: torch.device) -> Tensor:
        places = torch.cat([self.places[index] for index in pack.members])
        return self.columns[name][places].to(device)

    def set_column(self, name: str, by_pack: Sequence[Tensor]) -> None:
        """A collective: from the values for each of `my_packs`, every rank gets the whole column."""
        column = torch.zeros(len(self.columns["call"]))
        for pack, values in zip(self.my_packs, by_pack):
            if pack.members:
                column[torch.cat([self.places[index] for index in pack.members])] = values.cpu()
        self.columns[name] = torch.stack(distributed.all_gather(column)).sum(0)

    def tokens(self, pack: Pack, logprob: Tensor, entropy: Tensor) -> Tokens:
        """What a loss is given for one pack. With no reference, `ref` is `old`, which makes a KL term 0."""
        own = {name: self.column(name, pack, logprob.device) for name in self.columns}
        old = own.get("old", logprob.detach())
        return Tokens(
            logprob=logprob,
            old_logprob=old,
            ref_logprob=own.get("ref", old),
            entropy=entropy,
            advantage=own["advantage"],
            route=own["route"],
            call=own["call"],
            episode=own["episode"],
            sampler_logprob=own.get("sampler"),
        )

    @torch.no_grad()
    def all_tokens(self, policy: Learner) -> Tokens:
        """A collective: a loss's `minibatch`. It costs a forward pass, on the present weights."""
        results = [policy.logprobs(pack) for pack in self.my_packs]
        self.set_column("logprob", [logprob for logprob, _ in results])
        self.set_column("entropy", [entropy for _, entropy in results])
        everything = Pack(members=list(range(len(self.calls))))
        device = results[0][0].device
        return self.tokens(everything, self.columns["logprob"].to(device), self.columns["entropy"].to(device))

    def means(self, sums: dict[str, float]) -> dict[str, float]:
        """A collective: means over the tokens of all ranks. `loss` has its denominator already."""
        means: dict[str, float] = {}
        for of_rank in distributed.all_gather(sums):
            for name, total in of_rank.items():
                count = 1 if name == "loss" else len(self.columns["call"])
                means[name] = means.get(name, 0.0) + total / count
        return dict(sorted(means.items()))


def make_minibatches(episodes: Sequence[Episode], runtime: Runtime, step: int) -> list[Minibatch]:
    """Share whole episodes among the minibatches, weigh their tokens, and cut their calls into packs."""
    config = runtime.config
    count = config.optim.minibatches
    order = list(range(len(episodes)))
    if count > 1:
        random.Random(f"{config.seed} {step}").shuffle(order)
    by_episode = config.optim.average == "episode"
    by_route = config.capo.mode != "off" and config.capo.denominator == "route"
    reference_is_hf = runtime.needs_reference and runtime.reference.engine == "hf"
    engine = "hf" if reference_is_hf else runtime.policy.engine  # both models must run every pack

    batches = []
    for first in range(min(count, len(episodes))):
        owners = [index for index in order[first::count] for _ in episodes[index].trained_calls]
        calls = [call for index in order[first::count] for call in episodes[index].trained_calls]
        lengths = torch.tensor([len(call.sampled_ids) for call in calls])
        columns = {
            "episode": torch.tensor(owners).repeat_interleave(lengths),
            "advantage": torch.tensor([float(call.advantage) for call in calls]).repeat_interleave(lengths),
            "route": torch.tensor([route for call in calls for route in call.routes]),
        }
        if all(call.logprobs for call in calls):  # a demonstration has none
            columns["sampler"] = torch.tensor([logprob for call in calls for logprob in call.logprobs])
        columns["weight"] = token_weights(columns["episode"], columns["route"], by_episode, by_route)

        # A call with no advantage has no gradient, so it is left out now that it has counted in the weights.
        needed = [runtime.needs_every_call or call.advantage != 0 for call in calls]
        if not any(needed):
            continue
        needed_tokens = torch.tensor(needed).repeat_interleave(lengths)
        columns = {name: column[needed_tokens] for name, column in columns.items()}
        columns["call"] = torch.repeat_interleave(lengths[needed])
        calls = list(compress(calls, needed))
        together = list(compress(owners, needed)) if config.memory.pack_whole_episodes else None
        batches.append(Minibatch(calls, pack_calls(calls, config.memory, engine, together), columns))
    return batches
