"""The CPU kernels of _native.c, as functions of tensors. They give no gradient.

A decode step's tensors are small, so in PyTorch most of its time outside the matmuls goes on calling
operators, and on copying each row's keys out of the pool. The kernels save that; nothing needs them.
"""

import functools
import platform
import shutil
import subprocess
import tempfile
from ctypes import CDLL, c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from support.errors import warn
from support.model._kernels import Rectangle

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
# Enough to vectorise sums. -ffast-math would also change how the whole process treats tiny numbers.
_FLAGS += ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno"]


class CpuKernels:
    """Built for one dtype and one shape of attention heads."""

    def __init__(self, library: CDLL, dtype: torch.dtype, heads: int) -> None:
        self.library = library
        self.dtype = dtype
        self.heads = heads

    def rms_norm(self, weight: Tensor, eps: float, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        width = x.shape[-1]
        rows = x.numel() // width
        self.library.rms_norm(
            *_addresses(self.dtype, out, x, weight), c_int64(rows), c_int64(width), c_float(eps)
        )
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[1, N, 2 x units] -> [1, N, units]."""
        _, rows, both = gate_up.shape
        units = both // 2
        out = gate_up.new_empty(1, rows, units)
        self.library.swiglu(*_addresses(self.dtype, out, gate_up), c_int64(rows), c_int64(units))
        return out

    def decode(self, module: Any, qkv: Tensor, angles: tuple[Tensor, Tensor], layout: Rectangle) -> Tensor:
        """qkv [1, B, H + 2 Hkv, d], not yet rotated -> [1, B, H x d]. Keys and values join the pool."""
        rows, width = layout.paths.shape
        keys, values = layout.pool[module.layer_idx].unbind()
        out = qkv.new_empty(1, rows, self.heads * qkv.shape[-1])
        self.library.decode(
            *_addresses(self.dtype, out, qkv, *angles, keys, values),
            *_addresses(torch.long, layout.paths, layout.positions),
            c_int64(rows),
            c_int64(width),
            c_float(module.scaling),
        )
        return out

    def draw(self, logits: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """As `_decoding.draw`."""
        rows, vocab = logits.shape
        tokens = torch.empty(rows, 1, dtype=torch.long)
        logprobs = torch.empty(rows, 1, dtype=torch.float32)
        self.library.draw(
            *_addresses(torch.long, tokens),
            *_addresses(torch.float32, logprobs, temperature, uniform),
            *_addresses(self.dtype, logits),
            c_int64(rows),
            c_int64(vocab),
        )
        return tokens, logprobs


def _addresses(dtype: torch.dtype, *tensors: Tensor) -> list[c_void_p]:
    """C gets bare addresses, and would read any other tensor as if it were one of these."""
    addresses = []
    for tensor in tensors:
        if tensor.dtype != dtype or not tensor.is_contiguous():
            raise TypeError(f"a CPU kernel was given something other than a contiguous tensor of {dtype}")
        addresses.append(c_void_p(tensor.data_ptr()))
    return addresses


@functools.cache
def build(dtype: torch.dtype, head_dim: int, heads: int, kv_heads: int) -> CpuKernels | None:
    """None if they cannot be built. It takes a second, and is for this very CPU, so no file is kept."""
    compiler = _compiler()
    if not compiler or dtype not in (torch.float32, torch.bfloat16):
        return None
    sizes = {"BF16": dtype == torch.bfloat16, "D": head_dim, "KV_HEADS": kv_heads, "GROUP": heads // kv_heads}
    defines = [f"-D{name}={size:d}" for name, size in sizes.items()]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a loaded file
        library = f"{folder}/native.so"
        command = [compiler, *_FLAGS, *defines, str(_SOURCE), "-o", library, "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
            return CpuKernels(CDLL(library), dtype, heads)
        except (subprocess.CalledProcessError, OSError) as error:
            cause = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[0]
            warn(f"sampling with PyTorch's slower operators, as the CPU kernels could not be built ({cause})")
            return None


def _compiler() -> str | None:
    """The kernels need glibc's vector functions, and OpenMP, which a Mac's compiler lacks."""
    return shutil.which("cc") if platform.libc_ver()[0] == "glibc" else None
