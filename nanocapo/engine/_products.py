"""A linear layer's three matrix products in training, each by the faster library.

torch multiplies fp32 matrices with MKL, which on an AMD CPU with AVX-512 takes twice as long as oneDNN.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanocapo.engine._customised import is_rewritten
from nanocapo.engine._forwards import Forwards, for_matmuls

_SMALLEST = 2**16  # weights of a layer; below this, copying to oneDNN's tensors and back costs the gain

WeightGrad = Callable[[Tensor, Tensor], Tensor]


def linear_forwards(model: nn.Module) -> Forwards:
    """For the plain linear layers that oneDNN multiplies faster."""
    forwards: Forwards = {}
    for module in model.modules():
        if type(module) is not nn.Linear or is_rewritten(module):
            continue
        if _suits_onednn(module.weight, module.out_features):
            forwards[module] = functools.partial(project, module, whole_weight_grad)
    return forwards


def project(layer: nn.Linear, weight_grad: WeightGrad, x: Tensor) -> Tensor:
    """`layer(x)`, whose backward pass gets the weight's gradient from `weight_grad(y_grad, x)`."""
    y = _Product.apply(for_matmuls(x), for_matmuls(layer.weight), weight_grad)
    return y if layer.bias is None else y + for_matmuls(layer.bias)


def whole_weight_grad(y_grad: Tensor, x: Tensor) -> Tensor:
    """y_grad [N, outputs] and x [N, inputs] -> [outputs, inputs]."""
    return _onednn_weight_grad(y_grad, x) if _suits_onednn(x, y_grad.shape[1]) else y_grad.T @ x


class _Product(torch.autograd.Function):
    """y = x Wᵀ. Autograd through oneDNN's tensors would keep a copy of x for each layer that reads it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, weight_grad: WeightGrad) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.weight_grad = weight_grad
        ctx.by_onednn = _suits_onednn(x, len(weight))
        return _onednn_output(x, weight) if ctx.by_onednn else F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        x_grad = None
        weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _onednn_input_grad(y_grad, weight) if ctx.by_onednn else y_grad @ weight
        if ctx.needs_input_grad[1]:
            weight_grad = ctx.weight_grad(y_grad.flatten(0, -2), x.flatten(0, -2))
        return x_grad, weight_grad, None


def _suits_onednn(x: Tensor, outputs: int) -> bool:
    """For a layer that takes x [..., inputs] to so many outputs."""
    is_large = x.shape[-1] * outputs >= _SMALLEST
    return x.is_cpu and x.dtype == torch.float32 and is_large and _onednn_is_faster() and _onednn_agrees()


@functools.cache
def _onednn_is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("avx512_f")) and "AMD" in cpu["cpu_name"]


@functools.cache
def _onednn_agrees() -> bool:
    """torch does not document these operators, so another version may lack or change them."""
    x = torch.arange(3 * 32.0).view(3, 32).sin()
    weight = torch.arange(64 * 32.0).view(64, 32).cos()
    y = x @ weight.T
    try:
        torch.testing.assert_close(_onednn_output(x, weight), y, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(_onednn_input_grad(y, weight), y @ weight, atol=1e-3, rtol=1e-4)
        torch.testing.assert_close(_onednn_weight_grad(y, x), y.T @ x, atol=1e-3, rtol=1e-4)
    except (AssertionError, AttributeError, RuntimeError, TypeError):
        return False
    return True


def _onednn_output(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.to_mkldnn(), weight).to_dense()


def _onednn_input_grad(y_grad: Tensor, weight: Tensor) -> Tensor:
    x_shape = *y_grad.shape[:-1], weight.shape[1]
    return torch.ops.aten.mkldnn_linear_backward_input(x_shape, y_grad.to_mkldnn(), weight).to_dense()


def _onednn_weight_grad(y_grad: Tensor, x: Tensor) -> Tensor:
    unread_weight = x.new_empty(0)  # only its dtype is checked
    backward = torch.ops.aten.mkldnn_linear_backward_weights
    return backward(y_grad.to_mkldnn(), x.to_mkldnn(), unread_weight, bias_defined=False)[0]
