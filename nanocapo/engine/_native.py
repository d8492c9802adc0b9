"""The CPU kernels in _c/, built and called as functions of tensors. _gradients.py adds their backward passes.

In PyTorch, much of a small model's time goes on calling operators, on passes over memory that could be one,
and on copying keys out of the pool. The kernels save that; nothing needs them.
"""

import functools
import os
import platform
import shutil
import subprocess
import tempfile
from ctypes import CDLL, Structure, byref, c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanocapo.engine._kernels import Rectangle
from nanocapo.errors import warn

_SOURCES = Path(__file__).with_name("_c")
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
# Enough to vectorise loops. -ffast-math would reorder a tile's sums, which halves its speed.
_FLAGS += ["-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno"]
_PANEL = 32  # queries that are attended together; see _c/heads.h

Angles = tuple[Tensor, Tensor]  # cos and signed sin, [N, 1, d] each


class _Context(Structure):  # of _c/kernels.h
    _fields_ = (
        ("tokens", c_int64),
        *[(name, c_void_p) for name in ("cos", "signed_sin", "keys", "values", "nodes", "paths")],
        ("scale", c_float),
        ("panels", c_void_p),
        ("panel_count", c_int64),
        ("positions", c_void_p),
        ("width", c_int64),
    )


class CpuKernels:
    """Built for one dtype and one shape of attention heads."""

    def __init__(self, library: CDLL, dtype: torch.dtype, head_dim: int, heads: int, kv_heads: int) -> None:
        self.library = library
        self.dtype = dtype
        self.head_dim = head_dim
        self.heads = heads
        self.kv_heads = kv_heads

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a model which trains through them can be copied or pickled."""
        return build, (self.dtype, self.head_dim, self.heads, self.kv_heads)

    def in_dtype(self, dtype: torch.dtype) -> "CpuKernels":
        """A model that trains in bf16 has some tensors in fp32, so it needs both builds."""
        kernels = build(dtype, self.head_dim, self.heads, self.kv_heads)
        if not kernels:
            raise TypeError(f"there are no CPU kernels for {dtype}")
        return kernels

    def call(self, name: str, *arguments: Any) -> int:
        return getattr(self.library, name)(*map(_to_c, arguments))

    def check(self, *tensors: Tensor) -> None:
        """C gets bare addresses, and would read any other dtype as if it were ours."""
        for tensor in tensors:
            if tensor.dtype != self.dtype:
                raise TypeError(f"a CPU kernel that was built for {self.dtype} was given {tensor.dtype}")

    def rms_norm(self, weight: Tensor, eps: float, x: Tensor) -> Tensor:
        self.check(weight, x)
        x = x.contiguous()
        out = torch.empty_like(x)
        width = x.shape[-1]
        self.call("rms_norm", out, x, weight, x.numel() // width, width, float(eps))
        return out

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) * up, each [..., units]. They may be the halves of one tensor."""
        self.check(gate, up)
        out = gate.new_empty(gate.shape)
        gate, up = gate.flatten(0, -2), up.flatten(0, -2)
        if (gate.shape, gate.stride()) != (up.shape, up.stride()):
            raise TypeError("a CPU kernel was given a gate and an up that are laid out differently")
        self.call("swiglu", out, gate[0], up[0], *gate.shape, gate.stride(0))
        return out

    def context(self, angles: Angles, pool: Tensor, layout: Any, scale: float) -> _Context:
        """What one layer's attention needs. It holds only addresses, so the arguments must outlive it."""
        self.check(*angles)
        cos, signed_sin = map(_address, angles)
        context = _Context(len(layout.nodes), cos, signed_sin, nodes=_indices(layout.nodes), scale=scale)
        self.point_at(context, pool)
        if isinstance(layout, Rectangle):
            context.paths = _indices(layout.paths)
            context.positions = _indices(layout.positions)
            context.width = layout.paths.shape[1]
        else:
            if layout.keys.max() >= pool.shape[1]:
                raise IndexError("a path has a node that is not in the pool")
            panels = layout.panels(_PANEL * self.kv_heads // self.heads)
            context.paths = _indices(layout.keys)
            context.panels = _address(panels)
            context.panel_count = len(panels)
        return context

    def point_at(self, context: _Context, pool: Tensor) -> None:
        """Make it serve another layer, whose pool has the same shape."""
        self.check(pool)
        context.keys = _address(pool)
        context.values = context.keys + pool.nbytes // 2

    def attend(self, qkv: Tensor, context: _Context) -> tuple[Tensor, Tensor, Tensor]:
        """qkv [1, N, H + 2 Hkv, d], not yet rotated -> [1, N, H x d], and two tensors for its gradient."""
        self.check(qkv)
        _, tokens, _, d = qkv.shape
        out = qkv.new_empty(1, tokens, self.heads * d, dtype=torch.float32)  # it holds partial sums too
        queries = torch.empty_like(out)
        log_totals = queries.new_empty(tokens, self.heads)
        self.call("attend", out, queries, log_totals, qkv, context)
        return out.to(self.dtype), queries, log_totals

    def draw(self, logits: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """As `_decoding.draw`."""
        self.check(logits)
        logits = logits.contiguous()
        rows, vocab = logits.shape
        tokens = torch.empty(rows, 1, dtype=torch.long)
        logprobs = torch.empty(rows, 1, dtype=torch.float32)
        self.call("draw", tokens, logprobs, temperature.float(), uniform.float(), logits, rows, vocab)
        return tokens, logprobs


def _to_c(argument: Any) -> Any:
    if isinstance(argument, int):
        return c_int64(argument)
    if isinstance(argument, float):
        return c_float(argument)
    if isinstance(argument, Structure):
        return byref(argument)
    return c_void_p(_address(argument)) if isinstance(argument, Tensor) else argument


def _address(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise TypeError("a CPU kernel was given something other than a contiguous tensor on the CPU")
    return tensor.data_ptr()


def _indices(tensor: Tensor) -> int:
    if tensor.dtype != torch.long:
        raise TypeError(f"a CPU kernel was given indices in {tensor.dtype}")
    return _address(tensor)


@functools.cache
def build(dtype: torch.dtype, head_dim: int, heads: int, kv_heads: int) -> CpuKernels | None:
    """None if they cannot be built. It takes two seconds, and is for this very CPU, so no file is kept."""
    compiler = _compiler()
    if not compiler or dtype not in (torch.float32, torch.bfloat16) or heads > _PANEL * kv_heads:
        return None
    sizes = {"BF16": dtype == torch.bfloat16, "D": head_dim, "KV_HEADS": kv_heads, "GROUP": heads // kv_heads}
    defines = [f"-D{name}={size:d}" for name, size in sizes.items()]
    sources = sorted(map(str, _SOURCES.glob("*.c")))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # NFS keeps a loaded file
        library = f"{folder}/native.so"
        command = [compiler, *_FLAGS, *defines, f"-DPANEL={_PANEL}", *sources, "-o", library, "-lm"]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
            return CpuKernels(CDLL(library), dtype, head_dim, heads, kv_heads)
        except (subprocess.CalledProcessError, OSError) as error:
            cause = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[0]
            warn(
                f"computing with PyTorch's slower operators, as the CPU kernels could not be built ({cause})"
            )
            return None


def _compiler() -> str | None:
    """The kernels need OpenMP, which a Mac's compiler lacks, and have been tried only with glibc."""
    if os.environ.get("NANOCAPO_CPU_KERNELS") == "0":
        return None
    return shutil.which("cc") if platform.libc_ver()[0] == "glibc" else None
