"""One module under two names, so that its classes, caches and patches exist only once."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder(MetaPathFinder, Loader):
    def __init__(self, real_name: Callable[[str], str | None]) -> None:
        self.real_name = real_name

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        real_name = self.real_name(name)
        return ModuleSpec(name, self, loader_state=real_name) if real_name else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        # The import system hands out whatever it finds here once this returns.
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def serve_aliases(real_name: Callable[[str], str | None]) -> None:
    """From now on, importing a name gives the module `real_name(name)`, unless that is None."""
    sys.meta_path.insert(0, _Finder(real_name))
