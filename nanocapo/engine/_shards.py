"""Arithmetic on gradients that FSDP has dealt out among the ranks, row by row."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from nanocapo import distributed
from nanocapo.model import local


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By name, those that get a gradient: under FSDP, this rank's rows."""
    if isinstance(model, FSDPModule):
        model.reshard()  # a pass without gradients leaves gathered copies of the embeddings and the head
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def local_rows(weight: Tensor) -> Tensor:
    """This rank's part of a factor that broadcasts over a whole parameter. FSDP cuts like `torch.chunk`."""
    if weight.ndim == 0 or len(weight) == 1:
        return weight
    rows = math.ceil(len(weight) / distributed.world_size())
    first = rows * distributed.rank()
    return weight[first : first + rows]


def all_dot(left: dict[str, Tensor | None], right: dict[str, Tensor | None]) -> float:
    """A collective: the dot product of two gradients, each given by parameter name."""
    products = []
    for name, ours in left.items():
        theirs = right[name]
        if ours is not None and theirs is not None:
            products.append(local(ours).flatten() @ local(theirs).flatten())
    dot = torch.stack(products).double().sum().item() if products else 0.0
    return distributed.all_sum({"dot": dot})["dot"]
