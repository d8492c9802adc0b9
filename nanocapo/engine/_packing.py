"""Linear layers and whole decoders as _c/ computes them when sampling.

Each holds a packed copy of its weights, so it is good until they change, and gives no gradient.
"""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from nanocapo.engine._customised import is_customised, is_plain_silu
from nanocapo.engine._native import CpuKernels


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
        self.kernels.call("linear", out, x.contiguous(), self.record, None, x.shape[:-1].numel())
        return out


def _row_addresses(matrix: Tensor) -> Tensor:
    return matrix.data_ptr() + torch.arange(len(matrix)) * matrix[0].nbytes


class PackedDecoder:
    """A model's body, with one call for each layer. What all layers share is made once."""

    @staticmethod
    def suits(kernels: CpuKernels, decoder: Any) -> bool:
        """Only a stock one does, and not Qwen3's, which also has norms of its queries and keys."""
        if any(map(is_customised, decoder.modules())):
            return False
        for layer in decoder.layers:
            if hasattr(layer.self_attn, "q_norm") or not is_plain_silu(layer.mlp.act_fn):
                return False
        linears = [module for module in decoder.modules() if isinstance(module, nn.Linear)]
        return all(PackedLinear.suits(kernels, linear) for linear in linears)

    def __init__(self, kernels: CpuKernels, decoder: Any) -> None:
        self.decoder = decoder
        self.kernels = kernels
        in_use = decoder.layers[: decoder.config.num_hidden_layers]  # as the stock forward has it
        self.layers = [_PackedLayer(kernels, layer) for layer in in_use]
        self.scratch_width = max(kernels.call("scratch_width", layer.record) for layer in self.layers)

    def __call__(self, input_ids: Tensor, position_ids: Tensor, layout: Any, **_: Any) -> Any:
        x = self.decoder.embed_tokens(input_ids)  # [1, N, hidden]; each layer adds to it in place
        first = self.layers[0]
        first.linears[0].check(x)  # C would misread another dtype or width
        angles = self.decoder.rotary_emb(x, position_ids)
        context = self.kernels.context(angles, layout.pool[0], layout, first.scale)
        scratch = x.new_empty(x.shape[1], self.scratch_width, dtype=torch.float32)
        for index, layer in enumerate(self.layers):
            self.kernels.point_at(context, layout.pool[index])
            context.scale = layer.scale
            self.kernels.call("decoder_layer", x, scratch, layer.record, context)
        return BaseModelOutputWithPast(last_hidden_state=self.decoder.norm(x))


class _PackedLayer:
    """The record that _c/layer.c reads, and the tensors that it points to."""

    def __init__(self, kernels: CpuKernels, layer: Any) -> None:
        self.linears = [PackedLinear(kernels, group) for group in _projections(layer)]
        self.scale = layer.self_attn.scaling
        self.norms = [layer.input_layernorm.weight.clone(), layer.post_attention_layernorm.weight.clone()]
        self.record = _Layer(
            tuple(linear.record for linear in self.linears),
            tuple(norm.data_ptr() for norm in self.norms),
            layer.input_layernorm.variance_epsilon,
        )


def _projections(layer: Any) -> list[list[nn.Module]]:
    """Grouped by their input."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
