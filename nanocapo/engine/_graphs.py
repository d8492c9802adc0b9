"""A decode step as a CUDA graph: its thousands of kernels are then launched by one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanocapo.engine._decoding import Step
from nanocapo.errors import warn

_CHECKED_TOKENS = 2  # the second shows whether a value of the first was recorded as a constant


class Graphs:
    """Captures the steps of one sampler. After one failure, every step stays eager."""

    def __init__(self) -> None:
        self.failed = False
        self._memory: Any = None  # the handle of a graph pool
        self._stream: torch.cuda.Stream | None = None

    def clear(self) -> None:
        """The steps captured so far are gone, and with them the memory that they shared."""
        self._memory = None

    def capture(self, step: Step) -> None:
        """Make a loaded step replay a graph, if that gives what the eager step gives."""
        if self.failed:
            return
        loaded = [buffer.clone() for buffer in step.state()]
        expected = _trial(step, step.advance, loaded)  # this also loads every kernel, as a capture needs
        try:
            replay = self._record(step)
            torch.testing.assert_close(_trial(step, replay, loaded), expected, atol=1e-3, rtol=0)
        except (RuntimeError, AssertionError) as error:
            first_error = error.__context__ or error  # ending a broken capture raises one of its own
            cause = str(first_error).strip().splitlines()[0]
            warn(f"decoding without CUDA graphs, which failed their check ({cause})")
            self.failed = True
        else:
            step.replay = replay
        _restore(step, loaded)

    def _record(self, step: Step) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Graphs captured on one stream share cuBLAS's workspace, which lies in the memory of the first. On
        # torch's own stream, another sampler would free it under ours (pytorch issue 193402).
        if self._stream is None:
            self._stream = torch.cuda.Stream()
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture would leave us on its stream
            # Graphs can share memory, as no result lives in it. NCCL's threads may use CUDA meanwhile.
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            step.advance()
        self._memory = graph.pool()
        return graph.replay


def _trial(step: Step, run: Callable[[], None], loaded: list[Tensor]) -> list[Tensor]:
    _restore(step, loaded)
    for _ in range(min(_CHECKED_TOKENS, step.shape.round)):
        run()
    return [buffer.clone() for buffer in step.state()]


def _restore(step: Step, saved: list[Tensor]) -> None:
    for buffer, value in zip(step.state(), saved):
        buffer.copy_(value)
