"""MLP projections whose backward pass can leave out the units that CAPO's W would multiply by 0.

A unit's weights are a row of gate and of up, and a column of down, so its weight gradient is a product of its
own. The gradient that flows on to the layers below stays whole.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.model._forwards import for_matmuls
from support.model.loading import decoder_layers

_UNIT_AXES = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}  # of a weight [outputs, inputs]


def swap_projections(model: nn.Module) -> None:
    """Make `limited_to` act on this model's plain projections. An adapter's gradient is small as it is."""
    for layer in decoder_layers(model):
        mlp: Any = layer.mlp
        mlp._kept_units = None
        for name, axis in _UNIT_AXES.items():
            projection = getattr(mlp, name)
            if type(projection) is nn.Linear:
                forward = functools.partial(_project, projection, mlp, axis)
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


def _project(projection: nn.Linear, mlp: Any, axis: int, x: Tensor) -> Tensor:
    y = _Product.apply(for_matmuls(x), for_matmuls(projection.weight), mlp, axis)
    return y if projection.bias is None else y + for_matmuls(projection.bias)


class _Product(torch.autograd.Function):
    """y = x Wᵀ. One forward pass serves every route, so the units are looked up in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mlp: Any, axis: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.mlp = mlp
        ctx.axis = axis
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        x_grad = y_grad @ weight if ctx.needs_input_grad[0] else None
        x = x.flatten(0, -2)  # [N, inputs]
        y_grad = y_grad.flatten(0, -2)  # [N, outputs]
        units = ctx.mlp._kept_units
        if units is None:
            return x_grad, y_grad.T @ x, None, None

        columns = units.expand(len(x), -1)  # on a CPU in bf16, index_select takes three times as long
        if ctx.axis == 0:
            y_grad = y_grad.gather(1, columns)
        else:
            x = x.gather(1, columns)
        weight_grad = torch.zeros_like(weight).index_copy_(ctx.axis, units, y_grad.T @ x)
        return x_grad, weight_grad, None, None
