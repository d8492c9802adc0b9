"""The kernels under tree.py's attention. Each gives the same result, on the device that it suits.

A batch is B runs. Their N queries q [N, H, d] attend to K keys, gathered from k and v [nodes, Hkv, d].
"""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right

from nanocapo.engine._blocks import Blocks, causal_mask, unrounded_scores
from nanocapo.errors import warn

_CAUSAL_WINDOW = (-1, 0)  # every key to the left, and none to the right


class Ragged:
    """Runs of unequal lengths, and the index tensors that kernels make of them once for all layers."""

    def __init__(self, queries: list[int], depths: list[int], keys: Tensor) -> None:
        self.queries = queries  # how many each run has
        self.depths = depths  # how many keys each run sees
        self.keys = keys  # [K]: their nodes, run after run
        self.mask = functools.cache(causal_mask)
        self.panels = functools.cache(functools.partial(_panels, queries, depths))
        self._padded: tuple[Tensor, Tensor, Tensor] | None = None
        self._joined: Blocks | None = None

    def _blocks(self, limit: int) -> Blocks | None:
        """None if some run alone has more than `limit` query-key pairs."""
        if not self._joined and all(n * m <= limit for n, m in zip(self.queries, self.depths)):
            paths = [path.tolist() for path in self.keys.split(self.depths)]
            self._joined = Blocks(self.queries, paths, torch.bfloat16)
        return self._joined

    @functools.cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where each run starts among the queries and among the keys: flash-attn's cu_seqlens."""
        starts = [[0, *accumulate(self.queries)], [0, *accumulate(self.depths)]]
        of_queries, of_keys = torch.tensor(starts, dtype=torch.int32, device=self.keys.device)
        return of_queries, of_keys

    def padded(self, kv_heads: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
        """The paths as a rectangle of B runs by the longest; see `_key_rows`."""
        if self._padded is None:
            depths = self.offsets[1].diff()
            real = torch.arange(max(self.depths), device=depths.device) < depths[:, None]
            paths = self.keys[0].expand(real.shape).masked_scatter(real, self.keys)
            self._padded = _key_rows(paths, real, kv_heads, group)
        return self._padded


def _panels(queries: list[int], depths: list[int], size: int) -> Tensor:
    """Each run cut into pieces of at most `size` tokens, as the rows of _c/kernels.h's `Panel`."""
    panels = []
    first_token = first_key = 0
    for count, depth in zip(queries, depths):
        for done in range(0, count, size):
            seen = depth - count + done + 1
            panels.append((first_token + done, min(size, count - done), first_key, seen))
        first_token += count
        first_key += depth
    return torch.tensor(panels)


class Rectangle:
    """The layout of a decode step: B runs of one token, whose paths [B, L] are real up to their positions."""

    def __init__(
        self, paths: Tensor, positions: Tensor, nodes: Tensor, pool: dict[int, Tensor], depths: list[int]
    ) -> None:
        self.queries = [1]
        self.depths = [max(depths)]
        self.paths = paths
        self.positions = positions
        self.nodes = nodes
        self.pool = pool
        real = torch.arange(paths.shape[1], device=paths.device) <= positions[:, None]
        paths = torch.where(real, paths, paths[:, :1])  # a slot that was never written may hold NaN
        self.padded = functools.cache(functools.partial(_key_rows, paths, real))


def _key_rows(paths: Tensor, real: Tensor, kv_heads: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where paths [B, L] lie among keys flattened to [nodes x Hkv, d], with `group` query heads a KV head.

    The rows by KV head [B, Hkv, L] and by query head [B x H, L], and what to add to the scores
    [B, 1, 1, L]: -inf past a path's end.
    """
    by_kv_head = paths[:, None] * kv_heads + torch.arange(kv_heads, device=paths.device)[:, None]
    by_query_head = by_kv_head[:, :, None].expand(-1, -1, group, -1).flatten(0, 2)
    return by_kv_head, by_query_head, real.log()[:, None, None]


def gather(x: Tensor, nodes: Tensor) -> Tensor:
    """x[nodes]. A prompt's gradient is a sum over its runs, which a GPU would round to bf16 run by run."""
    dtype = torch.promote_types(x.dtype, torch.float32) if x.requires_grad else x.dtype
    return x.to(dtype).index_select(0, nodes).to(x.dtype)


def flash(q: Tensor, k: Tensor, v: Tensor, batch: Ragged, scale: float) -> Tensor:
    """All runs in one kernel. In both of these, a causal mask aligns the last query with the last key."""
    k = gather(k, batch.keys)
    v = gather(v, batch.keys)
    longest = max(batch.queries), max(batch.depths)
    if kernel := flash_attn_2():
        return kernel(q, k, v, *batch.offsets, *longest, softmax_scale=scale, causal=True)

    group = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(group, 1)  # torch 2.11's kernel has no GQA
    v = v.repeat_interleave(group, 1)
    out: Any = varlen.varlen_attn(
        q.contiguous(), k, v, *batch.offsets, *longest, scale=scale, window_size=_CAUSAL_WINDOW
    )
    return out


@functools.cache
def flash_attn_2() -> Callable[..., Tensor] | None:
    """Its kernel, if it loads. flash-attn-4 has the same package name, and no such function."""
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func


@functools.cache
def flash_agrees(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether `flash` runs on this card, and gives SDPA's result for a run shorter than its path."""
    batch = Ragged([3], [7], torch.arange(7, device=device))
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 7, 2, head_dim, generator=generator).to(device, dtype)
    expected = causal(q[-3:], k, v, batch, head_dim**-0.5, fold_limit=0)
    try:
        torch.testing.assert_close(flash(q[-3:], k, v, batch, head_dim**-0.5), expected, atol=0.05, rtol=0)
    except (RuntimeError, TypeError, AssertionError) as error:
        cause = str(error).strip().splitlines()[0]
        warn(f"attending with SDPA, as the flash kernel failed its check ({cause})")
        return False
    return True


def decode(q: Tensor, k: Tensor, v: Tensor, batch: Ragged | Rectangle, scale: float) -> Tensor:
    """One query a run, as a padded batch. The query heads that share a KV head act as its rows."""
    runs, heads, d = q.shape
    kv_heads = k.shape[1]
    rows, bags, padding = batch.padded(kv_heads, heads // kv_heads)
    q = q.reshape(runs, kv_heads, -1, d)  # [B, Hkv, H / Hkv, d]
    k = F.embedding(rows, k.reshape(-1, d))
    v = v.reshape(-1, d)
    if q.is_cpu:
        scores = unrounded_scores(q, k, scale).add_(padding)
        weights = scores.softmax(-1).to(v.dtype).view(bags.shape)  # [B x H, L]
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
    else:
        mask = causal_lower_right(n, m)  # is_causal would align the first query with the first key
        k = k.repeat_interleave(group, 1)  # not every kernel has GQA
        v = v.repeat_interleave(group, 1)
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return out.reshape(heads, n, d).transpose(0, 1)
