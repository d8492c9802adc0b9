"""An OpenAI-compatible endpoint. A request's key picks the `Account` whose callables answer it.

The server has a thread of its own, so that it takes requests while sampling blocks the accounts' loop.
"""

import asyncio
import concurrent.futures
import functools
import json
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from nanocapo import chat_protocol as protocol
from nanocapo.chat_protocol import ApiError, ChatRequest, SearchRequest
from nanocapo.endpoint import base_url, read_body
from nanocapo.errors import PolicyFailure, ServiceError, UserError, require, warn
from nanocapo.records import Passage, Reply

MAX_BODY_BYTES = 2**21
ANY_KEY = "*"
Body = TypeVar("Body", bound=BaseModel)


@dataclass
class Account:
    """Make it on the event loop that its callables must run on."""

    chat: Callable[[ChatRequest], Coroutine[Any, Any, Reply]]
    search: Callable[[SearchRequest], Coroutine[Any, Any, list[Passage]]]
    roles: Sequence[str]
    recording: bool = True  # calls may be trained: sampling is the run's, and a retry gets the first reply
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    work: list[concurrent.futures.Future[Any]] = field(default_factory=list)
    replies: dict[bytes, concurrent.futures.Future[Reply]] = field(default_factory=dict)  # by request body
    refusal: ApiError | None = None  # the latest

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        self.work = [*(earlier for earlier in self.work if not earlier.done()), future]
        return future


class ChatServer:
    def __init__(self, listener: socket.socket) -> None:
        fastapi = require("fastapi", "serve")
        uvicorn = require("uvicorn", "serve")
        self.url = f"{base_url(listener)}/v1"
        self.accounts: dict[str, Account] = {}  # by key

        app = fastapi.FastAPI(openapi_url=None)
        app.add_route("/{path:path}", self._respond, methods=["GET", "POST", "PUT", "DELETE"])
        # A connection that the server closes while a client reuses it would look like a failed request.
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=3600))
        threading.Thread(target=self._server.run, args=([listener],), daemon=True).start()

    def close(self) -> None:
        self._server.should_exit = True

    async def _respond(self, http: Any) -> Any:
        from fastapi import Response

        key = http.headers.get("authorization", "").removeprefix("Bearer ")
        account = self.accounts.get(key) or self.accounts.get(ANY_KEY)
        try:
            if account is None:
                raise ApiError(401, "invalid_api_key", "the key is wrong, or its episode has ended")
            return await _route(http, account)
        except ApiError as error:
            if account:
                account.refusal = error
            headers = {"x-should-retry": "false"}  # endpoints behind us have had their retries
            return Response(json.dumps(error.body), error.status, headers, "application/json")


async def _route(http: Any, account: Account) -> Any:
    from fastapi.responses import JSONResponse, StreamingResponse

    route = f"{http.method} {http.url.path}"
    if route == "GET /v1/models":
        cards = [
            {"id": role, "object": "model", "created": 0, "owned_by": "nanocapo"} for role in account.roles
        ]
        return JSONResponse({"object": "list", "data": cards})
    if route == "POST /v1/search":
        passages = await _result(account.start(account.search(_parse(SearchRequest, await _read(http)))))
        return JSONResponse({"passages": [asdict(passage) for passage in passages]})
    if route != "POST /v1/chat/completions":
        raise ApiError(404, "unknown_url", f"there is no {route}; use /v1/chat/completions")

    body = await _read(http)
    request = _parse(ChatRequest, body)
    headers = _vet(request, account)
    retried = http.headers.get("x-stainless-retry-count", "0") != "0"  # set by OpenAI's clients
    future = (
        account.replies[body] if retried and body in account.replies else account.start(account.chat(request))
    )
    if account.recording:
        account.replies[body] = future
    whole = protocol.completion(request, await _result(future))
    if request.stream:
        return StreamingResponse(protocol.events(request, whole), 200, headers, "text/event-stream")
    return JSONResponse(whole, 200, headers)


async def _read(http: Any) -> bytes:
    if "origin" in http.headers:  # loopback does not keep out a web page in the user's own browser
        raise ApiError(403, "origin_refused", "requests from web pages are not served")
    if (body := await read_body(http, MAX_BODY_BYTES)) is None:
        raise ApiError(413, "request_too_large", f"the body is over {MAX_BODY_BYTES} bytes; send less")
    return body


def _parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as errors:
        error = max(errors.errors(), key=lambda error: len(error["loc"]))  # of a union, the closest miss
        where = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
        raise ApiError(400, "invalid_value", f"{where or 'body'}: {error['msg']}", where or None) from None


def _vet(request: ChatRequest, account: Account) -> dict[str, str]:
    """Refuse what cannot be done. Returns the header that names what is overridden."""
    if request.model not in account.roles:
        message = f"the model's name picks a role; use one of: {', '.join(account.roles)}"
        raise ApiError(404, "model_not_found", message, "model")
    for name in request.changes(protocol.REFUSED):
        message = f"{name} is not supported: a call is one reply, sampled freely from the model; remove it"
        raise ApiError(400, "unsupported_parameter", message, name)
    honoured = () if account.recording else ("temperature", "seed")
    names = [name for name in request.changes(protocol.OVERRIDDEN) if name not in honoured]
    for name in names:
        _warn_overridden(name)
    return {"x-nanocapo-overridden": ", ".join(names)} if names else {}


@functools.cache
def _warn_overridden(name: str) -> None:
    warn(f"a request's {name} is overridden: sampling follows the config")


async def _result(future: concurrent.futures.Future[Any]) -> Any:
    waiting = asyncio.wrap_future(future)
    await asyncio.wait([waiting])
    if waiting.cancelled():
        raise ApiError(401, "invalid_api_key", "the key's episode has ended")
    try:
        return waiting.result()
    except PolicyFailure as failure:
        if failure.status == "length":
            raise ApiError(400, "context_length_exceeded", "the context length is exceeded") from None
        raise ApiError(400, failure.status, f"the episode has ended: {failure.status}") from None
    except UserError as error:
        raise ApiError(400, "invalid_value", str(error)) from None
    except ServiceError as error:
        raise ApiError(502, "service_failed", str(error)) from None
