"""Attention on a CPU in bf16, where one large product costs less than several small ones.

Neighbouring runs, such as a group's replies to one prompt, see mostly the same keys. A block attends to the
union of its runs' paths at once, and a mask hides from each query what is not on its own path.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

_FIXED_COST = 45_000  # of a block, measured in query-key pairs
_LARGEST_JOIN = 3 * _FIXED_COST  # past this, the masked pairs cost more than a new block


@dataclass
class _Block:
    runs: list[tuple[int, list[int]]] = field(default_factory=list)  # each one's count of queries, and path
    queries: int = 0
    column_of: dict[int, int] = field(default_factory=dict)  # a key's node -> its place in the block

    def add(self, count: int, path: list[int]) -> None:
        self.runs.append((count, path))
        self.queries += count
        for node in path:
            self.column_of.setdefault(node, len(self.column_of))

    def should_take(self, count: int, path: list[int]) -> bool:
        keys = len(self.column_of.keys() | path)
        together = (self.queries + count) * keys
        apart = self.queries * len(self.column_of) + count * len(path) + _FIXED_COST
        return together <= min(apart, _LARGEST_JOIN)

    def mask(self, dtype: torch.dtype) -> Tensor:
        """[queries, keys]: 0 where a query sees a key, and else -inf."""
        parts = []
        for count, path in self.runs:
            columns = torch.tensor([self.column_of[node] for node in path])
            part = torch.full((count, len(self.column_of)), -torch.inf, dtype=dtype)
            part[:, columns] = causal_mask(count, len(path), copies=1, dtype=dtype)
            parts.append(part)
        return torch.cat(parts)


class Blocks:
    """Runs, in order, joined into blocks where that is cheaper."""

    def __init__(self, queries: list[int], paths: list[list[int]], dtype: torch.dtype) -> None:
        blocks: list[_Block] = []
        for count, path in zip(queries, paths):
            if not (blocks and blocks[-1].should_take(count, path)):
                blocks.append(_Block())
            blocks[-1].add(count, path)

        self.queries = [block.queries for block in blocks]
        self.widths = [len(block.column_of) for block in blocks]
        self.keys = torch.tensor([node for block in blocks for node in block.column_of])
        self.masks = [block.mask(dtype) for block in blocks]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """q [N, H, d], and k and v [nodes, Hkv, d] -> [N, H, d]."""
        _, heads, d = q.shape
        kv_heads = k.shape[1]
        block_queries = q.split(self.queries)
        block_keys = k.index_select(0, self.keys).split(self.widths)
        block_values = v.index_select(0, self.keys).split(self.widths)
        outputs = []
        for queries, keys, values, mask in zip(block_queries, block_keys, block_values, self.masks):
            # The query heads that share a KV head act as its rows. SDPA gains nothing from bf16 here.
            rows = queries.transpose(0, 1).reshape(kv_heads, -1, d)  # [Hkv, H / Hkv x n, d]
            scores = unrounded_scores(rows, keys.transpose(0, 1), scale)
            scores.detach().view(heads, *mask.shape).add_(mask)  # a constant, so autograd need not see it
            weights = scores.softmax(-1).to(v.dtype)
            out = torch.bmm(weights, values.transpose(0, 1))
            outputs.append(out.view(heads, -1, d).transpose(0, 1))
        return torch.cat(outputs)


def unrounded_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """q [..., n, d] and k [..., m, d] -> [..., n, m], in fp32 at least.

    Qwen2's biases add a large offset to every score. In bf16, that would round away their differences.
    """
    dtype = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        return (q.to(dtype) * scale) @ k.to(dtype).mT


def causal_mask(n: int, m: int, copies: int, dtype: torch.dtype) -> Tensor:
    """[copies x n, m]: -inf where a key lies ahead of a query."""
    hidden = torch.full((n, m), -torch.inf, dtype=dtype)
    return hidden.triu(m - n + 1).repeat(copies, 1)
