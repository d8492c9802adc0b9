"""What only a CPU needs: allocator settings, and oneDNN's packed weights for sampling."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
SMALLEST_PACKED = 2**16  # weights of a layer; below this, the call costs more than packing saves

# If two threads make the first call of one of MKL's vector functions at once, one may compute in low
# precision (pytorch/pytorch#188792), and a run would differ from its repeat. So make those calls now.
_one, _out = torch.from_numpy(np.ones((2, 1), np.float32))  # torch must not allocate yet; see `tune_memory`
for _function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
    _function(_one, out=_out)


def tune_memory(huge_pages: bool = True) -> None:
    """Large tensors come and go, and on Linux each would be faulted in afresh, 4 kB at a time."""
    if torch.cuda.is_available() or not GLIBC:
        return
    # torch reads this once, as it allocates its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if huge_pages else "0")
    trim_threshold, mmap_max = -1, -4  # the numbers of two options in malloc.h
    GLIBC.mallopt(trim_threshold, -1)  # glibc then keeps what is freed
    GLIBC.mallopt(mmap_max, 0)
    # oneDNN keeps code for 1,024 shapes. A pack's seldom come again, and they fragment the heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")


def release_memory() -> None:
    """Drop the models that nothing uses, and return what the allocator has kept."""
    gc.collect()
    if GLIBC:
        GLIBC.malloc_trim(0)


def pack_linears(model: Any) -> dict[nn.Module, Callable[..., Any]]:
    """oneDNN's own product for each linear layer, good until the weights change. It gives no gradient.

    oneDNN otherwise reorders the weights for every product, which is half the time of a small one.
    """
    onednn = torch.ops.mkldnn
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return {}
    if model.dtype == torch.bfloat16 and not onednn._is_mkldnn_bf16_supported():
        return {}
    products: dict[nn.Module, Callable[..., Any]] = {}
    for layer in model.modules():
        is_stock = type(layer) is nn.Linear and "forward" not in vars(layer)
        if is_stock and layer.weight.numel() >= SMALLEST_PACKED:
            packed = onednn._reorder_linear_weight(layer.weight, 16)  # laid out for about 16 rows
            products[layer] = functools.partial(
                onednn._linear_pointwise.default,
                W=packed,
                B=layer.bias,
                attr="none",
                scalars=[],
                algorithm="",
            )
    return products


@contextlib.contextmanager
def using(products: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    try:
        for layer, product in products.items():
            layer.forward = product
        yield
    finally:
        for layer in products:
            del layer.forward
