"""Which faster forwards a model gets: those of _forwards.py and _products.py, and _packing.py's decoder.

The weights and their names stay as they are. A family that is not listed here, or that fails the parity
check, is left alone.
"""

import functools
from typing import Any

import torch
from torch import nn

from nanocapo import cpu
from nanocapo.engine import _native
from nanocapo.engine._customised import is_customised, is_rewritten
from nanocapo.engine._forwards import Forwards, Projection, module_forwards, never_join, side_by_side
from nanocapo.engine._native import CpuKernels
from nanocapo.engine._packing import PackedDecoder
from nanocapo.engine._parity import (
    declared_obstacle,
    gradients,
    prefill_and_decode,
    same_gradients,
    same_with,
)
from nanocapo.engine._products import linear_forwards
from nanocapo.errors import warn

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_NARROWEST_FOR_KERNELS = 256  # hidden size; for a test's tiny model, building them costs more than they save

_verdicts: dict[tuple[str, CpuKernels | None], bool] = {}  # of the parity check, by model config and kernels


def for_sampling(model: Any, kernels: CpuKernels | None) -> Forwards:
    """Forwards that are good until weights or hooks change. On a CPU they hold the weights, packed."""
    whole_decoder = _whole_decoder(model, kernels)
    already_packed = {module for decoder in whole_decoder for module in decoder.modules()}

    def join(*projections: nn.Module) -> Projection | None:
        if projections[0] in already_packed or any(map(is_customised, projections)):
            return None
        if product := cpu._packed_together(projections, kernels):
            already_packed.update(projections)
        return product

    by_module = module_forwards(model, join, kernels) if _is_replaceable(model) else {}
    other_linears = cpu.packed_linears(model, kernels, skip=already_packed)
    return whole_decoder | by_module | other_linears


def for_training(model: Any, kernels: CpuKernels | None = None) -> Forwards:
    """Forwards that give gradients. Each projection is still called, so hooks and adapters act."""
    by_module = module_forwards(model, never_join, kernels) if _is_replaceable(model) else {}
    in_fp32_kernels = kernels and kernels.dtype == torch.float32
    return by_module | (linear_forwards(model) if in_fp32_kernels else {})


def _is_replaceable(model: Any) -> bool:
    """All its modules are or none is, since our attention reads the angles in a form of its own."""
    if not _suits(model):
        return False
    decoder = model.base_model
    replaced = [decoder.rotary_emb, decoder.norm]
    for layer in decoder.layers:
        replaced += layer.children()
    return not any(map(is_rewritten, replaced))


def _suits(model: Any) -> bool:
    shape = model.config
    if shape.model_type not in _FAMILIES or shape._attn_implementation != "tree":
        return False
    return _passes_parity(shape, kernels=None)


def kernels_suit(shape: Any) -> bool:
    """By a model's config alone. They know one activation, and no window."""
    if shape.model_type not in _FAMILIES or shape.hidden_size < _NARROWEST_FOR_KERNELS:
        return False
    return shape.hidden_act == "silu" and not declared_obstacle(shape) and bool(_native._compiler())


def cpu_kernels(model: Any, dtype: torch.dtype | None = None) -> CpuKernels | None:
    """The kernels in _c/, for matmuls in `dtype`, if they can be built and this model should use them."""
    shape = model.config
    if model.device.type != "cpu" or not (kernels_suit(shape) and _suits(model)):
        return None
    head_dim = model.base_model.layers[0].self_attn.head_dim
    dtype = dtype or model.dtype
    kernels = _native.build(dtype, head_dim, shape.num_attention_heads, shape.num_key_value_heads)
    return kernels if kernels and _passes_parity(shape, kernels) else None


def training_kernels(model: Any, dtype: torch.dtype) -> CpuKernels | None:
    """Training in bf16 needs the fp32 build too: for its norms, and to check its gradients against."""
    exact = cpu_kernels(model, torch.float32)
    kernels = exact and cpu_kernels(model, dtype)
    return kernels if exact and kernels and _gradients_pass_parity(kernels, exact) else None


@functools.cache
def _gradients_pass_parity(kernels: CpuKernels, exact: CpuKernels) -> bool:
    if kernels is exact or same_gradients(kernels, exact):
        return True
    warn("training in bf16 without the CPU kernels, which failed their parity check")
    return False


def _passes_parity(shape: Any, kernels: CpuKernels | None) -> bool:
    key = (shape.to_json_string(), kernels)
    if key not in _verdicts:
        _verdicts[key] = _same_as_stock(shape, kernels)
        if not _verdicts[key]:
            swapped = "CPU kernels" if kernels else "faster modules"
            warn(f"running {shape.model_type} without the {swapped}, which failed their parity check")
    return _verdicts[key]


def _same_as_stock(shape: Any, kernels: CpuKernels | None) -> bool:
    def joined(model: Any) -> Forwards:
        return module_forwards(model, side_by_side, kernels)

    def apart(model: Any) -> Forwards:
        return module_forwards(model, never_join, kernels)

    def whole(model: Any) -> Forwards:
        return apart(model) | _whole_decoder(model, kernels)

    dtype = kernels.dtype if kernels else torch.float32
    trials = [(joined, prefill_and_decode)]
    if kernels:
        trials.append((whole, prefill_and_decode))
    if kernels and dtype == torch.float32:  # `training_kernels` checks the gradients in bf16
        trials.append((apart, gradients))
    return all(same_with(shape, swaps, dtype, trial) for swaps, trial in trials)


def _whole_decoder(model: Any, kernels: CpuKernels | None) -> Forwards:
    decoder = model.base_model
    if not (kernels and PackedDecoder.suits(kernels, decoder)):
        return {}
    return {decoder: PackedDecoder(kernels, decoder)}
