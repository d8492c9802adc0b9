"""The launcher of an installed nanocapo: `nanocapo train ...`, or `torchrun -m nanocapo train ...`."""

import importlib
import sys

from nanocapo import __version__
from nanocapo.errors import run_command

COMMANDS = ("train", "sweep", "eval", "ask", "serve", "retriever", "capo", "ramp", "report")


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(f"nanocapo {__version__}")
        return
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: nanocapo {{{','.join(COMMANDS)}}} [--help] ..., or nanocapo --version")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    del sys.argv[0]
    module = "run.report" if sys.argv[0] == "report" else sys.argv[0]
    run_command(importlib.import_module(f"nanocapo.{module}").main)


if __name__ == "__main__":
    main()
