"""The launcher of an installed nanocapo: `nanocapo train ...`, or `torchrun -m nanocapo train ...`."""

import argparse
import importlib
import sys

from nanocapo import __version__, flags
from nanocapo.errors import run_command

COMMANDS = ("train", "sweep", "eval", "ask", "serve", "retriever", "capo", "ramp", "report")


def main() -> None:
    parser = argparse.ArgumentParser("nanocapo", description="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=f"nanocapo {__version__}")
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[0]
    if hasattr(flags, command):
        getattr(flags, command)()  # answers --help before the slow imports
    module = "run.report" if command == "report" else command
    run_command(importlib.import_module(f"nanocapo.{module}").main)


if __name__ == "__main__":
    main()
