"""nanocapo as a library: `from nanocapo import capo, losses, tree`. See docs/api.md.

The wheel holds this file as nanocapo/__init__.py. The scripts and users' plug-ins import one another by
plain names, such as `losses`. So this puts their folder on the path, and makes `nanocapo.losses` that module.
"""

import sys
from pathlib import Path

_HOME = Path(__file__).resolve().parent
_NAMES = {"support"} | {file.stem for file in _HOME.glob("[!_]*.py")}


def _plain_name(name: str) -> str | None:
    package, _, plain = name.partition(".")
    return plain if package == __name__ and plain.partition(".")[0] in _NAMES else None


def _install() -> None:
    for name in sorted(_NAMES & sys.modules.keys()):
        file = getattr(sys.modules[name], "__file__", None) or ""
        if not Path(file).resolve().is_relative_to(_HOME):
            raise ImportError(f"nanocapo has a module named {name}, but {file} has that name; rename it")
    sys.path.insert(0, str(_HOME))

    from support._aliases import serve_aliases

    serve_aliases(_plain_name)


_install()
