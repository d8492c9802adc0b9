"""A model in training: fp32 weights, sharded under torchrun, and one optimiser step from many packs.

With CAPO, each pack gets one forward pass and two backward passes, whose gradients are kept apart.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from capo import Routing, route
from support import models, ranks
from support.config import Config
from support.models import local, whole
from support.records import ACTION, ARGS


class Learner:
    def __init__(
        self, config: Config, engine: str, routing: Routing | None = None, critic: bool = False
    ) -> None:
        self.config, self.engine, self.routing = config, engine, routing
        # Under LoRA no base weight is trained, so none is ever needed in fp32.
        dtype = models.compute_dtype(config) if config.lora and not critic else torch.float32
        self.model = models.load_model(models.locate(config.model, config), engine, dtype, critic)
        if config.lora and not critic:
            models.add_adapters(self.model, config.lora, config)
        if routing:
            routing.restrict(self.model)
        models.prepare_for_training(self.model, config)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}

        optim = config.optim
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )
        for p in self.parameters.values():  # made now, so that a checkpoint always has the same contents
            step = torch.zeros((), device=p.device)
            self.optimizer.state[p] = {
                "step": step,
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }

    def step(self, pack_losses: Iterable[Sequence[Tensor]], lr: float) -> dict[str, float]:
        """Accumulate, route, clip once, step. Each pack gives one loss, or with CAPO one for each route."""
        metrics = self.accumulate(pack_losses)
        grads = [local(p.grad) for p in self.parameters.values() if p.grad is not None]
        norm = math.sqrt(ranks.total({"square": _dot(grads, grads)})["square"])
        if math.isfinite(norm):  # the same number on every rank, so all of them step or none does
            if norm > self.config.optim.clip:
                torch._foreach_mul_(grads, self.config.optim.clip / norm)
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
            metrics |= {"grad_norm": norm, "nonfinite_steps": 0.0}
        else:
            metrics = {"nonfinite_steps": 1.0}
        self.optimizer.zero_grad()
        return metrics

    def accumulate(self, pack_losses: Iterable[Sequence[Tensor]]) -> dict[str, float]:
        """Leave the gradient of the summed losses of all ranks, routed, in `.grad`."""
        parameters = list(self.parameters.values())
        sums: list[list[Any]] = [[None] * len(parameters) for _ in range(2 if self.routing else 1)]
        for losses in pack_losses:
            # Every rank runs every pass, even with no token on the route: FSDP's collectives must match.
            for index, loss in enumerate(losses):
                for parameter, grad in zip(parameters, sums[index]):
                    parameter.grad = grad
                # FSDP averages over ranks, but our losses already carry the global denominator.
                (loss * ranks.world_size()).backward(retain_graph=index < len(losses) - 1)
                sums[index] = [parameter.grad for parameter in parameters]
            del losses, loss  # or the graph that they hold would live through the next forward pass
        if not self.routing:
            return {}

        action, args = [local(g) for g in sums[ACTION]], [local(g) for g in sums[ARGS]]
        dots = ranks.total(
            {"action": _dot(action, action), "args": _dot(args, args), "both": _dot(action, args)}
        )
        for (name, parameter), action_grad, args_grad, holder in zip(
            self.parameters.items(), action, args, sums[ARGS]
        ):
            route(action_grad, args_grad, self._weight("action", name), self._weight("args", name))
            parameter.grad = holder
        action_norm, args_norm = math.sqrt(dots["action"]), math.sqrt(dots["args"])
        cosine = dots["both"] / (action_norm * args_norm) if action_norm * args_norm else 0.0
        return {"grad_norm_action": action_norm, "grad_norm_args": args_norm, "route_cosine": cosine}

    def _weight(self, route_name: str, name: str) -> Tensor:
        """W for this rank's rows of a parameter. FSDP deals rows out as `torch.chunk` does."""
        weight = self.routing.weight(route_name, name)  # type: ignore[union-attr]
        assert weight is not None
        if weight.ndim and len(weight) > 1:
            rows = math.ceil(len(weight) / ranks.world_size())
            weight = weight[rows * ranks.rank() : rows * (ranks.rank() + 1)]
        return weight.to(self.model.device)

    @torch.no_grad()
    def copy_to(self, model: Any) -> None:
        """Refresh an unsharded copy, one tensor at a time."""
        for name, parameter in self.parameters.items():
            model.get_parameter(name).copy_(whole(parameter))

    def gather_weights(self) -> dict[str, Tensor]:
        """The trained weights, on the main rank's CPU."""
        gathered = ((name, whole(parameter.detach())) for name, parameter in self.parameters.items())
        return {name: weight.cpu() for name, weight in gathered if ranks.is_main()}

    def state(self) -> dict[str, Any]:
        """The tensors that a checkpoint saves, and loads into in place."""
        return {
            name: {"weight": p.detach(), **self.optimizer.state[p]} for name, p in self.parameters.items()
        }


def _dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    return torch.stack([a.flatten() @ b.flatten() for a, b in zip(left, right)]).double().sum().item()
