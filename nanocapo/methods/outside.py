"""Train an agent that has never heard of nanocapo: it gets a base URL and a key, and returns its answer.

    harness: {name: outside.py:agent, function: my_agent.py:answer}     # answer(question, base_url, api_key)
    harness: {name: outside.py:agent, command: [node, agent.js]}        # question on stdin, answer on stdout

Its requests become `env.chat` calls, so they join the same batches, tries and CAPO labels as any other.
See docs/agents.md. The endpoint and the process that hosts the agent are in support/api/.
"""

import asyncio
import atexit
import contextlib
import functools
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveFloat, PositiveInt

from nanocapo.actions import defuse
from nanocapo.chat import _RefusedMessages
from nanocapo.chat_protocol import ChatRequest, SearchRequest
from nanocapo.chat_server import Account, ChatServer
from nanocapo.endpoint import listen
from nanocapo.errors import PolicyFailure, ServiceError, UserError, require, warn
from nanocapo.plugins import find_function
from nanocapo.records import Action, Env, Message, Passage, Reply
from nanocapo.rollout import latest_call
from nanocapo.storage import HOME

TICK = 0.1  # seconds


def _found(function: str) -> str:
    """Checked with the config, so that a typo need not wait for the first episode."""
    find_function(function)
    return function


async def agent(
    question: str,
    env: Env,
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
    host = _host(_spec(function, command))
    server = _server()
    key = secrets.token_urlsafe(24)
    relay = Relay(env, actions, max_calls)
    account = server.accounts[key] = Account(relay.chat, relay.search, env.roles)
    try:
        job = {"question": question, "base_url": server.url, "api_key": key}
        outcome = await _run(host, job, account, timeout)
    finally:
        del server.accounts[key]
        for future in account.work:
            future.cancel()
    # Frameworks catch a tool's errors, so an agent may answer though a part of it never ran.
    if relay._mistake:
        raise ServiceError(f"the agent's request failed: {relay._mistake}")
    if "answer" in outcome:
        if account.refusal and account.refusal.status < 500 and not relay.failure:  # an outage voids it
            refused = f"a request was refused ({account.refusal})"
            _warn_once(f"the agent went on after {refused}; its answer is scored")
        return relay._conclusions.get(outcome["answer"].strip(), outcome["answer"])
    if relay.failure:
        raise relay.failure
    error = "the agent failed: " + " ".join(outcome["error"].replace(key, "[key]").split())[:300]
    if on_error == "void" or account.refusal or not relay.chats:  # the last two cannot be the policy's doing
        raise ServiceError(error)
    kind = outcome["error"].partition(":")[0]
    _warn_once(f"the agent failed ({kind}); such episodes are scored, with status agent_error")
    env.notes["error"] = error
    raise PolicyFailure("agent_error")


@dataclass
class Relay:
    """Passes one episode's requests on to its env."""

    env: Env
    actions: Sequence[str]
    max_calls: int
    chats: list[tuple[str, str, list[Message]]] = field(default_factory=list)  # role, session, messages
    searches: int = 0
    failure: PolicyFailure | None = None  # a limit that the agent ran into
    _mistake: UserError | None = None  # in the run's settings, such as a role's key that is not set
    # A reply with a thought -> the same without, for an agent that gives a reply as its answer.
    _conclusions: dict[str, str] = field(default_factory=dict)
    # Actions that no request has followed from yet, oldest first, each with its session and call.
    _open_actions: list[tuple[str, int | None, Action]] = field(default_factory=list)

    async def chat(self, request: ChatRequest) -> Reply:
        messages = request.chat
        session = self._session(request.model, messages)
        self.chats.append((request.model, session, messages))
        with self._noting_failures():
            if len(self.chats) > self.max_calls:
                raise PolicyFailure("out_of_turns")
            self._trace_to_author(messages[-1]["content"])
            reply = await self.env.chat(messages, session=session, actions=self.actions, **request.options)
        said = reply.text.strip()
        if (conclusion := reply.conclusion) != said:
            self._conclusions[said] = conclusion
        self._open_actions = [entry for entry in self._open_actions if entry[0] != session]
        self._open_actions += [(session, latest_call.get(), action) for action in reply.actions]
        return reply

    async def search(self, request: SearchRequest) -> list[Passage]:
        self.searches += 1
        with self._noting_failures():
            if self.searches > 4 * self.max_calls:
                raise PolicyFailure("out_of_turns")
            self._trace_to_author(request.query)
            return await search_for_agent(request, self.env)

    @contextlib.contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except PolicyFailure as failure:
            self.failure = failure
            raise
        except _RefusedMessages:  # the agent's own, which it may put right
            raise
        except UserError as mistake:
            self._mistake = mistake
            raise

    def _trace_to_author(self, text: str) -> None:
        """A request does not say which call led to it, and with parallel sub-agents the newest may not have.

        So it is put down to the call that wrote its very text in an action, if one did.
        """
        for session, call, action in reversed(self._open_actions):
            written = [str(value).strip() for value in (action.text, *action.arguments.values())]
            if text.strip() in filter(None, written):
                self._open_actions.remove((session, call, action))
                latest_call.set(call)
                return

    def _session(self, role: str, messages: list[Message]) -> str:
        """That of the latest chat which this one goes on from; or a new one, as for a sub-agent."""
        own = [(session, earlier) for its_role, session, earlier in self.chats if its_role == role]
        for session, earlier in reversed(own):
            if len(earlier) < len(messages) and messages[: len(earlier)] == earlier:
                return session
        sessions = {session for session, _ in own}
        return f"{role}-{len(sessions) + 1}" if sessions else role


async def search_for_agent(request: SearchRequest, env: Env) -> list[Passage]:
    """Passages as our own harnesses show them: cut to the budget, and with any tags in them broken."""
    passages = env.fit(await env.search(request.query, request.k))
    return [replace(p, title=defuse(p.title), text=defuse(p.text)) for p in passages]


async def _run(host: str, job: dict[str, str], account: Account, timeout: float) -> dict[str, str]:
    """{"answer": ...} or {"error": ...}, once every process of the episode is gone."""
    reader, writer = await asyncio.open_unix_connection(host)
    writer.write(json.dumps(job).encode() + b"\n")
    reading = asyncio.ensure_future(reader.read())
    spent = 0.0
    try:
        # Ticks are counted, not the clock: while a batch blocks this loop, the agent may be waiting on it.
        while not reading.done() and spent < timeout:
            await asyncio.wait([reading], timeout=TICK)
            if all(future.done() for future in account.work):
                spent += TICK
        if reading.done():
            return json.loads(reading.result() or '{"error": "Died: its process ended with no answer"}')
        writer.write_eof()
        await reading
        return {"error": f"Timeout: no answer in {timeout:g} s"}
    finally:
        writer.close()


def _spec(function: str | None, command: str | list[str] | None) -> str:
    if function and not command:
        path, name = find_function(function)
        return json.dumps({"file": str(path), "function": name})
    if function or not command:
        raise UserError(
            "an outside agent is a function or a command; set harness.function or harness.command"
        )
    words = shlex.split(command) if isinstance(command, str) else command
    if not words or not shutil.which(words[0]):
        raise UserError(f"there is no program to run in {command!r}; check harness.command")
    return json.dumps({"command": words})


@functools.cache
def _server() -> ChatServer:
    return ChatServer(listen("127.0.0.1", 0))


@functools.cache
def _host(spec: str) -> str:
    """Start the process that runs an agent, and return the path of its socket. It ends when we do."""
    require("psutil", "serve")
    folder = tempfile.mkdtemp(prefix="nanocapo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    ours, theirs = socket.socketpair()
    atexit.register(ours.close)
    with socket.create_server(f"{folder}/agent", family=socket.AF_UNIX, backlog=4096) as listener, theirs:
        shared = listener.fileno(), theirs.fileno()
        subprocess.Popen(
            [sys.executable, "-P", HOME / "methods/agent_host.py", spec, *map(str, shared)],
            stdin=subprocess.DEVNULL,
            pass_fds=shared,
            start_new_session=True,  # Ctrl-C lets the step finish, so it must not reach the agents
            # A client that the agent makes as it is imported must not fall back on a public service.
            env=os.environ | {"OPENAI_BASE_URL": _server().url, "OPENAI_API_KEY": "not-an-episode-key"},
        )
    if (status := ours.makefile().readline().strip()) != "ready":
        raise UserError(f"the agent could not be loaded ({status or 'it died'}); check harness.function")
    return f"{folder}/agent"


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)
