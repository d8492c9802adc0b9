"""The kernels under tree.py's attention. Each gives the same result, on the device that it suits.

A batch is B runs. Their N queries q [N, H, d] attend to K keys, gathered from k and v [nodes, Hkv, d].
"""

import functools
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right


class Ragged:
    """Runs of unequal lengths, and the index tensors that kernels make of them once for all layers."""

    def __init__(self, queries: list[int], depths: list[int], keys: Tensor) -> None:
        self.queries = queries  # how many each run has
        self.depths = depths  # how many keys each run sees
        self.keys = keys  # [K]: their nodes, run after run
        self.mask = functools.cache(_causal_mask)
        self._padded: tuple[Tensor, Tensor, Tensor] | None = None

    @functools.cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where each run starts among the queries and among the keys: flash-attn's cu_seqlens."""
        starts = [[0, *accumulate(self.queries)], [0, *accumulate(self.depths)]]
        of_queries, of_keys = torch.tensor(starts, dtype=torch.int32, device=self.keys.device)
        return of_queries, of_keys

    def padded(self, kv_heads: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
        """The paths as a rectangle of B runs by the longest, L, for `group` query heads to each KV head.

        Rows of the keys, flattened to [nodes x Hkv, d], by KV head [B, Hkv, L] and by query head [B x H, L];
        and what to add to the scores [B, 1, 1, L]: -inf past a path's end.
        """
        if self._padded is None:
            count = functools.partial(torch.arange, device=self.keys.device)
            depths = self.offsets[1].diff()
            real = count(max(self.depths)) < depths[:, None]
            paths = self.keys[0].expand(real.shape).masked_scatter(real, self.keys)
            by_kv_head = paths[:, None] * kv_heads + count(kv_heads)[:, None]
            by_query_head = by_kv_head.repeat_interleave(group, 1).flatten(0, 1)
            padding = real.log()[:, None, None]
            self._padded = by_kv_head, by_query_head, padding
        return self._padded


def flash(q: Tensor, k: Tensor, v: Tensor, batch: Ragged, scale: float) -> Tensor:
    """All runs in one kernel. From flash-attn 2.1, `causal` aligns the last query with the last key."""
    from flash_attn import flash_attn_varlen_func

    k = k.index_select(0, batch.keys)
    v = v.index_select(0, batch.keys)
    longest = max(batch.queries), max(batch.depths)
    return flash_attn_varlen_func(q, k, v, *batch.offsets, *longest, softmax_scale=scale, causal=True)


def decode(q: Tensor, k: Tensor, v: Tensor, batch: Ragged, scale: float) -> Tensor:
    """One query a run, as a padded batch. The query heads that share a KV head act as its rows."""
    runs, heads, d = q.shape
    kv_heads = k.shape[1]
    rows, bags, padding = batch.padded(kv_heads, heads // kv_heads)
    q = q.reshape(runs, kv_heads, -1, d)  # [B, Hkv, H / Hkv, d]
    k = F.embedding(rows, k.reshape(-1, d))
    v = v.reshape(-1, d)
    if q.is_cpu:
        scores = (q * scale @ k.mT).add_(padding)
        weights = scores.softmax(-1).view(bags.shape)  # [B x H, L]
        # This is weights @ v[rows], read in place: copying the values out would cost more than using them.
        out = F.embedding_bag(bags, v, mode="sum", per_sample_weights=weights)
    else:
        out = F.scaled_dot_product_attention(q, k, F.embedding(rows, v), padding == 0, scale=scale)
    return out.reshape(runs, heads, d)


def causal(q: Tensor, k: Tensor, v: Tensor, batch: Ragged, scale: float, fold_limit: int) -> Tensor:
    """One run: q [n, H, d] are the last n of the m positions in k and v [m, Hkv, d]."""
    n, heads, d = q.shape
    m, kv_heads, _ = k.shape
    group = heads // kv_heads
    q = q.transpose(0, 1)[None]
    k = k.transpose(0, 1)[None]
    v = v.transpose(0, 1)[None]
    # As in `decode`, heads become rows: fewer and larger products, for a mask `group` times as large.
    if q.is_cpu and n * m <= fold_limit:
        mask = batch.mask(n, m, group, q.dtype)
        q = q.reshape(1, kv_heads, -1, d)
        if q.dtype == torch.bfloat16:  # the fused kernel gains nothing from bf16, and takes twice as long
            scores = (q * scale @ k.mT).add_(mask)
            out = scores.softmax(-1) @ v
            return out.view(heads, n, d).transpose(0, 1)
    else:
        mask = causal_lower_right(n, m)  # is_causal would align the first query with the first key
        k = k.repeat_interleave(group, 1)  # not every kernel has GQA
        v = v.repeat_interleave(group, 1)
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return out.reshape(heads, n, d).transpose(0, 1)


def _causal_mask(n: int, m: int, copies: int, dtype: torch.dtype) -> Tensor:
    """[copies x n, m]: -inf where a key lies ahead of a query."""
    hidden = torch.full((n, m), -torch.inf, dtype=dtype)
    return hidden.triu(m - n + 1).repeat(copies, 1)
