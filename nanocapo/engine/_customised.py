"""Where a user's own code acts inside a model. A faster forward must neither replace that nor skip it."""

from typing import Any

from torch import nn
from torch.nn.modules import module as every_module  # it holds the hooks that are registered for all

_STOCK = (nn.Embedding, nn.Linear, nn.ModuleList, nn.SiLU)


def is_rewritten(module: nn.Module) -> bool:
    """Whether it has a class or a forward that a stock Llama's modules do not, as an adapter has."""
    is_stock = type(module) in _STOCK or type(module).__module__.startswith("transformers.")
    return not is_stock or "forward" in vars(module)


def is_customised(module: nn.Module) -> bool:
    """Whether it must be called, and not folded into a larger kernel."""
    own_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    global_hooks = every_module._global_forward_hooks or every_module._global_forward_pre_hooks
    return bool(own_hooks or global_hooks) or is_rewritten(module)


def customisations(model: nn.Module) -> dict[nn.Module, Any]:
    """It differs once a module is hooked, unhooked or rewritten."""
    found = {}
    for module in filter(is_customised, model.modules()):
        hooks = [*module._forward_pre_hooks, *module._forward_hooks]  # their ids
        found[module] = type(module), vars(module).get("forward"), hooks
    return found


def is_plain_silu(activation: nn.Module) -> bool:
    """The only activation that the CPU kernels know."""
    return type(activation).__name__ in ("SiLU", "SiLUActivation") and not is_customised(activation)
