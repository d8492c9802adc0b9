"""A role served by an OpenAI-compatible endpoint: bounded, retried, and shaped like a local model's reply."""

import asyncio
import json
import os
import random
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from support.config import Role
from support.errors import PolicyFailure, ServiceError, UserError
from support.records import Message, Reply

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds between attempts
_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long", re.IGNORECASE
)


class _Failure(Exception):
    """One attempt failed. `status` is the HTTP status, if the server sent an error."""

    def __init__(self, reason: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(reason)
        self.status = status
        self.transient = status is None or status in (408, 429) or status >= 500
        self.pause = float(retry_after) if retry_after.isdecimal() else 0.0


class Endpoint:
    """Use one inside a single `asyncio.run`, and close it there."""

    def __init__(self, role: Role) -> None:
        import openai  # slow to import, and most runs have no endpoint

        self.role = role
        self._address = _address(role.url or "")
        self._key = _key(role.api_key_env)
        self._slots = asyncio.Semaphore(role.concurrency)
        self._takes_schema = True
        self._limit_field = "max_tokens"
        http = openai.DefaultAsyncHttpxClient(
            event_hooks={"request": [self._set_headers]}, follow_redirects=False
        )
        self._client = openai.AsyncOpenAI(
            base_url=role.url, api_key="unused", max_retries=0, timeout=None, http_client=http
        )

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        stop: Sequence[str] = (),
        max_tokens: int,
        schema: dict[str, Any] | None = None,
        seed: int | None = None,
    ) -> Reply:
        """Raises PolicyFailure("length") if the prompt is too long, and otherwise ServiceError."""
        request: dict[str, Any] = {
            "model": self.role.model,
            "messages": list(messages),
            "temperature": self.role.temperature,
        }
        if stop:
            request["stop"] = list(stop)[:4]  # the protocol's limit; `_end_at_stop` applies them all
        if seed is not None:
            request["seed"] = seed % 2**31  # some servers keep it in 32 bits

        attempt = 0
        async with self._slots:  # held through the pauses, so that a struggling server gets less traffic
            while True:
                attempt += 1
                try:
                    return _end_at_stop(await self._negotiate(request, max_tokens, schema), stop)
                except _Failure as failure:
                    if not failure.transient or attempt > self.role.retries:
                        raise self._service_error(failure, attempt) from None
                    jitter = random.SystemRandom().uniform(0.5, 1)  # leaves the seeded generator alone
                    backoff = _FIRST_PAUSE * 2 ** (attempt - 1) * jitter
                    await asyncio.sleep(min(max(backoff, failure.pause), _LONGEST_PAUSE))

    async def close(self) -> None:
        await self._client.close()

    async def _negotiate(
        self, request: dict[str, Any], max_tokens: int, schema: dict[str, Any] | None
    ) -> Reply:
        """Send the request; if the server refuses an optional part, do without it from then on."""
        body = request | {self._limit_field: max_tokens}
        if schema and self._takes_schema:
            shape = {"name": "reply", "schema": schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        try:
            return await self._send(body)
        except _Failure as failure:
            refused = failure.status in (400, 422, 501)
            if refused and _TOO_LONG.search(str(failure)):
                raise PolicyFailure("length") from None
            if refused and "max_tokens" in body and "max_completion_tokens" in str(failure):
                self._limit_field = "max_completion_tokens"
                return await self._negotiate(request, max_tokens, schema)
            if "response_format" in body and (refused or "response_format" in str(failure)):
                reply = await self._negotiate(request, max_tokens, None)
                self._takes_schema = False  # only now is it known that the schema was the cause
                return reply
            raise

    async def _send(self, body: dict[str, Any]) -> Reply:
        import openai

        # Text cut inside a character (a lone surrogate) has no UTF-8 form, and would crash the client.
        body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
        try:
            # The client's own timeout is per read, so a server that trickles bytes would outlast it.
            async with asyncio.timeout(self.role.timeout):
                text = await self._client.post("/chat/completions", body=body, cast_to=str)
        except TimeoutError:
            raise _Failure(f"no reply within {self.role.timeout:g} s") from None
        except openai.APIStatusError as error:
            retry_after = error.response.headers.get("retry-after", "")
            reason = f"HTTP {error.status_code}: {error.response.text}"
            raise _Failure(reason, error.status_code, retry_after) from None
        except openai.APIError as error:
            raise _Failure(f"no connection ({error.__cause__ or error})") from None
        try:
            return _reply(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _Failure(f"not a chat completion: {text}") from None

    async def _set_headers(self, request: Any) -> None:
        """The client turns OPENAI_* variables into headers, and they are not meant for this server."""
        for name in set(request.headers) - _HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _service_error(self, failure: _Failure, attempts: int) -> ServiceError:
        reason = str(failure).replace(self._key, "[key]") if self._key else str(failure)  # servers echo it
        reason = " ".join(reason.split())[:200]
        fix = "the role's api_key_env" if failure.status in (401, 403) else "the server, url and model"
        return ServiceError(
            f"{self.role.model} at {self._address} failed on attempt {attempts} ({reason}); check {fix}"
        )


def _address(url: str) -> str:
    """The URL as messages show it: without a password or query, which may hold a key."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    raise UserError("an endpoint's url is not an HTTP address; write it like http://127.0.0.1:8000/v1")


def _key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        # A key pasted in place of the variable's name must not be printed.
        name = variable if re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable) else "a variable"
        raise UserError(f"api_key_env names {name}, which is not set; export it, or remove api_key_env")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable} holds characters that no key has; export it again")
    return key


def _reply(completion: dict[str, Any]) -> Reply:
    choice = completion["choices"][0]
    content, calls = choice["message"].get("content"), choice["message"].get("tool_calls") or []
    if content is None and not calls:
        raise _Failure(f"null content, finish reason {choice.get('finish_reason')}")
    pieces = ([content] if content else []) + [_tool_call_text(call["function"]) for call in calls]
    usage = completion.get("usage") or {}
    return Reply(
        text="\n".join(pieces),
        finish="length" if choice.get("finish_reason") == "length" else "eos",
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        reply_tokens=int(usage.get("completion_tokens") or 0),
    )


def _tool_call_text(function: dict[str, Any]) -> str:
    """A native tool call as a local model writes it, so that one parser reads both."""
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    # Broken arguments stay broken: they are the model's failure, and the parser will say so.
    return f'<tool_call>{{"name": {json.dumps(function["name"])}, "arguments": {arguments}}}</tool_call>'


def _end_at_stop(reply: Reply, stop: Sequence[str]) -> Reply:
    """End the text with its first stop string, whether the server ignored, kept or stripped that."""
    text = reply.text
    if ends := [text.index(string) + len(string) for string in stop if string and string in text]:
        reply.text, reply.finish = text[: min(ends)], "stop"
    elif reply.finish != "length":
        opened = {_left_open(text, string): string for string in stop}
        if (last := max(opened, default=-1)) >= 0:
            reply.text, reply.finish = text + opened[last], "stop"
    return reply


def _left_open(text: str, stop: str) -> int:
    """Where the tag opens that a stripped stop string, such as "</a>" or "True</a>", would close; else -1."""
    if not (match := re.fullmatch(r"([^<]*)</([^<>]+)>", stop)):
        return -1
    opening = f"<{match[2]}>"
    return text.rfind(opening) if not match[1] or text.rstrip().endswith(opening) else -1
