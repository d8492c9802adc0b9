"""A process that imports an outside agent once, and forks to run it for each connection to its socket.

    run --socket-- host --fork-- supervisor --fork-- agent, and whatever it starts

When the agent ends, or the run hangs up or dies, the supervisor kills all that is below it. This file imports
nothing of nanocapo's, so an agent's own modules may have any name.
"""

import asyncio
import contextlib
import ctypes
import importlib.util
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.context import ForkProcess
from typing import Any

import psutil

Agent = Callable[[str, str, str], Any]  # (question, base_url, api_key) -> answer
PR_SET_CHILD_SUBREAPER = 36


def load_agent(spec: dict[str, list[str]]) -> Agent:
    if "command" in spec:
        if not shutil.which(spec["command"][0]):
            raise FileNotFoundError(spec["command"][0])
        return lambda question, *_: run_command(spec["command"], question)
    file, name = spec["function"]
    sys.path.insert(0, os.path.dirname(file))
    source: Any = importlib.util.spec_from_file_location("outside_agent", file)
    module = sys.modules[source.name] = importlib.util.module_from_spec(source)  # type hints look there
    source.loader.exec_module(module)
    return getattr(module, name)


def run_command(command: list[str], question: str) -> str:
    with tempfile.TemporaryFile() as output:  # a pipe would be held open by a child left in the background
        if status := subprocess.run(command, input=question.encode(), stdout=output).returncode:
            raise RuntimeError(f"the command ended with status {status}")
        output.seek(0)
        return output.read().decode(errors="replace").strip()


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def play(agent: Agent, request: str, supervisor: socket.socket) -> None:
    question, base_url, api_key = json.loads(request)
    os.environ |= {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    try:
        answer = agent(question, base_url, api_key)
        answer = asyncio.run(answer) if asyncio.iscoroutine(answer) else answer
        outcome = {"answer": "" if answer is None else str(answer)}
    except BaseException as error:
        outcome = {"error": one_line(error)}
    sys.stdout.flush()  # before it is killed
    supervisor.sendall(json.dumps(outcome).encode() + b"\n")


def supervise(agent: Agent, run: socket.socket) -> None:
    if sys.platform == "linux":  # orphans then come to us, even those that left the process group
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ours, theirs = socket.socketpair()
    ForkProcess(target=play, args=(agent, run.makefile().readline(), theirs)).start()
    theirs.close()
    ready, _, _ = select.select([ours, run], [], [])
    outcome = ours.makefile("rb").readline() if ours in ready else b""
    while below := psutil.Process().children(recursive=True):
        for process in below:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()
    with contextlib.suppress(OSError):  # the run may be gone
        run.sendall(outcome)


def main() -> None:
    """The argument lists the agent, a listening socket, and a socket to the run, which says when it dies."""
    spec, listener_number, run_number = json.loads(sys.argv[1])
    listener = socket.socket(fileno=listener_number)
    run = socket.socket(fileno=run_number)
    try:
        agent = load_agent(spec)
    except BaseException as error:
        return run.sendall(one_line(error).encode() + b"\n")
    run.sendall(b"ready\n")
    while run not in select.select([listener, run], [], [])[0]:
        with listener.accept()[0] as connection:
            ForkProcess(target=supervise, args=(agent, connection)).start()


if __name__ == "__main__":
    main()
