"""Whose fault it was: the user's, a service's or the policy's. Each has its own consequence."""

import functools
import importlib
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from types import ModuleType

from tqdm import tqdm

PLUG_IN_PREFIX = "plug_in_"  # of the module that a user's file is imported as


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


warn_once = functools.cache(warn)


def run_command(main: Callable[[], object]) -> None:
    """Run a script's `main`. Expected failures end in one line; bugs, ours or a plug-in's, in a traceback."""
    # Only in a command: a program that imports us keeps transformers' own messages.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if transformers := sys.modules.get("transformers"):  # it has read those already
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        sys.exit(128 + signal.SIGPIPE)
    except (UserError, ServiceError, OSError) as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, OSError) and any(name.startswith(PLUG_IN_PREFIX) for name in modules):
            raise
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
