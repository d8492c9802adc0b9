"""Faster equals of a Llama-shaped model's rotary, attention, MLP and norm forwards.

They give the same function in fewer operators, or through the CPU kernels. _swaps.py chooses among them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nanocapo.engine import _gradients
from nanocapo.engine._customised import is_plain_silu
from nanocapo.engine._native import Angles, CpuKernels

Forwards = dict[nn.Module, Callable[..., Any]]
Projection = Callable[[Tensor], Tensor]


def never_join(*layers: nn.Module) -> None:
    return None


def side_by_side(*layers: nn.Module) -> Projection:
    return functools.partial(_concatenated, layers)  # a closure would tie a deep copy to these very layers


def _concatenated(layers: Sequence[nn.Module], x: Tensor) -> Tensor:
    return torch.cat([layer(x) for layer in layers], dim=-1)


def module_forwards(
    model: Any, join: Callable[..., Projection | None], kernels: CpuKernels | None = None
) -> Forwards:
    """`join` makes one product of several projections of the same input, if it can."""
    decoder = model.base_model
    forwards: Forwards = {decoder.rotary_emb: functools.partial(_angles, decoder.rotary_emb)}
    for layer in decoder.layers:
        attention = layer.self_attn
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        qkv = join(*projections) or side_by_side(*projections)
        forwards[attention] = functools.partial(_attention, attention, qkv, kernels)
        if gate_up := join(layer.mlp.gate_proj, layer.mlp.up_proj):
            forwards[layer.mlp] = functools.partial(_mlp, layer.mlp, gate_up, kernels)
        elif kernels:
            forwards[layer.mlp] = functools.partial(_mlp_apart, layer.mlp, kernels)
    if kernels:
        for module in decoder.modules():
            if type(module) is type(decoder.norm):
                forwards[module] = functools.partial(_norm, module, kernels)
    return forwards


def for_matmuls(x: Tensor) -> Tensor:
    """Cast once, where autocast would cast for each projection."""
    device = x.device.type
    under_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if under_autocast else x


def _angles(rotary: Any, hidden: Tensor, position_ids: Tensor) -> Angles:
    """cos and sin [N, 1, d], in a form that only `_attention` reads: `rotate_half`'s minus is in the sin."""
    cos, sin = type(rotary).forward(rotary, hidden, position_ids)  # [1, N, d]
    first, second = sin.chunk(2, dim=-1)
    signed_sin = torch.cat([-first, second], dim=-1)
    return for_matmuls(cos.transpose(0, 1)), for_matmuls(signed_sin.transpose(0, 1))


def _attention(
    module: Any,
    qkv: Projection,
    kernels: CpuKernels | None,
    hidden_states: Tensor,
    position_embeddings: Angles,
    layout: Any,
    **_: Any,
) -> tuple[Tensor, None]:
    """hidden_states [1, N, hidden] -> the same. Queries and keys are rotated together."""
    tokens, d = hidden_states.shape[1], module.head_dim
    projected = qkv(for_matmuls(hidden_states)).view(1, tokens, -1, d)  # [1, N, H + 2 Hkv, d]
    kv_heads = projected.shape[2] // (module.num_key_value_groups + 2)
    heads = kv_heads * module.num_key_value_groups
    if hasattr(module, "q_norm"):  # Qwen3
        q, k, v = projected.split([heads, kv_heads, kv_heads], dim=2)
        projected = torch.cat([module.q_norm(q), module.k_norm(k), v], dim=2).to(v.dtype)
    if kernels:
        return module.o_proj(_attend_in_c(module, kernels, projected, position_embeddings, layout)), None

    qk, v = projected.split([heads + kv_heads, kv_heads], dim=2)
    cos, signed_sin = position_embeddings
    qk = torch.addcmul(qk * cos, qk.roll(d // 2, dims=-1), signed_sin)
    q, k = qk.transpose(1, 2).split([heads, kv_heads], dim=1)
    v = v.transpose(1, 2)  # like q and k, [1, heads, N, d]
    window = getattr(module, "sliding_window", getattr(module.config, "sliding_window", None))
    attend = ALL_ATTENTION_FUNCTIONS["tree"]
    out = attend(module, q, k, v, None, layout=layout, scaling=module.scaling, sliding_window=window)[0]
    return module.o_proj(out.reshape(1, tokens, -1)), None


def _attend_in_c(module: Any, kernels: CpuKernels, qkv: Tensor, angles: Angles, layout: Any) -> Tensor:
    if layout.pool is None:  # training
        cos, signed_sin = angles
        angles = cos.to(qkv.dtype), signed_sin.to(qkv.dtype)
        return _gradients.Attention.apply(kernels.in_dtype(qkv.dtype), qkv, angles, layout, module.scaling)
    if qkv.requires_grad:
        raise RuntimeError("attention over a KV pool gives no gradient; call it under torch.no_grad()")
    context = kernels.context(angles, layout.pool[module.layer_idx], layout, module.scaling)
    return kernels.attend(qkv, context)[0]


def _mlp(module: Any, gate_up: Projection, kernels: CpuKernels | None, x: Tensor) -> Tensor:
    gate, up = gate_up(x).chunk(2, dim=-1)
    if kernels and is_plain_silu(module.act_fn):
        return module.down_proj(kernels.swiglu(gate, up))
    return module.down_proj(module.act_fn(gate) * up)


def _mlp_apart(module: Any, kernels: CpuKernels, x: Tensor) -> Tensor:
    if not is_plain_silu(module.act_fn):
        return type(module).forward(module, x)
    x = for_matmuls(x)
    return module.down_proj(_gradients.SwiGlu.apply(kernels, module.gate_proj(x), module.up_proj(x)))


def _norm(module: Any, kernels: CpuKernels, x: Tensor) -> Tensor:
    weight = module.weight
    if not x.dtype == weight.dtype == kernels.dtype:  # autocast keeps these in fp32
        kernels, weight, x = kernels.in_dtype(torch.float32), weight.float(), x.float()
    if torch.is_grad_enabled():
        return _gradients.RmsNorm.apply(kernels, weight, module.variance_epsilon, x)
    return kernels.rms_norm(weight, module.variance_epsilon, x)
