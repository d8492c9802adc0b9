"""Looking at what passes through a model's modules."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn


@contextlib.contextmanager
def after_each(
    modules: Sequence[nn.Module], hook: Callable[[int, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call `hook(index, input, output)` after each module. A result replaces the output."""

    def call(index: int, _: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
        if not isinstance(output, tuple):
            return hook(index, inputs[0], output)
        changed = hook(index, inputs[0], output[0])
        return None if changed is None else (changed, *output[1:])

    with contextlib.ExitStack() as hooks:
        for index, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(functools.partial(call, index)))
        yield
