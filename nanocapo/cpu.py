"""Speed on a CPU: how weights are laid out, and how memory is allocated."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanocapo.engine._customised import is_rewritten
from nanocapo.engine._native import CpuKernels
from nanocapo.engine._packing import PackedLinear

_SMALLEST_PACKED = 2**16  # weights of a layer; below this, the call costs more than packing saves
_CACHED_SHAPES = 128  # enough for one pack's forward and backward pass


def _settle_vector_math() -> None:
    """Make the first call of each of MKL's vector functions on one thread.

    If two threads make it at once, one may compute in low precision: pytorch/pytorch#188792. That would now
    and then fail a parity check, and make a run differ from its repeat.
    """
    one, out = torch.from_numpy(np.ones((2, 1), np.float32))  # torch must not allocate yet; see `tune_memory`
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
        function(one, out=out)


_settle_vector_math()


def lay_out_for_decoding(model: nn.Module) -> None:
    """Store weights column by column. A CPU's fp32 BLAS then takes a few rows through them much faster."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.weight.data = module.weight.data.T.contiguous().T


def packed_linears(
    model: nn.Module, kernels: CpuKernels | None = None, skip: Container[nn.Module] = ()
) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Faster forwards for a CPU's linear layers, good until the weights change. They give no gradient."""
    forwards = {}
    for module in model.modules():
        if module not in skip and (packed := _packed_together([module], kernels)):
            forwards[module] = packed
    return forwards


def _packed_together(layers: Sequence[Any], kernels: CpuKernels | None) -> Callable[[Tensor], Tensor] | None:
    """One product that gives these layers' outputs side by side, or None if they cannot be packed.

    oneDNN reorders the weights for every product, which is half the time of a small one. This does it once.
    """
    for layer in layers:
        if type(layer) is not nn.Linear or is_rewritten(layer) or not layer.weight.is_cpu:
            return None
    weight = layers[0].weight
    if weight.numel() < _SMALLEST_PACKED:
        return None
    if kernels and PackedLinear.suits(kernels, layers[0]):
        return PackedLinear(kernels, layers)
    if not _packing_works(weight.dtype):
        return None
    if len(layers) == 1:
        return _packed(layers[0].weight, layers[0].bias)
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return _packed(weight, bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    ops = torch.ops.mkldnn
    weight = ops._reorder_linear_weight(weight, 16)  # laid out for about 16 rows, right for any
    linear = ops._linear_pointwise.default
    return lambda x: linear(x, weight, bias, "none", [], "")


@functools.cache
def _packing_works(dtype: torch.dtype) -> bool:
    """The operators are private to torch, so another version or CPU may lack or change them."""
    weight = torch.arange(64 * 32).view(64, 32).sin().to(dtype)
    x, bias = weight[:3], weight[:, 0].contiguous()
    try:
        return torch.allclose(_packed(weight, bias)(x), F.linear(x, weight, bias), atol=0.01, rtol=0.02)
    except (AttributeError, RuntimeError, TypeError):
        return False


@contextlib.contextmanager
def forwarding(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside, each of these modules computes the function given for it."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module, own in earlier.items():
            del module.forward
            if own:
                module.forward = own


def tune_memory(huge_pages: bool = True) -> None:
    """Large tensors come and go, and on Linux each would be faulted in afresh, 4 kB at a time."""
    if not torch.cuda.is_available() and (libc := _glibc()):
        # torch reads this once, as it allocates its first tensor.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1" if huge_pages else "0")
        trim_threshold, mmap_max = -1, -4  # the numbers of two options in malloc.h
        libc.mallopt(trim_threshold, -1)  # glibc then keeps what is freed
        libc.mallopt(mmap_max, 0)
        _keep_few_shapes()


def _keep_few_shapes() -> None:
    """oneDNN and torch's wrapper of it each keep the code for 1,024 shapes of products, unless told first.

    A pack's shapes seldom come again, and their many small blocks fragment the heap and slow every malloc.
    """
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, str(_CACHED_SHAPES))


def release_memory() -> None:
    """Drop the models that nothing uses, and return what the allocator has kept."""
    gc.collect()
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
