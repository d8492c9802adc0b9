"""Whose fault it was: the user's, a service's or the policy's. Each has its own consequence."""

import importlib
import os
import re
import signal
import sys
from collections.abc import Callable
from types import ModuleType

from tqdm import tqdm


class UserError(Exception):
    """A mistake in a command, config or file. The message is one line: the cause, then the fix."""


class ServiceError(Exception):
    """A retriever, endpoint or outside agent failed. The episode is void: counted, never scored."""


class PolicyFailure(Exception):
    """The agent ends without an answer. The episode is scored, with `status` as its status."""

    def __init__(self, status: str) -> None:
        super().__init__(status)
        self.status = status


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"this needs {module}: run pip install '.[{extra}]' in a nanocapo clone") from None


def printable(text: str) -> str:
    """Text from a file or a model, with no control character to act on the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def warn(message: str) -> None:
    tqdm.write(f"warning: {printable(message)}", file=sys.stderr)  # clear of any progress bar


def run_command(main: Callable[[], object]) -> None:
    """Run a script's `main`. Expected failures end in one line; only bugs get a traceback."""
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        sys.exit(128 + signal.SIGPIPE)
    except (UserError, ServiceError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
