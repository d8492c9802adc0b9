"""CAPO, from the Harness-RL paper (arXiv 2608.29641): the tokens that choose an action, and those that fill
it in, each move their own share of the parameters.

(1) label    a sampled token is on the `action` route if it spells an action's name, and else on `args`
(2) split    L = L_action + L_args, where each is the ordinary loss summed over one route's tokens
             (by default; `capo.denominator: route` makes each a mean over its own tokens)
(3) route    g = W_action * grad(L_action) + W_args * grad(L_args)

The optimiser gets g in place of grad(L), which it equals where W = 1. W has an entry for each parameter, so
the two gradients are needed apart: one forward pass, and a backward pass for each route. No activation is
masked. With gradients [2, 4, 6, 8] and [1, 1, 1, 1], and W [1, 1, 0, 0] and [0, 1, 1, 0], g is [2, 5, 1, 0].

A probe finds W from successful episodes before a stage's first step, and W then stays fixed. By `capo.mode`:

    units    W is 1 on the MLP units that are most active where a route's tokens are predicted, and else 0;
             the routes' units may overlap; attention, norms and embeddings are frozen. Under LoRA, the
             factor with no axis of units gets every route's gradient
    random   the same, on units drawn by lot: the control
    layers   W is one number near 1 for each layer and route

Start at `RouteGradients`. As a command, this probes recorded episodes and writes a routing file.
"""

import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from nanocapo import flags

if __name__ == "__main__":
    flags.capo()  # answers --help before the slow imports

import torch
from torch import Tensor, nn

from nanocapo.attention import KVPool
from nanocapo.config import Capo, Config, load_stages
from nanocapo.distributed import all_dot, local, local_rows, trained_parameters
from nanocapo.errors import UserError, run_command, warn
from nanocapo.model import decoder_layers, fingerprint
from nanocapo.plugins import load_plug
from nanocapo.records import ACTION, ARGS, Action, Call, Episode, read_episodes
from nanocapo.runtime import LocalModel
from nanocapo.storage import read_json, write_json
from nanocapo.tree import Pack, Run, model_inputs, pack_calls, token_logprobs

SIGNAL_WEIGHTS = (0.35, 0.35, 0.30)  # `layers`: separation, gradient, damping
DAMPING = 0.9


def label_routes(token_spans: Sequence[tuple[int, int]], actions: Sequence[Action]) -> list[int]:
    """Equation 1, from each token's characters. In <search>Oz</search>, only the two `search` are ACTION."""
    in_a_name: set[int] = set()
    for action in actions:
        for start, end in action.spans:
            in_a_name.update(range(start, end))
    routes = []
    for start, end in token_spans:
        is_args = in_a_name.isdisjoint(range(start, end))
        routes.append(ARGS if is_args else ACTION)
    return routes


# The routed gradient.


class RouteGradients:
    """Equations 2 and 3, for one optimiser step: call `backward` for each pack, and then `combine`.

    With no routing there is one route, and g is the plain gradient.
    """

    def __init__(self, model: nn.Module, routing: "Routing | None") -> None:
        self.routing = routing
        self.routes = routing.routes if routing else ["all"]
        self.parameters = trained_parameters(model)
        # For each route, parameter name -> its gradient, summed over the packs so far.
        self.sums: list[dict[str, Tensor]] = [{} for _ in self.routes]

    def split(self, terms: Tensor, token_routes: Tensor) -> list[Tensor]:
        """Equation 2: each route's loss, from each token's term and route [T]."""
        if not self.routing:
            return [terms.sum()]
        return [terms[token_routes == number].sum() for number in range(len(self.routes))]

    def backward(self, route_losses: Sequence[Tensor]) -> None:
        """A backward pass for each route, through the graph of one forward pass.

        A route with no token in this pack still gets its pass: every rank must run the same collectives.
        """
        for sums, loss in zip(self.sums, route_losses, strict=True):
            for name, parameter in self.parameters.items():
                parameter.grad = sums.get(name)  # autograd adds to whatever it finds here
            loss.backward(retain_graph=sums is not self.sums[-1])
            for name, parameter in self.parameters.items():
                if parameter.grad is not None:
                    sums[name] = parameter.grad

    def combine(self, measure: bool = True) -> dict[str, float]:
        """Equation 3: leave g in each parameter's `.grad`. With `measure`, it gives the routes' metrics."""
        if not self.routing:
            return {}
        metrics = {}
        if measure:
            norms = [math.sqrt(all_dot(sums, sums)) for sums in self.sums]
            dot = all_dot(self.sums[ACTION], self.sums[ARGS])
            # A cosine below 0 is the conflict that CAPO is for: a step for one route undoes the other's.
            metrics["route_cosine"] = dot / (norms[ACTION] * norms[ARGS]) if dot else 0.0
            metrics |= {f"grad_norm_{route}": norm for route, norm in zip(self.routes, norms)}

        for route, sums in zip(self.routes, self.sums):
            for name, gradient in list(sums.items()):
                weight = self.routing.weight(route, name)
                if weight is None:
                    del sums[name]
                else:  # W x gradient; under FSDP, a rank holds only some rows
                    local(gradient).mul_(local_rows(weight).to(gradient.device))
            if norm := metrics.get(f"grad_norm_{route}"):
                metrics[f"grad_kept_{route}"] = math.sqrt(all_dot(sums, sums)) / norm

        for name, parameter in self.parameters.items():  # the sum over routes, in the first one's memory
            parts = [sums[name] for sums in self.sums if name in sums]
            parameter.grad = functools.reduce(Tensor.add_, parts) if parts else None
        return metrics


# W.


@dataclass
class Routing:
    """W, fixed for a stage. Either `units` or `weights` is set."""

    mode: str
    model: str
    fingerprint: str  # of the weights that were probed
    width: int | list[int]  # MLP units a layer, or in each layer
    units: dict[str, list[list[int]]] | None = None  # route -> layer -> the units where W is 1
    weights: dict[str, list[float]] | None = None  # route -> layer -> W

    @property
    def routes(self) -> list[str]:
        """Their names, by number. `capo.routes` may add more to ARGS and ACTION."""
        names = ["args", "action", *(self.units or self.weights or {})]
        return list(dict.fromkeys(names))

    def weight(self, route: str, name: str) -> Tensor | None:
        """W for a parameter, in a shape that broadcasts over it. None if no route may move it."""
        layer = re.search(r"\.(\d+)\.", name)
        if self.weights:  # the embeddings and the head keep 1
            return torch.tensor(self.weights[route][int(layer[1])] if layer else 1.0)

        in_mlp = re.search(r"\.mlp\.(gate|up|down)_proj\.(weight|bias|lora_A|lora_B)", name)
        if not (self.units and layer and in_mlp):
            return None
        mask = torch.zeros(self.width[int(layer[1])] if isinstance(self.width, list) else self.width)
        mask[self.units[route][int(layer[1])]] = 1
        # A unit is a row of gate and of up [units, hidden], and a column of down [hidden, units].
        match in_mlp.groups():
            case ("gate" | "up", "weight" | "lora_B"):
                return mask[:, None]
            case ("gate" | "up", "bias"):
                return mask
            case ("down", "weight" | "lora_A"):
                return mask[None, :]
            case ("down", "bias"):
                return None
            case _:  # LoRA's other factor has no axis of units, so all routes share it
                return torch.tensor(1.0)

    def restrict(self, model: nn.Module) -> None:
        """Freeze what no route may move: with `units`, all but the MLPs. It then needs no optimiser state."""
        for name, parameter in model.named_parameters():
            weights: list[Any] = [self.weight(route, name) for route in self.routes]
            if weights[0] is None:
                parameter.requires_grad_(False)
            elif self.units and "down_proj.lora_A" in name:  # B A must be zero outside the chosen units
                parameter.data *= torch.stack(weights).amax(0).to(parameter.device)

    def save(self, path: Path | str) -> None:
        write_json(Path(path), asdict(self), indent=None)


def load_routing(path: Path | str, model: Any, settings: Capo) -> Routing:
    try:
        routing = Routing(**read_json(Path(path)))
    except TypeError:
        raise UserError(f"{path} is not a routing file; write one with capo.py") from None
    if routing.fingerprint != fingerprint(model):
        raise UserError(f"{path} was probed on other weights ({routing.model}); probe this model instead")
    if routing.mode != settings.mode:
        raise UserError(f"{path} holds {routing.mode} routing; set capo.mode={routing.mode}")
    if routing.routes != settings.routes:
        raise UserError(f"{path} has the routes {routing.routes}; set capo.routes to those")
    return routing


# The probe.


def probe(model: Any, engine: str, episodes: Sequence[Episode], config: Config) -> Routing:
    """Find W from successful episodes, on an unsharded model. `capo.rule` replaces a mode's own rule."""
    settings = config.capo
    rule: Callable[..., Tensor] = _RULES[settings.mode]
    if settings.rule:
        rule = load_plug(settings.rule, "capo.rule", {}, takes=4)
    calls = [] if settings.mode == "random" else _successful_calls(episodes, settings)
    scores = rule(model, engine, calls, config)

    routing = Routing(settings.mode, config.model, fingerprint(model), width=0)
    shape = [len(settings.routes), len(decoder_layers(model))]
    if settings.by_units:
        widths = [projection.in_features for projection in down_projections(model)]
        routing.width = widths if len(set(widths)) > 1 else widths[0]
        shape.append(max(widths))  # a narrower layer's scores are padded
    if list(scores.shape) != shape:
        raise UserError(f"capo.rule gave scores of shape {list(scores.shape)}; {settings.mode} needs {shape}")

    if settings.mode == "layers":
        routing.weights = dict(zip(settings.routes, scores.tolist()))
    else:  # each route keeps its best share of each layer; a unit may be in several routes' sets, or in none
        routing.units = {route: [] for route in settings.routes}
        for route, by_layer in zip(settings.routes, scores):
            for of_layer, width in zip(by_layer, widths):
                count = max(round(settings.keep * width), 1)
                best = of_layer[:width].topk(count).indices
                routing.units[route].append(sorted(best.tolist()))
    return routing


def successful(episodes: Sequence[Episode], settings: Capo) -> list[Episode]:
    good = []
    for episode in episodes:
        if episode.trained_calls and episode.reward is not None and episode.reward > settings.probe_reward:
            good.append(episode)
    return good


def _successful_calls(episodes: Sequence[Episode], settings: Capo) -> list[Call]:
    good = successful(episodes, settings)
    if len(good) < settings.probe_min_episodes:
        raise UserError(
            f"CAPO needs {settings.probe_min_episodes} episodes with reward above {settings.probe_reward} to "
            f"probe, and has {len(good)} of {len(episodes)}; raise capo.probe_rollouts or add a warm start"
        )
    # Every question's first success comes before any question's second, and so for each set of roles.
    alike = defaultdict(list)
    for episode in good:
        alike[episode.question, episode.trained_roles].append(episode)
    interleaved = filter(None, chain(*zip_longest(*alike.values())))

    calls: list[Call] = []
    unread = set().union(*(episode.trained_roles for episode in episodes))
    for number, episode in enumerate(interleaved):
        if number < settings.probe_max_episodes or episode.trained_roles & unread:
            calls += episode.trained_calls
            unread -= episode.trained_roles
    for role in sorted(unread):
        warn(f"CAPO's probe has no successful episode with the role {role}; raise capo.probe_rollouts")
    for number, name in enumerate(settings.routes):
        if not any(number in call.routes for call in calls):
            raise UserError(
                f"the probed episodes hold no {name}; add a warm start or tools, or set capo.mode=off"
            )
    return calls


def route_masks(calls: Sequence[Call], routes: int, device: torch.device) -> Tensor:
    """[routes, T]: 1 where a sampled token is on the route."""
    labels = torch.tensor([route for call in calls for route in call.routes], device=device)  # [T]
    return nn.functional.one_hot(labels, routes).T.float()


@contextlib.contextmanager
def after_each(modules: Sequence[nn.Module], hook: Callable[[int, Tensor, Tensor], Any]) -> Iterator[None]:
    """Call `hook(index, input, output)` after each module. It may change the output in place."""

    def call(index: int, _: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        hook(index, inputs[0], output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as hooks:
        for index, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(functools.partial(call, index)))
        yield


def down_projections(model: Any) -> list[Any]:
    """The last matrix of each layer's MLP. Its input is the units' activations."""
    projections = []
    for layer in decoder_layers(model):
        mlp: Any = getattr(layer, "mlp", None)
        if not all(hasattr(mlp, name) for name in ("gate_proj", "up_proj", "down_proj")):
            raise UserError("CAPO units need MLPs with gate, up and down projections; set capo.mode=layers")
        projections.append(mlp.down_proj)
    return projections


@torch.no_grad()
def unit_scores(model: Any, engine: str, calls: Sequence[Call], config: Config) -> Tensor:
    """[routes, layers, units]: each unit's mean positive activation where a route's tokens are predicted."""
    projections = down_projections(model)
    routes = len(config.capo.routes)
    units = max(projection.in_features for projection in projections)
    sums = torch.zeros(routes, len(projections), units, device=model.device)

    def add_activations(layer: int, inputs: Tensor, _: Tensor) -> None:  # the loop below sets pack and masks
        activations = inputs[0, pack.predictors].float()  # [T, units]
        sums[:, layer, : inputs.shape[-1]] += masks @ activations.clamp(min=0)

    with after_each(projections, add_activations):
        for pack in pack_calls(calls, config.memory, engine):
            members = [calls[index] for index in pack.members]
            masks = route_masks(members, routes, model.device)
            token_logprobs(model, pack, engine)
    tokens = route_masks(calls, routes, model.device).sum(1)
    return (sums / tokens[:, None, None]).cpu()


def _random_scores(model: Any, engine: str, calls: Sequence[Call], config: Config) -> Tensor:
    projections = down_projections(model)
    units = max(projection.in_features for projection in projections)
    generator = torch.Generator().manual_seed(config.seed)
    return torch.rand(len(config.capo.routes), len(projections), units, generator=generator)


# The `layers` rule, from the paper's released code. A first reading can stop here.


def _probed_layer_weights(model: Any, engine: str, calls: Sequence[Call], config: Config) -> Tensor:
    routes = len(config.capo.routes)
    tokens = route_masks(calls, routes, torch.device("cpu")).sum(1)
    signals = layer_signals(model, engine, calls, routes)
    return layer_weights(signals, tokens / tokens.sum(), config.capo.strength)


def layer_weights(signals: Tensor, token_share: Tensor, strength: float) -> Tensor:
    """[routes, layers]: W is above 1 where a layer matters more to a route than to the mean token.

    A layer's largest residual is scaled to 1, so of two routes the rarer always gets 1 +- strength.
    """
    weighted = torch.tensor(SIGNAL_WEIGHTS)[:, None, None] * _min_max(signals)  # [3, routes, layers]
    score = _min_max(weighted.sum(0))  # [routes, layers]
    mean_score = token_share @ score  # [layers]
    residual = score - mean_score
    largest = residual.abs().amax(0)
    direction = torch.where(largest > 1e-6, residual / largest, 0.0)  # a tie is not a direction
    return 1 + strength * direction


def _min_max(x: Tensor) -> Tensor:
    low, high = x.aminmax(dim=-1, keepdim=True)
    return (x - low) / (high - low).clamp(min=1e-12)


def layer_signals(model: Any, engine: str, calls: Sequence[Call], routes: int = 2) -> Tensor:
    """[3, routes, layers]: three measures of how much a layer's output matters to a route.

    separation   how far its mean on the route lies from its mean on the others
    gradient     the norm of the route's NLL gradient there
    damping      how much the route's NLL changes when it is scaled by DAMPING
    """
    # Calls go one at a time: on a shared node, one call's damping and gradient would leak into another's.
    by_call = [_call_signals(model, engine, call, routes) for call in calls]
    states, gradient, change = (torch.stack(signal).sum(0).cpu() for signal in zip(*by_call))
    counts = torch.tensor([[sum(route in call.routes for call in calls)] for route in range(routes)])
    means = states / counts[..., None]  # [routes, layers, hidden], over the calls that have the route
    distances = (means[:, None] - means[None]).norm(dim=-1)  # [routes, routes, layers]
    separation = distances.sum(1) / (routes - 1) / means.shape[-1] ** 0.5
    return torch.stack([separation, gradient / counts, change / counts])


def _call_signals(model: Any, engine: str, call: Call, routes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Means over a route's tokens: of layer outputs [routes, layers, hidden], gradient norms, NLL change."""
    layers = list(decoder_layers(model))
    pack = Pack()
    pack.add(0, replace(call, sampled_ids=[*call.sampled_ids, 0]))  # so that the last token has a state too
    masks = nn.functional.pad(route_masks([call], routes, model.device), (0, 1))
    masks /= masks.sum(1, keepdim=True).clamp(min=1)
    outputs = []

    def record(_: int, __: Tensor, output: Tensor) -> None:
        outputs.append(output.requires_grad_())  # the weights are frozen, so the graph starts here

    def damp(_: int, __: Tensor, output: Tensor) -> None:  # the loop below sets mask
        factor = torch.where(mask > 0, DAMPING, 1.0).to(output.dtype)
        output[0, -len(mask) :] *= factor[:, None]

    with after_each(layers, record):
        logprobs, _ = token_logprobs(model, pack, engine)
    own_positions = pack.predictors[1:]
    states = [masks[:, :-1] @ output.detach()[0, own_positions].float() for output in outputs]

    rescore = _rescorer(model, engine, pack)
    undamped = rescore()
    gradient = torch.zeros(routes, len(layers), device=model.device)
    change = torch.zeros_like(gradient)
    for number, mask in enumerate(masks):
        if not mask.any():
            continue
        output_gradients = torch.autograd.grad(-logprobs @ mask, outputs, retain_graph=True)
        for index, layer in enumerate(layers):
            at_predictors = output_gradients[index][0, pack.predictors].float()
            gradient[number, index] = at_predictors.norm(dim=-1) @ mask
            with after_each([layer], damp):
                change[number, index] = (rescore() - undamped) @ mask
    return torch.stack(states, dim=1), gradient, change.abs()


@torch.no_grad()
def _rescorer(model: Any, engine: str, pack: Pack) -> Callable[[], Tensor]:
    """A function that gives one call's NLL [T] afresh. Damping cannot reach the prompt, so that is cached."""
    if engine == "hf":
        return torch.no_grad()(lambda: -token_logprobs(model, pack, engine)[0])
    [run] = pack.runs
    targets = torch.tensor(pack.targets, device=model.device)
    pool = KVPool(len(run.path))
    model(**model_inputs([run], model.device, pool), logits_to_keep=1)
    reply = model_inputs([Run(run.tokens[-len(targets) :], run.path)], model.device, pool)

    @torch.no_grad()
    def nll() -> Tensor:
        logits = model(**reply).logits[0].float()
        return nn.functional.cross_entropy(logits, targets, reduction="none")

    return nll


_RULES = {"units": unit_scores, "random": _random_scores, "layers": _probed_layer_weights}


def main() -> None:
    args = flags.capo()

    stages = load_stages(args.config, args.overrides)
    names = [name for name in stages if stages[name].capo.mode != "off" and args.stage in (None, name)]
    if not names:
        raise UserError("no such stage has CAPO on; set capo.mode=units, layers or random")
    config = stages[names[-1]]
    episodes = read_episodes(args.episodes)
    policy = LocalModel(config.model, config)
    policy.chat.check(episodes, args.episodes)
    probe(policy.model, policy.engine, episodes, config).save(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    run_command(main)
