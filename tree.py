"""The token trie, its packing into micro-batches, and attention over it.

Insert sequences one after another: each adds an unbranched run of new nodes, the end of its own path.
A run attends to its path, causally, with position = depth. So a stock model computes every shared prefix
once, and gives exactly what it would give on the separate sequences.

    sequences   a b c d      nodes  0 1 2 3     runs  [a b c d] sees 0 1 2 3
                a b x y             0 1 4 5           [x y]     sees 0 1 4 5
"""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from support.config import Memory
from support.errors import UserError
from support.records import Call

ROOT = -1
FOLD_LIMIT = 2**20  # queries x keys of a run, up to which a mask for each head is small enough to keep


class Trie:
    """Nodes are numbered from 0 as they are made. Numbers freed by `keep` are used again."""

    def __init__(self) -> None:
        self.child: dict[tuple[int, int], int] = {}  # (parent, token) -> node
        self.freed: list[int] = []

    def __len__(self) -> int:
        return len(self.child)

    def add(self, parent: int, token: int) -> int:
        if (parent, token) not in self.child:
            self.child[parent, token] = self.freed.pop() if self.freed else len(self.child)
        return self.child[parent, token]

    def match(self, tokens: Sequence[int]) -> list[int]:
        """The path of the longest prefix that is already here."""
        path, node = [], ROOT
        for token in tokens:
            if (node := self.child.get((node, token), ROOT)) == ROOT:
                break
            path.append(node)
        return path

    def insert(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """The path of `tokens`, and how many nodes at its end are new."""
        path = self.match(tokens)
        known = len(path)
        for token in tokens[known:]:
            path.append(self.add(path[-1] if path else ROOT, token))
        return path, len(path) - known

    def keep(self, nodes: set[int]) -> None:
        """Drop every other node. `nodes` must hold the ancestors of each of its members."""
        self.freed += [node for node in self.child.values() if node not in nodes]
        self.child = {edge: node for edge, node in self.child.items() if node in nodes}


@dataclass
class Run:
    tokens: Sequence[int]  # those to compute: the last of the path
    path: list[int]


class Layout:
    """The runs of one forward pass, as the tensors that attention needs. N queries, K gathered keys.

    With a `pool` (the sampler's), nodes are slots in it. Without, they number the queries themselves.
    """

    def __init__(
        self, runs: Sequence[Run], device: torch.device, pool: dict[int, Tensor] | None = None
    ) -> None:
        def joined(parts: Any) -> Tensor:
            return torch.from_numpy(np.fromiter(chain.from_iterable(parts), np.int64)).to(device)

        self.pool = pool
        self.queries = [len(run.tokens) for run in runs]
        self.depths = [len(run.path) for run in runs]
        self.tokens = joined(run.tokens for run in runs)  # [N]
        self.positions = joined(range(k - n, k) for n, k in zip(self.queries, self.depths))  # [N]
        self.nodes = joined(run.path[-len(run.tokens) :] for run in runs)  # [N]
        self.keys = joined(run.path for run in runs)  # [K]
        self.mask = functools.cache(_causal_mask)  # one for all layers
        self._padded: tuple[Tensor, Tensor, Tensor] | None = None  # likewise

    def inputs(self) -> dict[str, Any]:
        """Keyword arguments for a model whose attention is `tree`."""
        return {"input_ids": self.tokens[None], "position_ids": self.positions[None], "layout": self}

    @functools.cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where each run starts among the queries and among the keys: flash-attn's cu_seqlens."""
        starts = [[0, *accumulate(self.queries)], [0, *accumulate(self.depths)]]
        return torch.tensor(starts, dtype=torch.int32, device=self.keys.device).unbind()  # type: ignore[return-value]

    def padded(self, kv_heads: int, group: int) -> tuple[Tensor, Tensor, Tensor]:
        """The paths as a rectangle of B runs by the longest, L, for `group` query heads to each KV head.

        Rows of the keys, flattened to [nodes x Hkv, d], by KV head [B, Hkv, L] and by query head [B x H, L];
        and what to add to the scores [B, 1, 1, L]: -inf past a path's end.
        """
        if self._padded is None:
            count = functools.partial(torch.arange, device=self.keys.device)
            real = count(max(self.depths)) < self.offsets[1].diff()[:, None]
            paths = self.keys[0].expand(real.shape).masked_scatter(real, self.keys)
            rows = paths[:, None] * kv_heads + count(kv_heads)[:, None]
            self._padded = rows, rows.repeat_interleave(group, 1).flatten(0, 1), real.log()[:, None, None]
        return self._padded


def tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface: query [1, H, N, d], key and value [1, Hkv, N, d] -> [1, N, H, d]."""
    # Under autocast, the rotary embedding leaves queries and keys in fp32.
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))  # [N, heads, d]
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    if layout.pool is not None:
        cache = layout.pool[module.layer_idx]  # type: ignore[index]
        k, v = cache[0].index_copy_(0, layout.nodes, k), cache[1].index_copy_(0, layout.nodes, v)

    if use_flash(q):
        out = _flash(q, k.index_select(0, layout.keys), v.index_select(0, layout.keys), layout, scale)
    elif max(layout.queries) == 1:
        out = _decode(q, k, v, layout, scale)
    else:
        # One gather and one split: slicing run by run would give each slice a full-size gradient.
        ks, vs = (x.index_select(0, layout.keys).split(layout.depths) for x in (k, v))
        out = torch.cat([_attend(*run, layout, scale) for run in zip(q.split(layout.queries), ks, vs)])
    return out[None], None


AttentionInterface.register("tree", tree_attention)
HAS_FLASH = importlib.util.find_spec("flash_attn") is not None


def use_flash(q: Tensor) -> bool:
    return HAS_FLASH and q.is_cuda and q.dtype != torch.float32


def _flash(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
    """All runs in one kernel. From flash-attn 2.1, `causal` aligns the last query with the last key."""
    from flash_attn import flash_attn_varlen_func

    longest = max(layout.queries), max(layout.depths)
    return flash_attn_varlen_func(q, k, v, *layout.offsets, *longest, softmax_scale=scale, causal=True)


def _decode(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
    """One query a run, as a padded batch. The query heads that share a KV head act as its rows."""
    (runs, heads, d), kv_heads = q.shape, k.shape[1]
    rows, bags, padding = layout.padded(kv_heads, heads // kv_heads)
    q = q.reshape(runs, kv_heads, -1, d)  # [B, Hkv, H / Hkv, d]
    k, v = F.embedding(rows, k.reshape(-1, d)), v.reshape(-1, d)
    if q.is_cpu:
        weights = (q * scale @ k.mT).add_(padding).softmax(-1).view(bags.shape)  # [B x H, L]
        # This is weights @ v[rows], read in place: copying the values out would cost more than using them.
        out = F.embedding_bag(bags, v, mode="sum", per_sample_weights=weights)
    else:
        out = F.scaled_dot_product_attention(q, k, F.embedding(rows, v), padding == 0, scale=scale)
    return out.reshape(runs, heads, d)


def _attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
    """One run: q [n, H, d] are the last n of the m positions in k and v [m, Hkv, d]."""
    (n, heads, d), (m, kv_heads, _) = q.shape, k.shape
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    if q.is_cpu and n * m <= FOLD_LIMIT:  # as in `_decode`, heads become rows: fewer and larger products
        mask = layout.mask(n, m, heads // kv_heads, q.dtype)
        q = q.reshape(1, kv_heads, -1, d)
        if q.dtype == torch.bfloat16:  # the fused kernel gains nothing from bf16, and takes twice as long
            return ((q * scale @ k.mT).add_(mask).softmax(-1) @ v).view(heads, n, d).transpose(0, 1)
    else:
        mask = causal_lower_right(n, m)  # is_causal would align the first query with the first key
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))  # not every kernel has GQA
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).reshape(heads, n, d).transpose(0, 1)


def _causal_mask(n: int, m: int, copies: int, dtype: torch.dtype) -> Tensor:
    """[copies x n, m]: -inf where a key lies ahead of a query."""
    return torch.full((n, m), -torch.inf, dtype=dtype).triu(m - n + 1).repeat(copies, 1)


@dataclass
class Pack:
    """Whole calls that go through the model together. An empty pack is padding that keeps ranks in step."""

    members: list[int] = field(default_factory=list)  # indices of its calls
    trie: Trie = field(default_factory=Trie)
    runs: list[Run] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)  # per sampled token, the node that predicts it
    targets: list[int] = field(default_factory=list)  # per sampled token, its id

    def add(self, index: int, call: Call) -> None:
        tokens = _context(call)
        path, new = self.trie.insert(tokens)
        if new:
            self.runs.append(Run(tokens[-new:], path))
        self.members.append(index)
        self.predictors += path[-len(call.sampled_ids) :]
        self.targets += call.sampled_ids

    def inputs(self, device: torch.device, engine: str) -> dict[str, Any]:
        layout = Layout(self.runs or [Run([0], [0])], device)
        return {
            **(layout.inputs() if engine == "tree" else {"input_ids": layout.tokens[None]}),
            "use_cache": False,
        }


def _context(call: Call) -> list[int]:
    return call.prompt_ids + call.sampled_ids[:-1]  # the last sampled token predicts nothing


def pack_calls(
    calls: Sequence[Call], limits: Memory, engine: str = "tree", together: Sequence[int] | None = None
) -> list[Pack]:
    """Sort calls, so that neighbours share the longest prefixes, and cut the list where a cap is reached.

    A call that is over a cap by itself gets a pack of its own. Calls with the same number in `together`
    are never parted. For the `hf` engine a pack is one sequence: a leaf, and the calls on the way to it.
    """
    group = together or [0] * len(calls)
    packs: list[Pack] = []
    for i in sorted(range(len(calls)), key=lambda i: (group[i], _context(calls[i]))):
        tied = bool(together and packs and group[packs[-1].members[-1]] == group[i])
        if not packs or not (tied or _fits(packs[-1], calls[i], limits, engine)):
            packs.append(Pack())
        if engine == "hf" and _branches(packs[-1], calls[i]):
            raise UserError(
                "the hf engine cannot pack an episode that branches; unset memory.pack_whole_episodes"
            )
        packs[-1].add(i, calls[i])
    return packs


def _branches(pack: Pack, call: Call) -> bool:
    return len(pack.trie.match(_context(call))) < len(pack.trie)


def _fits(pack: Pack, call: Call, limits: Memory, engine: str) -> bool:
    if engine == "hf" and _branches(pack, call):
        return False
    tokens = _context(call)
    new = len(tokens) - len(pack.trie.match(tokens))
    return (
        len(pack.trie) + new <= limits.pack_nodes
        and len(set(pack.predictors)) + len(call.sampled_ids) <= limits.pack_positions
        and sum(len(run.path) for run in pack.runs) + len(tokens) <= limits.pack_keys
    )


def token_logprobs(model: Any, pack: Pack, engine: str, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """log p and entropy [T] of a pack's sampled tokens, call after call, where p = softmax(logits / T).

    Logits are made once for each distinct predicting node, however many calls pass through it.
    """
    as_tensor = functools.partial(torch.tensor, dtype=torch.long, device=model.device)
    nodes, row = as_tensor(pack.predictors).unique(return_inverse=True)
    # The root model picks the positions: its head, called apart, fails under FSDP2 and may skip a scaling.
    keep = nodes if pack.members else as_tensor([0])
    logits = model(**pack.inputs(model.device, engine), logits_to_keep=keep).logits[0].float()  # [P, vocab]
    logp = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    entropy = -(logp.exp() * logp).sum(-1)
    return logp[row, as_tensor(pack.targets)], entropy[row]
