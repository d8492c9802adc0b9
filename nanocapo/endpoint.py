"""HTTP: requests with deadlines and retries, a role behind an OpenAI-compatible URL, and a server's port."""

import asyncio
import base64
import functools
import json
import re
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx2

from nanocapo.config import Retrieval, Role
from nanocapo.errors import PolicyFailure, ServiceError, UserError, require
from nanocapo.keys import api_key, body_with_keys, public_url, redacted, with_keys
from nanocapo.records import Message, Reply
from nanocapo.storage import well_formed
from nanocapo.syntaxes import blanked, end_of_stop, is_thinking

MAX_REPLY_BYTES = 256 * 2**20
# 0.0.0.0 and :: count: servers print them as their address, and they reach this machine.
_LOOPBACK = re.compile(r"(.+\.)?localhost\.?|(::ffff:)?127(\.\d+)+|[0.]+|[0:]+1?")
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long"
    r"|maximum allowed length",
    re.IGNORECASE,
)


class RequestFailed(ServiceError):
    status: int | None = None  # the server's, if it sent an error
    reason = ""


class Service(httpx2.AsyncClient):
    """Posts JSON to one URL. openai's client does the retrying, and calls `send` for each attempt."""

    def __init__(self, url: str, settings: Role | Retrieval, parse: Callable, key: str = "") -> None:
        import openai  # slow to import, and most runs have no service

        self._public_url = public_url(url)
        self._url = with_keys(self._public_url)
        self._settings = settings
        self._parse = parse
        parts = urlsplit(with_keys(url))
        headers = {"content-type": "application/json", "user-agent": "nanocapo"}
        if key:
            headers["authorization"] = f"Bearer {key}"
        elif "@" in parts.netloc:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            key = base64.b64encode(login.encode()).decode()
            headers["authorization"] = f"Basic {key}"
        self._key = key
        query = dict(parse_qsl(parts.query.replace("+", "%2B")))  # a key's + is no space
        self._options: dict[str, Any] = {"headers": headers, "params": query}

        limits = httpx2.Limits(max_connections=None)
        transport = None
        # A proxy that is set for the internet would not find this machine, or a retriever on the cluster.
        if isinstance(settings, Retrieval) or _LOOPBACK.fullmatch(parts.hostname or ""):
            transport = httpx2.AsyncHTTPTransport(limits=limits)  # one of our own ignores http_proxy
        super().__init__(timeout=None, transport=transport, limits=limits)
        self._client = openai.AsyncOpenAI(
            base_url=self._url, api_key="unused", max_retries=settings.retries, http_client=self
        )

    async def ask(self, body: dict[str, Any]) -> Any:
        """What `parse` makes of the reply."""
        import openai

        content = well_formed(json.dumps(body, ensure_ascii=False)).encode()
        try:
            response = await self._client.post("", content=content, cast_to=httpx2.Response)
            return response.extensions["parsed"]
        except openai.APIStatusError as error:
            status = error.status_code
            reason = f"HTTP {status}: {error.response.text}"
        except openai.APIError as error:
            status = None
            reason = str(error.__cause__) or str(error)
        reason = redacted(reason, str(self._settings), self._key)  # servers echo keys
        summary = " ".join(reason.split())[:200]
        fix = "check the server, and its url, api_key_env and timeout"
        failure = RequestFailed(f"{self._public_url} failed ({summary}); {fix}")
        failure.status = status
        failure.reason = reason
        raise failure

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        """One attempt. A slow, huge or malformed reply is raised as a network error, to be retried."""
        # Only the body is kept: openai's headers hold OPENAI_* variables, which are not for this server.
        request = httpx2.Request("POST", self._url, content=request.content, **self._options)
        seconds = self._settings.timeout
        try:
            async with asyncio.timeout(seconds):  # httpx's is per read, and a trickle would outlast it
                stream = await super().send(request, stream=True)
                async with aclosing(stream):
                    content = await read_body(stream, MAX_REPLY_BYTES)
        except TimeoutError:
            raise httpx2.ReadTimeout(f"timed out after {seconds} s") from None
        if content is None:
            raise httpx2.ReadError(f"the reply is over {MAX_REPLY_BYTES} bytes")

        headers = stream.headers
        headers.pop("content-encoding", None)  # it is decoded already
        response = httpx2.Response(stream.status_code, headers=headers, content=content, request=request)
        if response.is_success:
            try:
                response.extensions["parsed"] = self._parse(json.loads(response.text))
            except Exception as error:  # a reply of the wrong shape can raise nearly anything
                raise httpx2.ReadError(f"unusable reply, {error}: {response.text}") from None
        return response


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _in_background(work: Coroutine[Any, Any, Any]) -> Any:
    """Sampling blocks the episodes' event loop. On another, a request goes on and keeps its deadline."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _background_loop()))


class Endpoint:
    """A role's server, with replies shaped like a local model's."""

    def __init__(self, role: Role) -> None:
        self.role = role
        url = re.sub(r"/*(?=\?|$)", "/chat/completions", role.url or "", count=1)  # before any query
        self._service = Service(url, role, _reply, api_key(role.api_key_env))
        self._extra_body = body_with_keys(role.extra_body)
        self._slots = asyncio.Semaphore(role.concurrency)
        self._refused: set[str] = set()  # fields that this server does not take

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        stop: Sequence[str] = (),
        max_tokens: int,
        schema: dict[str, Any] | None = None,
        seed: int | None = None,
    ) -> Reply:
        """Raises PolicyFailure("length") if the prompt or reasoning is too long, and else ServiceError."""
        request: dict[str, Any] = {
            "model": self.role.model,
            "messages": list(messages),
            "temperature": self.role.temperature,
            "max_tokens": max_tokens,
            "repetition_penalty": 1.0,  # or vLLM takes the model's own, which for Qwen is not 1
        }
        if stop:
            request["stop"] = list(stop)[:4]  # the protocol's limit; `_end_at_stop` applies them all
        if seed is not None:
            request["seed"] = seed % 2**31  # some servers keep it in 32 bits
        if schema:
            shape = {"name": "reply", "schema": schema, "strict": True}
            request["response_format"] = {"type": "json_schema", "json_schema": shape}
        if messages and messages[-1].get("prefix"):  # as vLLM and SGLang ask for it
            request |= {"continue_final_message": True, "add_generation_prompt": False}

        async def send() -> Reply:
            async with self._slots:  # held between attempts, so that a struggling server gets less traffic
                return await self._negotiate(request | self._extra_body, self._refused)

        reply = await _in_background(send())
        if reply.finish == "length" and not reply.text.strip():  # hidden reasoning used up every token
            raise PolicyFailure("length")
        return _end_at_stop(reply, stop)

    async def close(self) -> None:
        await _in_background(self._service.aclose())

    async def _negotiate(self, request: dict[str, Any], without: set[str]) -> Reply:
        """Send the request. If the server refuses an optional field, do without it from then on."""
        body = {name: value for name, value in request.items() if name not in without}
        if "max_tokens" in without and "max_tokens" in request:
            body["max_completion_tokens"] = request["max_tokens"]
        try:
            reply: Reply = await self._service.ask(body)
        except RequestFailed as failure:
            if failure.status in (400, 422, 501) and _TOO_LONG.search(failure.reason):
                if "max_tokens" not in request:
                    raise PolicyFailure("length") from None
                # The prompt alone may fit. Given no limit, a server uses the room that is left.
                del request["max_tokens"]
                return await self._negotiate(request, without)
            if field := _refused_field(failure, body):
                return await self._negotiate(request, without | {field})
            raise

        # A server applies stop strings to the reasoning too. One that hides the reasoning then sends nothing.
        if "stop" in body and reply.finish != "length" and (not reply.text or is_thinking(reply.text)):
            return await self._negotiate(request, without | {"stop"})
        self._refused = self._refused | without  # only now is it known that they were the cause
        return reply


def _refused_field(failure: RequestFailed, body: dict[str, Any]) -> str | None:
    """The field that an error may be about, if we can do without it."""
    if failure.status not in (400, 422, 501) and "response_format" not in failure.reason:
        return None
    if "max_tokens" in body and "max_completion_tokens" in failure.reason:
        return "max_tokens"
    for name in ("repetition_penalty", "temperature", "stop", "seed"):  # hosted models refuse some
        if name in body and re.search(rf"\b{name}(_sequences)?\b", failure.reason, re.IGNORECASE):
            return name
    return next((name for name in ("response_format", "repetition_penalty") if name in body), None)


def _reply(completion: dict[str, Any]) -> Reply:
    choice = completion["choices"][0]
    message = choice["message"]
    finish = choice.get("finish_reason")
    content = message.get("content")
    calls = message.get("tool_calls") or []
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    empty = content is None and not (calls or reasoning or finish == "length")
    if empty or finish in ("abort", "error", "content_filter"):  # the server's doing, not the model's
        raise ValueError(f"null or broken off, with finish reason {finish}")

    # Native tool calls are written as a local model writes them, so that one parser reads both.
    pieces = [content] if content else []
    for call in calls:
        name = json.dumps(call["function"]["name"])
        arguments = call["function"].get("arguments") or "{}"  # broken ones stay so: the model's failure
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        pieces.append(f'<tool_call>{{"name": {name}, "arguments": {arguments}}}</tool_call>')
    usage = completion.get("usage") or {}
    return Reply(
        text="\n".join(pieces),
        finish="length" if finish == "length" else "eos",
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        reply_tokens=int(usage.get("completion_tokens") or 0),
    )


def _end_at_stop(reply: Reply, stop: Sequence[str]) -> Reply:
    """End the text with its first stop string, whether the server ignored, kept or stripped that."""
    if (end := end_of_stop(reply.text, stop)) is not None:
        return replace(reply, text=reply.text[:end], finish="stop")
    if reply.finish == "length":
        return reply

    # A stripped stop string, such as "</a>" or "True</a>", closes the tag that was opened last.
    text = blanked(reply.text)
    opened = {}  # stop strings, by where their tag opens
    for string in stop:
        if match := re.fullmatch(r"([^<]*)</([^<>]+)>", string):
            tag = f"<{match[2]}>"
            if tag in text and (not match[1] or text.rstrip().endswith(tag)):
                opened[text.rfind(tag)] = string
    if opened:
        return replace(reply, text=reply.text + opened[max(opened)], finish="stop")
    return reply


def listen(host: str, port: int) -> socket.socket:
    """Take the port. Do it before loading an index or a model, so that a mistake shows at once."""
    require("fastapi", "serve")
    require("uvicorn", "serve")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port} ({error}); choose another port or host") from None


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


async def read_body(message: Any, limit: int) -> bytes | None:
    """Of a request to us or a reply from a service. None if it runs over `limit` bytes."""
    body = bytearray()
    async for chunk in message.aiter_bytes() if isinstance(message, httpx2.Response) else message.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)
