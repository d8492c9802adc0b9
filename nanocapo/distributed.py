"""The processes of a run. With plain `python` there is one, and all of this does nothing.

Ranks meet on a gloo group of their own: one may wait a whole rollout for another, and NCCL would time out.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nanocapo.errors import UserError

T = TypeVar("T")
_meeting: Any = None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def pick_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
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
    return items[len(items) * rank() // world_size() : len(items) * (rank() + 1) // world_size()]


# Collectives: every rank must call them, in the same order, or the run hangs.


def all_gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_meeting)
    return values


def all_sum(values: dict[str, float]) -> dict[str, float]:
    """Sums over ranks, added in rank order so that every rank gets the same bits."""
    sums: dict[str, float] = {}
    for part in all_gather(values):
        for key, value in part.items():
            sums[key] = sums.get(key, 0.0) + value
    return dict(sorted(sums.items()))


def broadcast_from_main(work: Callable[[], T]) -> T:
    """The main rank does the work, such as writing a file. The others wait, and get its result."""
    result: Any = work() if is_main() else None
    return all_gather(result)[0]


# The same, as an earlier release named them.
gather = all_gather
total = all_sum
on_main = broadcast_from_main
