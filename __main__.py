"""The launcher of an installed nanocapo: `nanocapo train ...`, or `torchrun -m nanocapo train ...`.

The wheel puts every file under nanocapo/, and this puts that folder on the path, as a checkout would be.
"""

import runpy
import sys
from pathlib import Path

COMMANDS = ("train", "sweep", "eval", "ask", "serve", "retriever", "capo", "ramp")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: nanocapo {{{','.join(COMMANDS)}}} [--help] ...")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    home = Path(__file__).resolve().parent
    sys.path.insert(0, str(home))
    del sys.argv[0]
    runpy.run_path(str(home / f"{sys.argv[0]}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
