"""The decode step: fixed shapes, preallocated buffers, and no wait for the device.

The host loads a step's buffers, runs it for a round of a few tokens, and only then reads what was drawn.
So a step does the same operations on the same memory each time, which is what a CUDA graph can replay.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanocapo.engine._kernels import Rectangle
from nanocapo.engine._native import CpuKernels


def draw(logits: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row of logits [R, vocab], by inverting the CDF at `uniform`.

    All else is [R, 1]. Temperature 0 is greedy. On a CPU, a twin in _c/draw.c stands in while the two agree.
    """
    greedy = temperature == 0
    logp = (logits.float() / temperature.masked_fill(greedy, 1.0)).log_softmax(-1)
    cdf = logp.exp().cumsum(-1)
    sampled = torch.searchsorted(cdf, uniform * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)
    tokens = torch.where(greedy, logp.argmax(-1, keepdim=True), sampled)
    return tokens, logp.gather(1, tokens)


_Draws = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@functools.cache
def _fastest(plain: _Draws, kernels: CpuKernels | None) -> _Draws:
    """The kernels' draw if it agrees with `plain`, so that an edit to `plain`, such as top-p, acts."""
    if not kernels:
        return plain
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(200, 1300, generator=generator)).to(kernels.dtype)
    temperature = torch.tensor([0.0, 0.5, 1.0, 2.0]).repeat(50)[:, None]
    uniform = torch.rand(200, 1, generator=generator)
    tokens, logprobs = kernels.draw(logits, temperature, uniform)
    plain_tokens, plain_logprobs = plain(logits, temperature, uniform)
    agree = torch.equal(tokens, plain_tokens) and torch.allclose(logprobs, plain_logprobs, atol=1e-4)
    return kernels.draw if agree else plain


class Buckets(NamedTuple):
    """How a device trades wasted work against waits and distinct shapes."""

    round: int  # tokens between two looks at what was drawn
    row_sizes: int  # sizes between one power of two and the next
    width_sizes: int

    def rows(self, count: int) -> int:
        return _round_up(count, self.row_sizes)

    def width(self, depth: int) -> int:
        return _round_up(max(depth, 16), self.width_sizes)


FINE = Buckets(round=1, row_sizes=8, width_sizes=8)  # a CPU pays for each padded row, and nothing to look
COARSE = Buckets(round=8, row_sizes=1, width_sizes=2)  # a GPU pays for each look, and for each new shape


def _round_up(count: int, sizes: int) -> int:
    """With 2 sizes, to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power_below = 1 << (count.bit_length() - 1)
    stride = max(power_below // sizes, 1)
    return count + -count % stride


@dataclass(frozen=True)
class Shape:
    """All that a step fixes."""

    rows: int  # B tokens computed at once
    draws: int  # R >= B requests
    shares_rows: bool  # whether several draw from one row's logits, as they may if a round is a single token
    width: int  # L keys that a row can see
    round: int  # K
    end_ids: tuple[int, ...]


class Row(NamedTuple):
    token: int  # drawn, and not yet computed
    position: int
    last_position: int  # that its reply may reach


class Draw(NamedTuple):
    row: int
    temperature: float
    uniforms: list[float]  # [K]


class Step:
    """One token for each row. Keys and values that have no node yet go to the pool's last B x K slots."""

    def __init__(self, model: Any, pool: dict[int, Tensor], shape: Shape, kernels: CpuKernels | None) -> None:
        self.model = model
        self.pool = pool
        self.shape = shape
        self.replay: Callable[[], None] | None = None  # of a graph, in place of `advance`
        self._draw = _fastest(draw, kernels)
        self._depths = [0]

        def buffer(*size: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=model.device)

        end = pool[0].shape[1]
        scratch = torch.arange(end - shape.rows * shape.round, end).view(shape.rows, shape.round)
        self._scratch_slots: list[list[int]] = scratch.tolist()
        self.slots = self._scratch_slots  # [B][K]: where the loaded round writes
        self._slots_on_device = buffer(shape.rows, shape.round)
        self._end_ids = torch.tensor(shape.end_ids, dtype=torch.long, device=model.device)
        self._rows = buffer(len(Row._fields), shape.rows)
        self._paths = buffer(shape.rows, shape.width)
        self._live = buffer(shape.rows, dtype=torch.bool)
        self._row_of = buffer(shape.draws)
        self._temperature = buffer(shape.draws, 1, dtype=torch.float32)
        self._uniforms = buffer(shape.draws, shape.round, dtype=torch.float32)
        self._cursor = buffer(1)  # tokens so far in this round
        self._drawn = buffer(shape.draws, shape.round)
        self._logprobs = buffer(shape.draws, shape.round, dtype=torch.float32)

    def load(
        self, rows: Sequence[Row], paths: Tensor, draws: Sequence[Draw], nodes: Sequence[int] | None
    ) -> None:
        """Start a round. `paths` [rows, L] holds each row's ancestors. The last row fills the bucket.

        A round of a single token may be given each row's node, and then writes there in place of scratch.
        """
        own_slots = [[node] for node in nodes or []]
        self.slots = own_slots + self._scratch_slots[len(own_slots) :]
        self._slots_on_device.copy_(torch.tensor(self.slots))
        rows = _filled(rows, self.shape.rows)
        row_of, temperature, uniforms = zip(*_filled(draws, self.shape.draws))
        self._depths = [min(row.position + self.shape.round, row.last_position + 1) for row in rows]
        self._rows.copy_(torch.tensor(rows).T)
        self._paths[: len(paths)] = paths
        self._paths[len(paths) :] = paths[-1]
        self._live.fill_(True)
        self._row_of.copy_(torch.tensor(row_of))
        self._temperature.copy_(torch.tensor(temperature)[:, None])
        self._uniforms.copy_(torch.tensor(uniforms))
        self._cursor.zero_()

    def advance(self) -> None:
        tokens, positions, last_positions = self._rows  # [B] each
        slots = self._slots_on_device.index_select(1, self._cursor)  # [B, 1]
        self._paths.scatter_(1, positions[:, None], slots)
        layout = Rectangle(self._paths, positions, slots[:, 0], self.pool, self._depths)
        output = self.model(tokens[None], position_ids=positions[None], layout=layout, use_cache=False)

        logits = output.logits[0]
        if self.shape.shares_rows:
            logits = logits.index_select(0, self._row_of)  # [R, vocab]
        drawn, logprobs = self._draw(logits, self._temperature, self._uniforms.index_select(1, self._cursor))
        self._drawn.index_copy_(1, self._cursor, drawn)
        self._logprobs.index_copy_(1, self._cursor, logprobs)

        # A row that has ended stays where it is until the round is over. What it then draws is cut.
        next_tokens = drawn[: self.shape.rows]  # [B, 1]
        self._live &= (next_tokens != self._end_ids).all(1) & (positions < last_positions)
        tokens.copy_(next_tokens[:, 0])
        positions += self._live
        self._cursor += 1

    def play_round(self) -> tuple[list[list[int]], list[list[float]]]:
        """The tokens and log-probs [R][K] of a loaded round. Reading them is its one wait for the device."""
        run = self.replay or self.advance
        for _ in range(self.shape.round):
            run()
        return self._drawn.tolist(), self._logprobs.tolist()

    def state(self) -> list[Tensor]:
        """The buffers that `advance` changes."""
        return [self._rows, self._paths, self._live, self._cursor, self._drawn, self._logprobs]


def _filled(items: Sequence[Any], size: int) -> list[Any]:
    return [*items, *[items[-1]] * (size - len(items))]
