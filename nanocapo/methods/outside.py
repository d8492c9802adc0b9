"""Train an agent that has never heard of nanocapo: it gets a base URL and a key, and returns its answer.

    harness: {name: outside.py:agent, function: my_agent.py:answer}     # answer(question, base_url, api_key)
    harness: {name: outside.py:agent, command: [node, agent.js]}        # question on stdin, answer on stdout

Its requests become `env.chat` calls, so they join the same batches, tries and CAPO labels as any other.
chat_server.py takes the requests, and agent_host.py runs the agent. See docs/agents.md.
"""

import asyncio
import atexit
import contextlib
import functools
import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveFloat, PositiveInt

from nanocapo.actions import defuse
from nanocapo.chat_server import Account, ChatRequest, ChatServer, SearchRequest
from nanocapo.config import Config, load_stages
from nanocapo.endpoint import listen
from nanocapo.errors import PolicyFailure, ServiceError, UserError, require, warn_once
from nanocapo.plugins import find_function
from nanocapo.records import Env, Passage, Reply
from nanocapo.rollout import EpisodeEnv, latest_call

TICK = 0.1  # seconds
# The endpoint's error codes for a limit that the policy has run into, and the episode's status for each.
LIMITS = {"context_length_exceeded": "length", "out_of_turns": "out_of_turns"}


def _found(function: str) -> str:
    find_function(function)  # as the config is checked, so that a typo need not wait for an episode
    return function


async def agent(
    question: str,
    env: EpisodeEnv,
    function: Annotated[str, AfterValidator(_found)] | None = None,
    command: str | list[str] | None = None,
    actions: Sequence[str] = (),
    timeout: PositiveFloat = 120.0,
    max_calls: PositiveInt = 64,
    on_error: Literal["void", "score"] = "void",
) -> str:
    """`actions` are the tag names that CAPO routes; tool names always are. `timeout` counts only the seconds
    that the agent is not waiting for us. `on_error: score` blames the policy when the agent crashes or hangs.
    """
    config = env.runtime.config
    command = shlex.join(command) if isinstance(command, list) else command
    server, host = _start(function, command, _key_variables(config), config.out)
    key = secrets.token_urlsafe(24)
    relay = Relay(env, actions, max_calls)
    account = server.accounts[key] = Account(relay.chat, relay.search, env.roles)
    try:
        outcome = await _run(host, [question, server.url, key], account, timeout)
    finally:
        del server.accounts[key]
        for _, future in account.requests:
            future.cancel()

    # Frameworks catch a tool's errors, so an agent may answer though a part of it never ran.
    limit = None
    for refusal in account.refusals:
        if refusal.code in ("invalid_settings", "model_not_found"):
            raise ServiceError(f"the agent's request failed: {refusal.message}")
        if refusal.code in LIMITS:
            limit = LIMITS[refusal.code]
        elif "answer" in outcome and refusal.status < 500:  # an outage has voided it
            warn_once(f"the agent went on after a request was refused ({refusal.message}), and is scored")
    if "answer" in outcome:
        answer = outcome["answer"]
        return relay.conclusions.get(answer.strip(), answer)
    if limit:
        raise PolicyFailure(limit)
    cause = "the agent failed: " + outcome["error"].replace(key, "[key]")[:300]
    if on_error == "void" or account.refusals or not relay.chats:  # the last two cannot be the policy's doing
        raise ServiceError(cause)
    env.notes["error"] = cause
    raise PolicyFailure("agent_error")


@dataclass
class Relay:
    """Passes one episode's requests on to its env."""

    env: Env
    tags: Sequence[str]
    max_calls: int
    chats: int = 0
    searches: int = 0
    histories: dict = field(default_factory=dict)  # role -> the session and the messages of each chat
    conclusions: dict = field(default_factory=dict)  # a reply -> the same without its thought, as an answer
    open_actions: list = field(default_factory=list)  # each as (session, call, action)

    async def chat(self, request: ChatRequest) -> Reply:
        self.chats += 1
        if self.chats > self.max_calls:
            raise PolicyFailure("out_of_turns")

        # The session is that of the latest chat which this one goes on from; else new, as for a sub-agent.
        messages = request.chat
        session = request.model
        history = self.histories.setdefault(request.model, [])
        if history:
            session += f"-{len(dict(history)) + 1}"
        for name, earlier in history:
            if messages[:-1][: len(earlier)] == earlier:
                session = name
        history.append((session, messages))

        self._credit_author(messages[-1]["content"])
        reply = await self.env.chat(messages, session=session, actions=self.tags, **request.options)
        if reply.conclusion != reply.text.strip():
            self.conclusions[reply.text.strip()] = reply.conclusion
        self.open_actions = [entry for entry in self.open_actions if entry[0] != session]
        self.open_actions += [(session, latest_call.get(), action) for action in reply.actions]
        return reply

    async def search(self, request: SearchRequest) -> list[Passage]:
        self.searches += 1
        if self.searches > 4 * self.max_calls:
            raise PolicyFailure("out_of_turns")
        self._credit_author(request.query)
        return await search_for_agent(request, self.env)

    def _credit_author(self, text: str) -> None:
        """A request does not say which call led to it. Take the one that wrote its text in an action."""
        text = text.strip()
        for entry in reversed(self.open_actions):
            _, call, action = entry
            written = [str(value).strip() for value in action.arguments.values()]
            if text and text in [action.text, *written]:
                self.open_actions.remove(entry)
                latest_call.set(call)
                return


async def search_for_agent(request: SearchRequest, env: Env) -> list[Passage]:
    """Passages as our own harnesses show them: cut to the budget, and with any tags in them broken."""
    passages = env.fit(await env.search(request.query, request.k))
    return [replace(p, title=defuse(p.title), text=defuse(p.text)) for p in passages]


async def _run(host: str, arguments: list[str], account: Account, timeout: float) -> dict[str, str]:
    """{"answer": ...} or {"error": ...}, once every process of the episode is gone."""
    reader, writer = await asyncio.open_unix_connection(host)
    writer.write(json.dumps(arguments).encode() + b"\n")
    reading = asyncio.ensure_future(reader.read())
    spent = 0.0
    try:
        # Ticks are counted, not the clock: while a batch blocks this loop, the agent may be waiting on it.
        while not reading.done() and spent < timeout:
            await asyncio.wait([reading], timeout=TICK)
            if all(future.done() for _, future in account.requests):
                spent += TICK
        if reading.done():
            return json.loads(reading.result() or '{"error": "Died: its process ended with no answer"}')
        writer.write_eof()
        await reading
        return {"error": f"Timeout: no answer in {timeout:g} s"}
    finally:
        writer.close()


def _key_variables(config: Config) -> frozenset[str]:
    """The environment variables that hold the keys of a stage's roles and retriever."""
    names = re.findall(r"\$\{(\w+)\}", f"{config.roles} {config.retriever}")
    return frozenset(names + [role.api_key_env for role in config.roles.values()])


def _environment(url: str, keys: frozenset[str], run: str) -> dict[str, str]:
    """The agent's: ours, but with no key of any stage of the run, and no proxy for the endpoint."""
    with contextlib.suppress(UserError):  # an evaluation need not have a run
        for stage in load_stages(Path(run, "config.yaml")).values():
            keys |= _key_variables(stage)
    # A client that the agent makes as it is imported must not fall back on a public service.
    variables = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "not-an-episode-key"}
    for name in ("no_proxy", "NO_PROXY"):
        hosts = os.getenv(name) or os.getenv(name.swapcase(), "")
        variables[name] = hosts if hosts == "*" else f"127.0.0.1,{hosts}".rstrip(",")
    for name, value in os.environ.items():
        if name not in keys and not name.startswith("NANOCAPO_KEY_"):
            variables.setdefault(name, value)
    return variables


@functools.cache
def _start(function: str | None, command: str | None, keys: frozenset, run: str) -> tuple[ChatServer, str]:
    """The endpoint, and the socket of the process that runs the agent. Both end when we do."""
    require("psutil", "serve")
    if bool(function) == bool(command):
        raise UserError("an outside agent needs either harness.function or harness.command; set one")
    if function:
        file, name = find_function(function)
        spec = {"function": [str(file), name]}
    else:
        spec = {"command": shlex.split(command or "")}

    server = ChatServer(listen("127.0.0.1", 0))
    folder = tempfile.mkdtemp(prefix="nanocapo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    ours, theirs = socket.socketpair()
    atexit.register(ours.close)
    with socket.create_server(f"{folder}/agent", family=socket.AF_UNIX, backlog=4096) as listener, theirs:
        shared = listener.fileno(), theirs.fileno()
        script = Path(__file__).with_name("agent_host.py")
        subprocess.Popen(
            [sys.executable, "-P", script, json.dumps([spec, *shared])],
            stdin=subprocess.DEVNULL,
            pass_fds=shared,
            start_new_session=True,  # Ctrl-C lets the step finish, so it must not reach the agents
            env=_environment(server.url, keys, run),
        )
    if (status := ours.makefile().readline().strip()) != "ready":
        raise UserError(f"the agent could not be loaded ({status or 'it died'}); check the harness")
    return server, f"{folder}/agent"
