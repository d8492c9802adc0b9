"""MLP projections whose backward pass can leave out the units that CAPO's W would multiply by 0.

A unit's weights are a row of gate and of up, and a column of down, so its weight gradient is a product of its
own. The gradient that flows on to the layers below stays whole.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nanocapo.engine._products import project, whole_weight_grad
from nanocapo.model import decoder_layers

_UNIT_AXES = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}  # of a weight [outputs, inputs]


def swap_projections(model: nn.Module) -> None:
    """Make `limited_to` act on this model's plain projections. An adapter's gradient is small as it is."""
    for layer in decoder_layers(model):
        mlp: Any = layer.mlp
        mlp._kept_units = None
        for name, axis in _UNIT_AXES.items():
            projection = getattr(mlp, name)
            if type(projection) is nn.Linear:
                weight_grad = functools.partial(_kept_weight_grad, mlp, axis)
                forward = functools.partial(project, projection, weight_grad)
                projection.forward = forward  # type: ignore[method-assign]


@contextlib.contextmanager
def limited_to(model: Any, units: Sequence[list[int]]) -> Iterator[None]:
    """Around a backward pass: of each layer, only these units are sure to get their weight gradients."""
    mlps: list[Any] = [layer.mlp for layer in decoder_layers(model)]
    try:
        for mlp, kept in zip(mlps, units, strict=True):
            mlp._kept_units = torch.tensor(kept, dtype=torch.long, device=model.device)
        yield
    finally:
        for mlp in mlps:
            mlp._kept_units = None


def _kept_weight_grad(mlp: Any, axis: int, y_grad: Tensor, x: Tensor) -> Tensor:
    """y_grad [N, outputs] and x [N, inputs] -> [outputs, inputs].

    One forward pass serves every route, so the units are looked up here, in the backward pass.
    """
    units = mlp._kept_units
    if units is None:
        return whole_weight_grad(y_grad, x)

    weight_grad = x.new_zeros(y_grad.shape[1], x.shape[1])
    columns = units.expand(len(x), -1)  # on a CPU in bf16, index_select takes three times as long
    if axis == 0:
        y_grad = y_grad.gather(1, columns)
    else:
        x = x.gather(1, columns)
    return weight_grad.index_copy_(axis, units, whole_weight_grad(y_grad, x))
