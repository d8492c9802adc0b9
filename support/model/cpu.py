"""Speed on a CPU: how weights are laid out, and how memory is allocated. On a GPU none of it acts."""

import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


def lay_out_for_decoding(model: nn.Module) -> None:
    """Store weights column by column. A CPU's fp32 BLAS then takes a few rows through them much faster."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.weight.data = module.weight.data.T.contiguous().T


def packed_linears(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Faster forwards for a CPU's bf16 layers, good until the weights change. They give no gradient.

    oneDNN reorders the weights for every product, which is half the time of a small one. This does it once.
    """
    layers = []
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.bfloat16:
            layers.append(module)
    if not (layers and _packing_works(layers[0])):
        return {}
    return {layer: _packed(layer) for layer in layers}


def _packed(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    ops = torch.ops.mkldnn
    weight = ops._reorder_linear_weight(layer.weight, 16)  # laid out for about 16 rows, right for any
    return lambda x: ops._linear_pointwise(x, weight, layer.bias, "none", [], "")


def _packing_works(layer: nn.Linear) -> bool:
    """The operators are private to torch, so another version or CPU may lack or change them."""
    x = torch.linspace(-1, 1, 2 * layer.in_features).view(2, -1).bfloat16()
    try:
        return torch.allclose(_packed(layer)(x), layer(x), atol=0.01, rtol=0.02)
    except (AttributeError, RuntimeError, TypeError):
        return False


@contextlib.contextmanager
def forwarding(forwards: dict[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Inside, each of these modules computes the function given for it."""
    try:
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module in forwards:
            del module.forward


def tune_memory() -> None:
    """Large tensors come and go, and on Linux each would be faulted in afresh, 4 kB at a time."""
    if not torch.cuda.is_available() and (libc := _glibc()):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
        trim_threshold, mmap_max = -1, -4
        libc.mallopt(trim_threshold, -1)  # glibc then keeps what is freed
        libc.mallopt(mmap_max, 0)


def release_memory() -> None:
    """Between stages: drop the models that nothing uses, and return what the allocator has kept."""
    gc.collect()
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
