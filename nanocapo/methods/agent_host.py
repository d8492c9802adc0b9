"""A process that imports an outside agent once, and forks to run it for each connection to its socket.

    run --socket-- host --fork-- keeper --fork-- agent, and whatever it starts

When the agent ends, or the run hangs up or dies, the keeper kills all that is below it. This file imports
nothing of nanocapo's, so an agent's own modules may have any name.
"""

import asyncio
import contextlib
import ctypes
import importlib.util
import inspect
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

Agent = Callable[[str, str, str], Any]  # (question, base_url, api_key) -> answer
PR_SET_CHILD_SUBREAPER = 36


def load_agent(spec: dict[str, Any]) -> Agent:
    if "command" in spec:
        return lambda question, *_: run_command(spec["command"], question)
    sys.path.insert(0, str(Path(spec["file"]).parent))
    source: Any = importlib.util.spec_from_file_location("outside_agent", spec["file"])
    module = importlib.util.module_from_spec(source)
    sys.modules[source.name] = module  # type hints and pickle look its names up there
    source.loader.exec_module(module)
    return getattr(module, spec["function"])


def run_command(command: list[str], question: str) -> str:
    with tempfile.TemporaryFile() as output:  # a pipe would be held open by a child left in the background
        status = subprocess.run(command, input=question.encode(), stdout=output).returncode
        if status:
            raise RuntimeError(f"the command ended with status {status}")
        output.seek(0)
        return output.read().decode(errors="replace").strip()


def attempt(agent: Agent, job: dict[str, str]) -> dict[str, str]:
    os.environ |= {"OPENAI_BASE_URL": job["base_url"], "OPENAI_API_KEY": job["api_key"]}
    try:
        answer = agent(job["question"], job["base_url"], job["api_key"])
        answer = asyncio.run(answer) if inspect.iscoroutine(answer) else answer
        return {"answer": "" if answer is None else str(answer)}
    except BaseException as error:
        return {"error": f"{type(error).__name__}: {error}"}


def fork(work: Callable[..., object], *arguments: Any) -> None:
    if os.fork() == 0:
        try:
            work(*arguments)
            sys.stdout.flush()
        finally:
            os._exit(0)


def keep(agent: Agent, connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if sys.platform == "linux":  # orphans then come to us, even those that left the process group
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    job = json.loads(connection.makefile().readline())
    ours, theirs = socket.socketpair()

    def work() -> None:
        outcome = attempt(agent, job)
        sys.stdout.flush()
        theirs.sendall(json.dumps(outcome).encode() + b"\n")

    fork(work)
    theirs.close()
    ready, _, _ = select.select([ours, connection], [], [])
    outcome = ours.makefile("rb").readline() if ours in ready else b""
    while below := psutil.Process().children(recursive=True):
        for process in below:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()
    connection.sendall(outcome)


def main() -> None:
    """Arguments: the agent as JSON, a listening socket, and a socket to the run, which says when it dies."""
    listener, run = (socket.socket(fileno=int(number)) for number in sys.argv[2:4])
    try:
        agent = load_agent(json.loads(sys.argv[1]))
    except BaseException as error:
        return run.sendall(" ".join(f"{type(error).__name__}: {error}".split()).encode() + b"\n")
    run.sendall(b"ready\n")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps the keepers
    while run not in select.select([listener, run], [], [])[0]:
        with listener.accept()[0] as connection:
            fork(keep, agent, connection)


if __name__ == "__main__":
    main()
