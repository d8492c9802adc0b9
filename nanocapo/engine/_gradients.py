"""The CPU kernels as autograd functions, for training. The equations are in _c/."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanocapo.engine._native import Angles, CpuKernels

_MOST_PARTS = 16


def _parts(apart: int = 1) -> int:
    """Threads that would add to one gradient each add to a part of their own, so that runs repeat.

    A part has `apart` pieces that never meet, such as KV heads, and the threads share all pieces evenly.
    """
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, apart), _MOST_PARTS)


def _saved(ctx: Any) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():  # create_graph; autograd would silently take our result for a constant
        raise RuntimeError("the CPU kernels give no second derivative; set NANOCAPO_CPU_KERNELS=0")
    return ctx.saved_tensors


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, kernels: CpuKernels, weight: Tensor, eps: float, x: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.eps = float(eps)
        ctx.save_for_backward(weight, x)
        return kernels.rms_norm(weight, eps, x)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[None, Tensor, None, Tensor]:
        weight, x = _saved(ctx)
        width = len(weight)
        x_grad = x.new_empty(x.shape)
        weight_grads = x.new_zeros(_parts(), width, dtype=torch.float32)
        given = out_grad.contiguous(), x.contiguous(), weight
        sizes = x.numel() // width, width, len(weight_grads)
        ctx.kernels.call("rms_norm_backward", x_grad, weight_grads, *given, *sizes, ctx.eps)
        return None, weight_grads.sum(0).to(weight.dtype), None, x_grad


class SwiGlu(Function):
    @staticmethod
    def forward(ctx: Any, kernels: CpuKernels, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate, up)
        return kernels.swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[None, Tensor, Tensor]:
        gate, up = _saved(ctx)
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
    def backward(ctx: Any, out_grad: Tensor) -> tuple[None, Tensor, None, None, None]:
        kernels, angles, layout, scale = ctx.constants
        pool, out, queries, log_totals = _saved(ctx)
        qkv_grad = queries.new_empty(ctx.qkv_shape)  # in fp32, like all that follows
        parts = _parts(apart=kernels.kv_heads)
        scratch = torch.empty_like(queries), queries.new_zeros(parts, *pool.shape)
        given = out_grad.float().contiguous(), out.float(), queries, log_totals
        context = kernels.context(angles, pool, layout, scale)
        kernels.call("attend_backward", qkv_grad, *scratch, parts, *given, context)
        return None, qkv_grad, None, None, None
