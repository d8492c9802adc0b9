"""The CPU kernels as autograd functions, for training in fp32. The equations are in _c/."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from support.model._native import Angles, CpuKernels

_MOST_PARTS = 16


def _parts() -> int:
    """Threads that would add to one gradient each add to a part of their own, so that runs repeat."""
    return min(torch.get_num_threads(), _MOST_PARTS)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, kernels: CpuKernels, weight: Tensor, eps: float, x: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.eps = float(eps)
        ctx.save_for_backward(weight, x)
        return kernels.rms_norm(weight, eps, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[None, Tensor, None, Tensor]:
        weight, x = ctx.saved_tensors
        width = len(weight)
        x_grad = x.new_empty(x.shape)
        weight_grads = x.new_zeros(_parts(), width)
        given = out_grad.contiguous(), x.contiguous(), weight
        sizes = x.numel() // width, width, len(weight_grads)
        ctx.kernels.call("rms_norm_backward", x_grad, weight_grads, *given, *sizes, ctx.eps)
        return None, weight_grads.sum(0), None, x_grad


class SwiGlu(Function):
    @staticmethod
    def forward(ctx: Any, kernels: CpuKernels, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate, up)
        return kernels.swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[None, Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = torch.empty_like(gate)
        up_grad = torch.empty_like(up)
        ctx.kernels.call("swiglu_backward", gate_grad, up_grad, out_grad.contiguous(), gate, up, up.numel())
        return None, gate_grad, up_grad


class Attention(Function):
    """qkv [1, N, H + 2 Hkv, d], not yet rotated -> [1, N, H x d]. A pack's own keys are its pool."""

    @staticmethod
    def forward(
        ctx: Any, kernels: CpuKernels, qkv: Tensor, angles: Angles, layout: Any, scale: float
    ) -> Tensor:
        _, tokens, _, d = qkv.shape
        pool = qkv.new_empty(2, tokens, kernels.kv_heads, d)
        out, queries, log_totals = kernels.attend(qkv, kernels.context(angles, pool, layout, scale))
        ctx.constants = kernels, angles, layout, scale
        ctx.qkv_shape = qkv.shape
        ctx.save_for_backward(pool, out, queries, log_totals)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[None, Tensor, None, None, None]:
        kernels, angles, layout, scale = ctx.constants
        pool, out, queries, log_totals = ctx.saved_tensors
        qkv_grad = out.new_empty(ctx.qkv_shape)
        parts = _parts()
        scratch = torch.empty_like(queries), pool.new_zeros(parts, *pool.shape)
        given = out_grad.contiguous(), out, queries, log_totals
        context = kernels.context(angles, pool, layout, scale)
        kernels.call("attend_backward", qkv_grad, *scratch, parts, *given, context)
        return None, qkv_grad, None, None, None
