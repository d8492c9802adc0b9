"""How much of what a stage learned is left once its weights are rounded to bf16.

A model that was published in bf16 starts on that format's grid, so a change of under half a step rounds back
to the start. Sampler and trainer then agree on the old weights, and no metric shows it.
"""

from typing import Any

import torch
from torch import Tensor

from nanocapo.errors import warn

_SAMPLE = 4096  # numbers of each weight; stored fingerprints depend on it
_LEAST_SHARE = 0.5


def spread(weight: Tensor) -> Tensor:
    """Evenly spaced numbers of it. The stride is odd, so that they are not all of one column."""
    return weight.detach().flatten()[:: weight.numel() // _SAMPLE | 1]


def sample_matrices(model: Any) -> Tensor:
    return torch.cat([spread(weight) for weight in model.parameters() if weight.ndim > 1])


def warn_if_rounded_away(start: Tensor, end: Tensor) -> None:
    change = (end - start).double()
    if not change.any():
        return
    rounded_change = end.bfloat16().double() - start.bfloat16().double()
    share = float(rounded_change @ change / (change @ change))
    if share < _LEAST_SHARE:
        warn(
            f"only {share:.0%} of this stage's change to the weights survives rounding to bf16, so its "
            "scores understate it; score it with precision=fp32, or train with a higher optim.lr"
        )
