"""A role served by an OpenAI-compatible endpoint: bounded, retried, and shaped like a local model's reply."""

import asyncio
import base64
import json
import os
import re
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import tenacity

from nanocapo.config import Role
from nanocapo.errors import PolicyFailure, ServiceError, UserError, require, warn
from nanocapo.keys import is_variable, redacted, with_keys
from nanocapo.reasoning import blanked, end_of_stop, is_thinking
from nanocapo.records import Message, Reply
from nanocapo.retries import AttemptFailed, retry_policy
from nanocapo.storage import well_formed

_FIRST_PAUSE = 0.5  # seconds between attempts
_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long"
    r"|maximum allowed length",  # SGLang
    re.IGNORECASE,
)
_OPTIONAL = ("temperature", "stop", "seed")  # some hosted reasoning models refuse them
_BROKEN_OFF = ("abort", "error", "content_filter")  # finish reasons that are the server's doing


class Endpoint:
    """Use one inside a single `asyncio.run`, and close it there."""

    def __init__(self, role: Role) -> None:
        import openai  # slow to import, and most runs have no endpoint

        self.role = role
        self._address = _address(role.url or "")
        self._key = _key(role.api_key_env)
        url = urlsplit(with_keys(role.url or ""))
        self._authorization = f"Bearer {self._key}" if self._key else _basic_authorization(url)
        self._slots = asyncio.Semaphore(role.concurrency)
        self._refused: set[str] = set()  # fields that this server does not take
        http = openai.DefaultAsyncHttpxClient(
            event_hooks={"request": [self._set_headers]}, follow_redirects=False
        )
        self._client = openai.AsyncOpenAI(
            base_url=url._replace(query="").geturl(),  # the client would append its path to a query
            default_query=dict(parse_qsl(url.query.replace("+", "%2B"))),  # a key's + is no space
            api_key="unused",
            max_retries=0,
            timeout=None,
            http_client=http,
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
        """Raises PolicyFailure("length") if the prompt or reasoning is too long, and else ServiceError."""
        request: dict[str, Any] = {
            "model": self.role.model,
            "messages": list(messages),
            "temperature": self.role.temperature,
            "max_tokens": max_tokens,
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
        request |= self.role.extra_body

        retrying = tenacity.AsyncRetrying(**retry_policy(self.role.retries, _FIRST_PAUSE))
        async with self._slots:  # held through the pauses, so that a struggling server gets less traffic
            try:
                reply: Reply = await retrying(self._negotiate, request)
            except AttemptFailed as failure:
                raise self._service_error(failure, retrying.statistics["attempt_number"]) from None
        if reply.finish == "length" and not reply.text.strip():  # hidden reasoning used up every token
            raise PolicyFailure("length")
        return _end_at_stop(reply, stop)

    async def close(self) -> None:
        await self._client.close()

    async def _negotiate(self, request: dict[str, Any], without: frozenset[str] = frozenset()) -> Reply:
        """Send the request. If the server refuses an optional part, do without it from then on."""
        left_out = self._refused | without
        body = {name: value for name, value in request.items() if name not in left_out}
        if "max_tokens" in left_out:
            body["max_completion_tokens"] = request["max_tokens"]
        try:
            reply = await self._send(body)
        except AttemptFailed as failure:
            if not (suspect := _refused_field(failure, body)):
                raise
            return await self._negotiate(request, without | {suspect})

        if "stop" in body and reply.finish != "length" and _stopped_while_thinking(reply.text):
            return await self._negotiate(request, without | {"stop"})
        if "temperature" in without - self._refused:
            warn(f"{self.role.model} takes no temperature, so its replies may not repeat")
        self._refused |= without  # only now is it known that they were the cause
        return reply

    async def _send(self, body: dict[str, Any]) -> Reply:
        import openai

        body = json.loads(well_formed(json.dumps(body, ensure_ascii=False)))
        try:
            # The client's own timeout is per read, so a server that trickles bytes would outlast it.
            async with asyncio.timeout(self.role.timeout):
                text = await self._client.post("/chat/completions", body=body, cast_to=str)
        except TimeoutError:
            raise AttemptFailed(f"no reply within {self.role.timeout:g} s") from None
        except openai.APIStatusError as error:
            retry_after = error.response.headers.get("retry-after", "")
            reason = f"HTTP {error.status_code}: {error.response.text}"
            raise AttemptFailed(reason, error.status_code, retry_after) from None
        except openai.APIError as error:
            raise AttemptFailed(f"no connection ({error.__cause__ or error})") from None
        try:
            return _reply(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise AttemptFailed(f"not a chat completion: {text}") from None

    async def _set_headers(self, request: Any) -> None:
        """The client turns OPENAI_* variables into headers, and they are not meant for this server."""
        for name in set(request.headers) - _HEADERS:
            del request.headers[name]
        if self._authorization:
            request.headers["authorization"] = self._authorization

    def _service_error(self, failure: AttemptFailed, attempts: int) -> ServiceError:
        reason = redacted(str(failure), self.role.url or "")  # servers echo keys
        if self._authorization:
            reason = reason.replace(self._authorization.partition(" ")[2], "[key]")
        reason = " ".join(reason.split())[:200]
        fix = "the role's api_key_env" if failure.status in (401, 403) else "the server, url and model"
        return ServiceError(
            f"{self.role.model} at {self._address} failed on attempt {attempts} ({reason}); check {fix}"
        )


def _refused_field(failure: AttemptFailed, body: dict[str, Any]) -> str | None:
    """The part of a request that an error may be about, and that we can do without."""
    reason = str(failure)
    refused = failure.status in (400, 422, 501)
    if refused and _TOO_LONG.search(reason):
        raise PolicyFailure("length") from None
    if refused and "max_tokens" in body and "max_completion_tokens" in reason:
        return "max_tokens"
    for name in _OPTIONAL:
        if refused and name in body and re.search(rf"\b{name}(_sequences)?\b", reason, re.IGNORECASE):
            return name
    if "response_format" in body and (refused or "response_format" in reason):
        return "response_format"
    return None


def _stopped_while_thinking(text: str) -> bool:
    """A server applies stop strings to the reasoning too. One that hides the reasoning then sends nothing."""
    return not text or is_thinking(text)


def _address(url: str) -> str:
    """The URL as messages show it: without a password or query, which may hold a key."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    raise UserError("an endpoint's url is not an HTTP address; write it like http://127.0.0.1:8000/v1")


def _basic_authorization(url: SplitResult) -> str:
    if not (url.username or url.password):
        return ""
    login = unquote(f"{url.username or ''}:{url.password or ''}")
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def _key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        # A key pasted in place of the variable's name must not be printed.
        name = variable if is_variable(variable) else "a variable"
        raise UserError(f"api_key_env names {name}, which is not set; export the key, and name its variable")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable} holds characters that no key has; export it again")
    return key


def _reply(completion: dict[str, Any]) -> Reply:
    choice = completion["choices"][0]
    if choice.get("finish_reason") in _BROKEN_OFF:
        raise AttemptFailed(f"the reply was broken off, with finish reason {choice['finish_reason']}")
    content = choice["message"].get("content")
    calls = choice["message"].get("tool_calls") or []
    reasoned = choice["message"].get("reasoning_content") or choice["message"].get("reasoning")
    if content is None and not (calls or reasoned or choice.get("finish_reason") == "length"):
        raise AttemptFailed(f"null content, finish reason {choice.get('finish_reason')}")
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
    if (end := end_of_stop(text, stop)) is not None:
        reply.text = text[:end]
        reply.finish = "stop"
    elif reply.finish != "length":
        opened = {_left_open(blanked(text), string): string for string in stop}
        last = max(opened, default=-1)
        if last >= 0:
            reply.text = text + opened[last]
            reply.finish = "stop"
    return reply


def _left_open(text: str, stop: str) -> int:
    """Where the tag opens that a stripped stop string, such as "</a>" or "True</a>", would close; else -1."""
    if not (match := re.fullmatch(r"([^<]*)</([^<>]+)>", stop)):
        return -1
    opening = f"<{match[2]}>"
    return text.rfind(opening) if not match[1] or text.rstrip().endswith(opening) else -1


def listen(host: str, port: int) -> socket.socket:
    """Take the port. Do it before loading an index, so that a mistake shows at once."""
    for module in ("fastapi", "uvicorn"):
        require(module, "serve")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port} ({error}); choose another port or host") from None


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def read_body(request: Any, limit: int) -> bytes | None:
    """None if it is over `limit` bytes. They are counted as they arrive: a length header may be absent."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)
