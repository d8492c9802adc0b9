"""CAPO: which tokens are the action, which parameters each route may move, and the routed gradient.

    g = W_action * grad(L_action) + W_args * grad(L_args)

W is per parameter, so the two gradients are needed apart: masking the gradient of their sum is not the same.
As a command, this probes recorded episodes and writes a routing file. To try another W, start at `probe`.
"""

import argparse
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sampler import new_pool
from support import formats, models, ranks
from support.config import Capo, Config
from support.errors import UserError, run_command
from support.records import ACTION, ARGS, ROUTES, Action, Call, Episode, read_episodes
from support.stages import load_stages
from support.storage import read_json, write_json
from tree import Layout, Pack, Run, pack_calls, token_logprobs

SIGNAL_WEIGHTS = (0.35, 0.35, 0.30)  # `layers`: separation, gradient, damping
DAMPING = 0.9


def label_routes(token_spans: Sequence[tuple[int, int]], actions: Sequence[Action]) -> list[int]:
    """ACTION for a token whose characters overlap an action's name; ARGS for all else, syntax included."""
    in_name = [0] * max((end for _, end in token_spans), default=0)
    for action in actions:
        for start, end in action.spans:
            in_name[start:end] = [1] * (end - start)
    before = [0, *accumulate(in_name)]
    return [ACTION if before[end] > before[start] else ARGS for start, end in token_spans]


def route(action_grad: Tensor, args_grad: Tensor, action_weight: Tensor, args_weight: Tensor) -> Tensor:
    """The equation above. It reuses the memory of `args_grad`."""
    return args_grad.mul_(args_weight).addcmul_(action_grad, action_weight)


@dataclass
class Routing:
    """W, fixed for a stage. Either `units` or `weights` is set."""

    mode: str
    model: str
    fingerprint: str
    width: int  # MLP units a layer
    units: dict[str, list[list[int]]] | None = None  # route -> layer -> its partition
    weights: dict[str, list[float]] | None = None  # route -> layer -> W

    def weight(self, route: str, name: str) -> Tensor | None:
        """W for a parameter, in a shape that broadcasts over it. None if neither route may move it."""
        found = re.search(r"\.(\d+)\.", name)
        if self.weights:
            return torch.tensor(self.weights[route][int(found[1])] if found else 1.0)
        part = re.search(r"\.mlp\.(gate|up|down)_proj\.(weight|bias|lora_A|lora_B)", name)
        if not (self.units and found and part) or part.groups() == ("down", "bias"):
            return None
        mask = torch.zeros(self.width)
        mask[self.units[route][int(found[1])]] = 1
        if part[1] == "down":  # a unit is a column of down [hidden, units], or of its LoRA A
            return torch.tensor(1.0) if part[2] == "lora_B" else mask[None, :]
        # ... and a row of gate and up [units, hidden], or of their LoRA B.
        return torch.tensor(1.0) if part[2] == "lora_A" else mask if part[2] == "bias" else mask[:, None]

    def restrict(self, model: nn.Module) -> None:
        """Freeze what no route may move. It then needs no gradient and no optimiser state."""
        for name, parameter in model.named_parameters():
            action, args = self.weight("action", name), self.weight("args", name)
            if action is None or args is None:
                parameter.requires_grad_(False)
            elif self.units and "down_proj.lora_A" in name:  # B A must be zero outside the partitions
                parameter.data *= torch.maximum(action, args)

    def save(self, path: Path) -> None:
        write_json(path, asdict(self), indent=None, format=formats.ROUTING)


def load_routing(path: Path, model: Any, mode: str) -> Routing:
    try:
        routing = Routing(**read_json(path, formats.ROUTING))
    except TypeError:
        raise UserError(f"{path} is not a routing file; write one with capo.py") from None
    if routing.fingerprint != models.fingerprint(model):
        raise UserError(f"{path} was probed on other weights ({routing.model}); probe this model instead")
    if routing.mode != mode:
        raise UserError(f"{path} holds {routing.mode} routing; set capo.mode={routing.mode}")
    return routing


def probe(model: Any, engine: str, episodes: Sequence[Episode], config: Config) -> Routing:
    """Find W from successful episodes, on an unsharded model."""
    settings = config.capo
    routing = Routing(settings.mode, config.model, models.fingerprint(model), width=0)
    if settings.mode == "layers":
        calls = _successful_calls(episodes, config)
        tokens = torch.tensor([route for call in calls for route in call.routes]).bincount()
        weights = layer_weights(layer_signals(model, engine, calls), tokens / tokens.sum(), settings.strength)
        routing.weights = {name: weights[route].tolist() for name, route in ROUTES.items()}
        return routing

    projections = _down_projections(model)
    routing.width = projections[0].in_features
    if settings.mode == "units":
        scores = unit_scores(model, engine, _successful_calls(episodes, config), config)
    else:
        generator = torch.Generator().manual_seed(config.seed)
        scores = torch.rand(2, len(projections), routing.width, generator=generator)
    top = scores.topk(max(round(settings.keep * routing.width), 1)).indices.sort().values
    routing.units = {name: top[route].tolist() for name, route in ROUTES.items()}
    return routing


def successful(episodes: Sequence[Episode], settings: Capo) -> list[Episode]:
    scored = [episode for episode in episodes if episode.reward is not None and episode.trained_calls]
    return [episode for episode in scored if (episode.reward or 0.0) > settings.probe_reward]


def _successful_calls(episodes: Sequence[Episode], config: Config) -> list[Call]:
    settings = config.capo
    good = successful(episodes, settings)
    if len(good) < settings.probe_min_episodes:
        raise UserError(
            f"CAPO needs {settings.probe_min_episodes} episodes with reward above {settings.probe_reward} to "
            f"probe, and has {len(good)} of {len(episodes)}; raise capo.probe_rollouts or add a warm start"
        )
    calls = [call for episode in good[: settings.probe_max_episodes] for call in episode.trained_calls]
    if {route for call in calls for route in call.routes} != {ACTION, ARGS}:
        raise UserError(
            "the probed episodes hold no action; use a harness with tools or tags, or capo.mode=off"
        )
    return calls


def _down_projections(model: Any) -> list[Any]:
    mlps: list[Any] = [getattr(layer, "mlp", None) for layer in models.decoder_layers(model)]
    if not all(hasattr(mlp, name) for mlp in mlps for name in ("gate_proj", "up_proj", "down_proj")):
        raise UserError("CAPO units need MLPs with gate, up and down projections; set capo.mode=layers")
    return [mlp.down_proj for mlp in mlps]


@contextlib.contextmanager
def _hooked(
    modules: Sequence[nn.Module], hook: Callable[[int, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `hook(index, input, output)` after each module. A result replaces the output."""

    def adapt(index: int) -> Callable[..., Any]:
        def call(_: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
            if not isinstance(output, tuple):
                return hook(index, inputs[0], output)
            changed = hook(index, inputs[0], output[0])
            return None if changed is None else (changed, *output[1:])

        return call

    with contextlib.ExitStack() as hooks:
        for index, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(adapt(index)))
        yield


def _route_masks(calls: Sequence[Call], device: torch.device) -> Tensor:
    """[2, T]: 1 where a sampled token is on the route."""
    routes = torch.tensor([route for call in calls for route in call.routes], device=device)
    return nn.functional.one_hot(routes, 2).T.float()


@torch.no_grad()
def unit_scores(model: Any, engine: str, calls: Sequence[Call], config: Config) -> Tensor:
    """[2, layers, units]: each unit's mean positive activation where a route's tokens are predicted."""
    projections = _down_projections(model)
    sums = torch.zeros(2, len(projections), projections[0].in_features, device=model.device)

    def add(layer: int, units: Tensor, _: Tensor) -> None:
        sums[:, layer] += masks @ units[0, pack.predictors].float().clamp(min=0)

    with _hooked(projections, add):
        for pack in pack_calls(calls, config.memory, engine):
            masks = _route_masks([calls[i] for i in pack.members], model.device)
            token_logprobs(model, pack, engine)
    return (sums / _route_masks(calls, model.device).sum(1)[:, None, None]).cpu()


def layer_signals(model: Any, engine: str, calls: Sequence[Call]) -> Tensor:
    """[3, 2, layers]: separation, gradient and damping, for each route.

    Calls go one at a time: on a shared node, one call's damping and gradient would leak into another's.
    """
    states, gradient, change = (
        sum(parts) for parts in zip(*(_call_signals(model, engine, c) for c in calls))
    )
    count = _route_masks(calls, model.device).sum(1)[:, None]  # [2, 1]
    means = states / count[..., None]  # [2, layers, hidden]
    separation = (means[ACTION] - means[ARGS]).norm(dim=-1) / means.shape[-1] ** 0.5
    return torch.stack([separation.expand(2, -1), gradient / count, (change / count).abs()]).cpu()


def _call_signals(model: Any, engine: str, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Per route, sums of layer outputs [2, layers, hidden], gradient norms and NLL changes [2, layers]."""
    layers, pack = list(models.decoder_layers(model)), Pack()
    pack.add(0, call)
    masks, outputs = _route_masks([call], model.device), []

    def record(_: int, __: Tensor, output: Tensor) -> Tensor:
        outputs.append(output if output.requires_grad else output.detach().requires_grad_())
        return outputs[-1]

    def damp(_: int, __: Tensor, output: Tensor) -> Tensor:
        output[0, -len(mask) :] *= torch.where(mask > 0, DAMPING, 1.0)[:, None].to(output.dtype)
        return output

    with _hooked(layers, record):
        nll = -token_logprobs(model, pack, engine)[0]
    rescore = _rescorer(model, engine, pack)
    undamped = rescore()
    gradient, change = torch.zeros(2, 2, len(layers), device=model.device)
    for route, mask in enumerate(masks):
        grads = torch.autograd.grad(nll @ mask, outputs, retain_graph=True)
        for index, layer in enumerate(layers if mask.any() else []):
            gradient[route, index] = grads[index][0, pack.predictors].float().norm(dim=-1) @ mask
            with _hooked([layer], damp):
                change[route, index] = (rescore() - undamped) @ mask
    states = torch.stack([masks @ output.detach()[0, pack.predictors].float() for output in outputs], dim=1)
    return states, gradient, change


@torch.no_grad()
def _rescorer(model: Any, engine: str, pack: Pack) -> Callable[[], Tensor]:
    """A function that gives one call's NLL [T] afresh. Damping cannot reach the prompt, so that is cached."""
    if engine == "hf":
        return torch.no_grad()(lambda: -token_logprobs(model, pack, engine)[0])
    (run,), targets = pack.runs, torch.tensor(pack.targets, device=model.device)
    pool = new_pool(model, len(run.path))
    model(**Layout([run], model.device, pool).inputs(), use_cache=False, logits_to_keep=1)
    reply = Layout([Run(run.tokens[-len(targets) :], run.path)], model.device, pool)

    @torch.no_grad()
    def nll() -> Tensor:
        logits = model(**reply.inputs(), use_cache=False).logits[0].float()
        return nn.functional.cross_entropy(logits, targets, reduction="none")

    return nll


def layer_weights(signals: Tensor, token_share: Tensor, strength: float) -> Tensor:
    """[2, layers]: W = 1 + strength x residual, from signals [3, 2, layers] and token shares [2]."""

    def min_max(x: Tensor) -> Tensor:
        low, high = x.aminmax(dim=-1, keepdim=True)
        return (x - low) / (high - low).clamp(min=1e-12)

    score = min_max((torch.tensor(SIGNAL_WEIGHTS)[:, None, None] * min_max(signals)).sum(0))
    residual = score - token_share @ score
    largest = residual.abs().amax(0)
    return 1 + strength * torch.where(largest > 1e-6, residual / largest, 0.0)  # a tie is not a direction


def main() -> None:
    parser = argparse.ArgumentParser(description="Probe recorded episodes and write a CAPO routing file.")
    parser.add_argument("--config", required=True)
    parser.add_argument("--episodes", type=Path, required=True, help="a stage's episodes folder")
    parser.add_argument("--out", type=Path, required=True, help="the file to write, for capo.file")
    parser.add_argument(
        "--stage", help="probe this stage's starting weights (default: the last with CAPO on)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    args = parser.parse_intermixed_args()

    stages = {n: c for n, c in load_stages(args.config, args.overrides).items() if c.capo.mode != "off"}
    config = stages.get(args.stage or next(reversed(stages), ""))
    if config is None:
        raise UserError("no such stage has CAPO on; set capo.mode=units, layers or random")
    episodes, path = read_episodes(args.episodes), models.locate(config.model, config)
    engine, _ = models.choose_engine(path, config.engine)
    model = models.load_model(path, engine, models.compute_dtype(config)).requires_grad_(False)
    models.load_chat(path, config).check(episodes, args.episodes)
    probe(model.to(ranks.pick_device(config.device)), engine, episodes, config).save(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    run_command(main)
