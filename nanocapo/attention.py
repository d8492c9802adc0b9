"""Tree attention: the one attention function of training, prefill and decoding.

A forward pass computes B runs of trie nodes, laid end to end as one row of N tokens. Each run attends to
its ancestors, and causally to itself. Load a stock model with `attn_implementation="tree"`, and pass it a
`layout`, which says which nodes each run sees.

Shapes: H query heads, Hkv key and value heads, d numbers a head.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from nanocapo.errors import UserError


@dataclass
class KVPool:
    """The sampler's cache. A trie node's number is its slot."""

    slots: int
    layers: dict[int, Tensor] = field(default_factory=dict)  # layer -> [slots, 2, Hkv, d]


@dataclass
class Layout:
    """Which nodes each run sees. In training there is no pool, and a node's number is its place among N."""

    keys: Tensor  # the nodes that each run sees, run after run [K]; in decoding, padded [B, L]
    lengths: list[int]  # how many tokens each run computes; empty in decoding, where each computes one
    depths: list[int]  # how many keys each run sees
    nodes: Tensor  # [N]: the node of each token
    pool: KVPool | None = None
    visible: Tensor | None = None  # [B, L], in decoding only: False for padding

    @functools.cached_property
    def offsets(self) -> Tensor:
        """[2, B + 1]: where each run starts among the queries and among the keys (flash's cu_seqlens)."""
        starts = [[0, *accumulate(self.lengths)], [0, *accumulate(self.depths)]]
        return torch.tensor(starts, dtype=torch.int32, device=self.keys.device)


def tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    """transformers' interface: query [1, H, N, d], key and value [1, Hkv, N, d] -> [1, N, H, d]."""
    window = options.get("sliding_window")
    if options.get("softcap") or (window and window < max(layout.depths)):
        raise UserError("tree attention has no sliding window or soft cap; use the hf engine")
    scale = options.get("scaling")
    # Under autocast, a stock rotary embedding leaves queries and keys in fp32.
    q = query[0].transpose(0, 1).to(value.dtype)  # [N, H, d]
    kv = torch.stack([key[0].to(value.dtype), value[0]]).permute(2, 0, 1, 3)  # [N, 2, Hkv, d]

    if pool := layout.pool:  # sampling: the new keys join those of the nodes computed before
        if module.layer_idx not in pool.layers:
            pool.layers[module.layer_idx] = kv.new_empty(pool.slots, *kv.shape[1:])
        kv = pool.layers[module.layer_idx].index_copy_(0, layout.nodes, kv)

    # A shared key's gradient is a sum over its runs, which in bf16 a GPU would round run by run.
    source = kv.float() if kv.requires_grad else kv
    kv = source.index_select(0, layout.keys.flatten())  # [K, 2, Hkv, d]

    if layout.visible is not None:
        out = attend_padded(q, kv, layout.visible, scale)
    elif has_flash(q):
        out = attend_flash(q, kv.to(q.dtype), layout, scale)
    else:  # in fp32: a CPU builds its bf16 kernels anew for each shape, which takes longer than a short run
        runs = zip(q.float().split(layout.lengths), kv.float().split(layout.depths))
        with torch.autocast("cpu", enabled=False):
            out = torch.cat([attend_run(run_q, run_kv, scale) for run_q, run_kv in runs])
    return out[None].to(q.dtype), None


AttentionInterface.register("tree", tree_attention)


def attend_run(q: Tensor, kv: Tensor, scale: float | None) -> Tensor:
    """One run: its queries [n, H, d] are the last n of the m positions in kv [m, 2, Hkv, d]."""
    mask = causal_lower_right(len(q), len(kv))  # is_causal would align the first query with the first key
    k, v = kv.permute(1, 2, 0, 3)[:, None]  # [1, Hkv, m, d] each
    out = F.scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def attend_padded(q: Tensor, kv: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """Decoding: one query a run [B, H, d], over its padded path [B x L, 2, Hkv, d]."""
    k, v = kv.unflatten(0, visible.shape).permute(2, 0, 3, 1, 4)  # [B, Hkv, L, d] each
    rows = q.unflatten(1, (k.shape[1], -1))  # [B, Hkv, H / Hkv, d]: the heads of one KV head act as its rows
    return F.scaled_dot_product_attention(rows, k, v, visible[:, None, None], scale=scale).flatten(1, 2)


def has_flash(q: Tensor) -> bool:
    return q.is_cuda and q.dtype != torch.float32


def attend_flash(q: Tensor, kv: Tensor, layout: Layout, scale: float | None) -> Tensor:
    """All runs in one kernel. In both of these, a causal mask aligns the last query with the last key."""
    sizes: Any = (*layout.offsets, max(layout.lengths), max(layout.depths))
    k, v = kv.unbind(1)
    if kernel := flash_attn_2():
        return kernel(q, k, v, *sizes, softmax_scale=scale, causal=True)
    group = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group, 1)  # torch 2.11's kernel has no GQA
    v = v.repeat_interleave(group, 1)
    causal = (-1, 0)  # every key to the left, and none to the right
    out: Any = varlen.varlen_attn(q.contiguous(), k, v, *sizes, scale=scale, window_size=causal)
    return out


@functools.cache
def flash_attn_2() -> Callable[..., Tensor] | None:
    """Its kernel, if it is installed. flash-attn-4 has the same package name, and no such function."""
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func
