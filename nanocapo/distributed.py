"""The processes of a run. With plain `python` there is one, and all of this does nothing.

Ranks meet on a gloo group of their own: one may wait a whole rollout for another, and NCCL would time out.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from nanocapo.errors import UserError

T = TypeVar("T")
_meeting: Any = None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def device_type(setting: str) -> str:
    if setting == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return setting


def pick_device(setting: str) -> torch.device:
    if device_type(setting) == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("torch sees no GPU; install a build for this driver's CUDA, or set device=cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"GPU {index} does not exist; start fewer processes, or set device=cpu")
    return torch.device("cuda", index)


@contextlib.contextmanager
def joined(device_setting: str) -> Iterator[None]:
    """Join the other ranks, if torchrun started us."""
    global _meeting
    device = pick_device(device_setting)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        yield
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    _meeting = dist.new_group(backend="gloo", timeout=timedelta(hours=24))
    yield
    all_gather(None)  # a rank that leaves early can close a socket that another still reads
    dist.destroy_process_group()  # not after an error: it could wait on ranks that torchrun is about to stop
    _meeting = None  # this ends its threads; one that frees a tensor while Python exits aborts the process


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's slice. Slices are contiguous, so a group's members mostly share one KV pool."""
    start = len(items) * rank() // world_size()
    end = len(items) * (rank() + 1) // world_size()
    return items[start:end]


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a tensor that FSDP may have sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(factor: Tensor) -> Tensor:
    """This rank's part of a factor that broadcasts over a whole parameter. FSDP cuts like `torch.chunk`."""
    if factor.ndim == 0 or len(factor) == 1:
        return factor
    rows = math.ceil(len(factor) / world_size())
    return factor[rows * rank() : rows * (rank() + 1)]


def trained_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    if hasattr(model, "reshard"):  # under FSDP, a pass without gradients leaves some weights gathered
        model.reshard()
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


# Collectives: every rank must call them, in the same order, or the run hangs.


def all_gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_meeting)
    return values


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the work inside fails on one rank it fails on all, which can then save a checkpoint together."""
    try:
        yield
    except Exception as error:
        all_gather(f"rank {rank()} failed: {error!r}")
        raise
    for failure in all_gather(""):
        if failure:
            raise UserError(failure)


def broadcast_from_main(work: Callable[[], T]) -> T:
    """The main rank does the work, such as writing a file. The others wait, and get its result."""
    with failing_together():
        result: Any = work() if is_main() else None
    return all_gather(result)[0]


def whole(tensor: Tensor) -> Tensor:
    """All rows of a tensor that FSDP may have sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def all_dot(left: dict[str, Tensor], right: dict[str, Tensor]) -> float:
    """The dot product of two sharded gradients, each given by parameter name."""
    products = []
    for name in left:
        if name in right:
            products.append(local(left[name]).flatten() @ local(right[name]).flatten())
    dot = torch.stack(products).double().sum().item() if products else 0.0
    return sum(all_gather(dot))
