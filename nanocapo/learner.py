"""A model in training: fp32 weights, sharded under torchrun, with its optimiser."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nanocapo import distributed
from nanocapo import model as loading
from nanocapo.capo import RouteGradients, Routing
from nanocapo.config import Config
from nanocapo.engine import _unit_gradients
from nanocapo.engine._shards import trained_parameters


class Learner:
    def __init__(
        self, config: Config, engine: str, routing: Routing | None = None, critic: bool = False
    ) -> None:
        self.config = config
        self.engine = engine
        self.routing = routing
        lora = None if critic else config.lora
        # Under LoRA no base weight is trained, so none is ever needed in fp32.
        dtype = loading.compute_dtype(config) if lora else torch.float32
        self.model = loading.load_model(loading._locate_for_training(config), engine, dtype, critic)
        if lora:
            loading.add_adapters(self.model, lora, config)
        if routing:
            routing.restrict(self.model)
        if routing and routing.units and config.capo.measure_every > 1:
            _unit_gradients.swap_projections(self.model)
        loading.prepare_for_training(self.model, config)
        self.parameters = trained_parameters(self.model)

        optim = config.optim
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), betas=optim.betas, weight_decay=optim.weight_decay, fused=True
        )
        for parameter in self.parameters.values():  # made now, so that every checkpoint has the same contents
            self.optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def clip_and_step(self, lr: float) -> dict[str, float]:
        """Apply the gradient in `.grad`, unless it is not finite, and clear it."""
        norm_tensor = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.config.optim.clip)
        norm = loading.whole(norm_tensor).item()
        if math.isfinite(norm):  # the same number on every rank, so all of them step or none does
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
            metrics = {"grad_norm": norm, "nonfinite_steps": 0.0}
        else:
            metrics = {"nonfinite_steps": 1.0}
        self.optimizer.zero_grad()
        return metrics

    def step(self, pack_losses: Iterable[Sequence[Tensor]], lr: float) -> dict[str, float]:
        """Backward and optimiser in one call, for the critic or a loop of your own. See `train.learn`."""
        metrics = self.accumulate(pack_losses)
        return metrics | self.clip_and_step(lr)

    def accumulate(self, pack_losses: Iterable[Sequence[Tensor]]) -> dict[str, float]:
        """Leave the gradient of all ranks in `.grad`. A pack gives one loss, or with CAPO one a route."""
        routed = RouteGradients(self.model, self.routing) if self.routing else None
        for route_losses in pack_losses:
            route_losses = [
                loss * distributed.world_size() for loss in route_losses
            ]  # FSDP averages over ranks
            if routed:
                routed.backward(route_losses)
            else:
                route_losses[0].backward()
        return routed.combine() if routed else {}

    @torch.no_grad()
    def copy_to(self, model: Any) -> None:
        """A collective: refresh an unsharded copy, one tensor at a time."""
        for name, parameter in self.parameters.items():
            model.get_parameter(name).copy_(loading.whole(parameter))

    def gather_weights(self) -> dict[str, Tensor]:
        """A collective: the trained weights, on the main rank's CPU."""
        weights = {}
        for name, parameter in self.parameters.items():
            weight = loading.whole(parameter.detach())
            if distributed.is_main():
                weights[name] = weight.cpu()
        return weights

    def state(self) -> dict[str, Any]:
        """The tensors that a checkpoint saves, and loads into in place."""
        state = {}
        for name, parameter in self.parameters.items():
            state[name] = {"weight": parameter.detach(), **self.optimizer.state[parameter]}
        return state
