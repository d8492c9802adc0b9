"""Linear layers and whole decoder layers as _c/ computes them when sampling.

Each holds a packed copy of its weights, so it is good until they change, and gives no gradient.
"""

from collections.abc import Sequence
from ctypes import Structure, byref, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from support.model._native import Angles, CpuKernels


class _Linear(Structure):  # of _c/kernels.h
    _fields_ = (("strips", c_void_p), ("bias", c_void_p), ("inputs", c_int64), ("outputs", c_int64))


class _Layer(Structure):  # of _c/layer.c
    _fields_ = (("linears", _Linear * 4), ("norms", c_void_p * 2), ("eps", c_float))


class PackedLinear:
    """One product that gives the outputs of `layers` side by side."""

    @staticmethod
    def suits(kernels: CpuKernels, layer: Any) -> bool:
        """In bf16 it takes the inputs in pairs, by an instruction that not every CPU has."""
        fills_whole_floats = layer.weight[0].nbytes % 4 == 0
        return layer.weight.dtype == kernels.dtype and fills_whole_floats and bool(kernels.call("has_linear"))

    def __init__(self, kernels: CpuKernels, layers: Sequence[Any]) -> None:
        weights = [layer.weight.contiguous() for layer in layers]
        biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        kernels.check(*weights)
        self.kernels = kernels
        self.bias = torch.cat([bias.float() for bias in biases])
        inputs, outputs = layers[0].in_features, len(self.bias)
        size = kernels.call("packed_columns", outputs) * kernels.call("packed_rows", inputs)
        self.strips = self.bias.new_empty(size)
        rows = torch.cat([_row_addresses(weight) for weight in weights])
        kernels.call("pack_weights", self.strips, rows, inputs, outputs)
        self.record = _Linear(self.strips.data_ptr(), self.bias.data_ptr(), inputs, outputs)

    def check(self, x: Tensor) -> None:
        self.kernels.check(x)
        if x.shape[-1] != self.record.inputs:
            raise ValueError(f"a layer of {self.record.inputs} inputs was given {x.shape[-1]}")

    def __call__(self, x: Tensor) -> Tensor:
        self.check(x)
        out = x.new_empty(*x.shape[:-1], len(self.bias))
        self.kernels.call("linear", out, x.contiguous(), byref(self.record), None, x.shape[:-1].numel())
        return out


def _row_addresses(matrix: Tensor) -> Tensor:
    return matrix.data_ptr() + torch.arange(len(matrix)) * matrix[0].nbytes


class PackedLayer:
    """A decoder layer in one call."""

    @staticmethod
    def suits(kernels: CpuKernels, layer: Any) -> bool:
        """Only a stock layer does, and not Qwen3's, which also has norms of its queries and keys."""
        for module in layer.modules():
            kind = type(module)
            if kind not in (nn.Linear, nn.SiLU) and not kind.__module__.startswith("transformers."):
                return False  # such as an adapter
            if kind is nn.Linear and not PackedLinear.suits(kernels, module):
                return False
        return not hasattr(layer.self_attn, "q_norm")

    def __init__(self, kernels: CpuKernels, layer: Any) -> None:
        self.layer = layer
        self.kernels = kernels
        self.linears = [PackedLinear(kernels, group) for group in _projections(layer)]
        self.norms = [layer.input_layernorm.weight.clone(), layer.post_attention_layernorm.weight.clone()]
        self.record = _Layer(
            tuple(linear.record for linear in self.linears),
            tuple(norm.data_ptr() for norm in self.norms),
            layer.input_layernorm.variance_epsilon,
        )
        self.scratch_width = kernels.call("scratch_width", byref(self.record))

    def is_overridden(self) -> bool:
        """Whether a hook, or a forward of the user's own, would be skipped."""
        for module in self.layer.modules():
            is_hooked = module._forward_hooks or module._forward_pre_hooks
            if "forward" in vars(module) or (is_hooked and module is not self.layer):
                return True
        return False

    def __call__(self, x: Tensor, *, position_embeddings: Angles, layout: Any, **_: Any) -> Tensor:
        self.linears[0].check(x)
        attention = self.layer.self_attn
        pool = layout.pool[attention.layer_idx]
        context = self.kernels.context(position_embeddings, pool, layout, attention.scaling)
        out = torch.empty_like(x)
        scratch = x.new_empty(x.shape[1], self.scratch_width, dtype=torch.float32)
        self.kernels.call("decoder_layer", out, scratch, x, byref(self.record), context)
        return out


def _projections(layer: Any) -> list[list[nn.Module]]:
    """Grouped by their input."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
