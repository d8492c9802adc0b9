"""An OpenAI-compatible endpoint. A request's key picks the `Account` whose callables answer it.

The server has a thread of its own, so that it takes requests while sampling blocks the accounts' loop.
"""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel, Field, Json, PositiveInt, ValidationError

from nanocapo.chat import RefusedMessages
from nanocapo.endpoint import base_url, read_body
from nanocapo.errors import PolicyFailure, ServiceError, UserError, require, warn_once
from nanocapo.records import Message, Reply
from nanocapo.syntaxes import end_of_stop

MAX_BODY_BYTES = 2**21
ANY_KEY = "*"
# Parameters, each with the value that changes nothing. We cannot give what another value promises...
REFUSED = {"n": 1, "response_format": {"type": "text"}, "logit_bias": {}, "logprobs": False, "functions": []}
# ... and these, with any other values, would have the policy sample one distribution and train another.
OVERRIDDEN: dict[str, list] = {
    "temperature": [],
    "seed": [],
    "top_p": [1],
    "top_k": [0, -1],
    "min_p": [0],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "parallel_tool_calls": [True],
    "tool_choice": ["auto", "none"],  # a call cannot be forced
}


@dataclass
class ApiError(Exception):
    status: int
    code: str
    message: str


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Invocation(BaseModel):
    name: str
    arguments: Json[dict[str, Any]]  # text on the wire, but chat templates want the object


class _ToolCall(BaseModel):
    id: str | int | None = Field(None, exclude=True)
    type: str | None = "function"
    function: _Invocation


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | int | None = None

    def plain(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        content = self.content or ""
        if isinstance(content, list):
            content = "".join(part.text for part in content)
        message: Message = {"role": role, "content": content}
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return message


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class SearchRequest(BaseModel):
    query: str
    k: int = Field(3, ge=1, le=100)


class ChatRequest(BaseModel, extra="allow"):
    model: str  # names a role
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool = False  # vLLM's name for it
    continue_final_message: bool | None = None  # and for a reply that goes on from the assistant's text
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = None
    stream: bool | None = None
    stream_options: dict | None = None

    @property
    def chat(self) -> list[Message]:
        """Call ids are random, and must not reach a prompt. So results are put in their calls' order."""
        messages = []
        places: dict[Any, int] = {}  # of the latest message's calls, by id
        for _, neighbours in groupby(self.messages, key=lambda sent: sent.role == "tool"):
            for sent in sorted(neighbours, key=lambda sent: places.get(sent.tool_call_id, len(places))):
                messages.append(sent.plain())
            places = {call.id: place for place, call in enumerate(sent.tool_calls or [])}
        if self.continue_final_message and messages[-1]["role"] == "assistant":
            messages[-1]["prefix"] = True
        return messages

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments for `env.chat`."""
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools or []]
        stops = self.stop if isinstance(self.stop, list) else [self.stop]
        return {
            "role": self.model,
            "tools": [] if self.tool_choice == "none" else tools,
            "stop": [stop for stop in stops if stop],
            "max_tokens": self.max_completion_tokens or self.max_tokens,
        }


_REQUESTS: dict[str, Any] = {"POST /v1/chat/completions": ChatRequest, "POST /v1/search": SearchRequest}


@dataclass
class Account:
    """Make it on the event loop that its callables must run on."""

    chat: Callable  # async (ChatRequest) -> Reply
    search: Callable  # async (SearchRequest) -> passages
    roles: Sequence[str]
    recording: bool = True  # calls may be trained: sampling is the run's, and the fields below are filled
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    requests: list[tuple[bytes, Future]] = field(default_factory=list)  # each body, and its result
    refusals: list[ApiError] = field(default_factory=list)


class ChatServer:
    def __init__(self, listener: socket.socket) -> None:
        self._fastapi = require("fastapi", "serve")
        uvicorn = require("uvicorn", "serve")
        self.url = f"{base_url(listener)}/v1"
        self.accounts: dict[str, Account] = {}  # by key

        app = self._fastapi.FastAPI(openapi_url=None)
        app.add_route("/{path:path}", self._respond, methods=["GET", "POST"])
        # A connection that the server closes while a client reuses it would look like a failed request.
        settings = uvicorn.Config(app, log_level="error", timeout_keep_alive=3600)
        self.uvicorn = uvicorn.Server(settings)
        threading.Thread(target=self.uvicorn.run, args=([listener],), daemon=True).start()

    async def _respond(self, http: Any) -> Any:
        key = http.headers.get("authorization", "").removeprefix("Bearer ")
        account = self.accounts.get(key) or self.accounts.get(ANY_KEY)
        status = 200
        headers = {"x-should-retry": "false"}  # endpoints behind us have had their retries
        try:
            if account is None:
                raise ApiError(401, "invalid_api_key", "the key is wrong, or its episode has ended")
            content = await _route(http, account, headers)
        except ApiError as error:
            status = error.status
            kind = "server_error" if status >= 500 else "invalid_request_error"
            content = {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}
            if account and account.recording:
                account.refusals.append(error)
        if isinstance(content, str):
            return self._fastapi.Response(content, status, headers, "text/event-stream")
        return self._fastapi.Response(json.dumps(content), status, headers, "application/json")


async def _route(http: Any, account: Account, headers: dict[str, str]) -> dict[str, Any] | str:
    """The response, as JSON or as server-sent events. Adds to its `headers`."""
    route = f"{http.method} {http.url.path}"
    if route == "GET /v1/models":
        card = {"object": "model", "created": 0, "owned_by": "nanocapo"}
        return {"object": "list", "data": [{"id": role, **card} for role in account.roles]}
    if route not in _REQUESTS:
        raise ApiError(404, "unknown_url", f"there is no {route}; use /v1/chat/completions")
    if "origin" in http.headers:  # loopback does not keep out a web page in the user's own browser
        raise ApiError(403, "origin_refused", "requests from web pages are not served")
    if (body := await read_body(http, MAX_BODY_BYTES)) is None:
        raise ApiError(413, "request_too_large", f"the body is over {MAX_BODY_BYTES} bytes; send less")
    try:
        request = _REQUESTS[route].model_validate_json(body)
    except ValidationError as errors:
        problems = [f"{error['loc']}: {error['msg']}" for error in errors.errors()]
        raise ApiError(400, "invalid_value", "; ".join(problems[:3])) from None
    if isinstance(request, SearchRequest):
        passages = await _result(account, account.search, request, body)
        return {"passages": [asdict(passage) for passage in passages]}

    if request.model not in account.roles:
        message = f"the model's name picks a role; use one of: {', '.join(account.roles)}"
        raise ApiError(404, "model_not_found", message)
    honoured = () if account.recording else ("temperature", "seed")
    overridden = []
    for name, value in request:
        if name in REFUSED and value not in (None, REFUSED[name]):
            raise ApiError(400, "unsupported_parameter", f"{name} is not supported; remove it")
        if name in OVERRIDDEN and name not in honoured and value not in (None, *OVERRIDDEN[name]):
            warn_once(f"a request's {name} is overridden: sampling follows the config")
            overridden.append(name)
            headers["x-nanocapo-overridden"] = ", ".join(overridden)
    retried = http.headers.get("x-stainless-retry-count", "0") != "0"  # set by OpenAI's clients
    reply = await _result(account, account.chat, request, body, retried)
    return _completion(request, reply)


async def _result(
    account: Account, handler: Callable, request: Any, body: bytes, retried: bool = False
) -> Any:
    """Run a handler on the account's loop. A retry gets the first result, and so is trained once."""
    future = dict(account.requests).get(body) if retried else None
    if future is None:
        future = asyncio.run_coroutine_threadsafe(handler(request), account.loop)
        if account.recording:
            account.requests.append((body, future))
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        raise ApiError(401, "invalid_api_key", "the key's episode has ended") from None
    except PolicyFailure as failure:
        if failure.status == "length":  # of any role
            raise ApiError(400, "context_length_exceeded", "the maximum context length is exceeded") from None
        raise ApiError(400, failure.status, "the episode has made too many requests") from None
    except UserError as error:
        code = "invalid_value" if isinstance(error, RefusedMessages) else "invalid_settings"
        raise ApiError(400, code, str(error)) from None
    except ServiceError as error:
        raise ApiError(502, "service_failed", str(error)) from None


def _completion(request: ChatRequest, reply: Reply) -> dict[str, Any] | str:
    """Readable tool calls leave the text. A malformed one stays in it, for the agent to deal with."""
    options = request.options
    offered = {tool["function"]["name"] for tool in options["tools"]}
    text = reply.text
    calls: list[dict] = []
    extents = set()
    for action in reply.actions:
        if action.name in offered and len(action.spans) == 1:  # a pair of tags spells its name twice
            arguments = json.dumps(action.arguments, ensure_ascii=False)
            function = {"name": action.name, "arguments": arguments}
            call_id = "call_" + secrets.token_hex(12)
            calls.append({"index": len(calls), "id": call_id, "type": "function", "function": function})
            extents.add(action.extent)
    for start, end in sorted(extents, reverse=True):
        text = text[:start] + text[end:]
    stop_end = end_of_stop(text, options["stop"], reply.open_thought)
    if stop_end and not request.include_stop_str_in_output:
        candidates = [text[:stop_end].removesuffix(stop) for stop in options["stop"]]
        text = min(candidates, key=len)  # the longest stop string that ends there

    message: dict[str, Any] = {"role": "assistant", "content": text}
    finish = "stop"
    if calls:
        message["content"] = text.strip() or None
        message["tool_calls"] = calls
        finish = "tool_calls"
    if reply.finish == "length":
        finish = "length"
    completion_id = "chatcmpl-" + secrets.token_hex(12)
    head = {"id": completion_id, "created": int(time.time()), "model": request.model}
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.reply_tokens}
    usage["total_tokens"] = sum(usage.values())
    if not request.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}

    # Replies are sampled in batches, so a stream has nothing to send early.
    chunks: list[dict] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = ""
    for chunk in chunks:
        event = json.dumps({**head, "object": "chat.completion.chunk", **chunk})
        events += f"data: {event}\n\n"
    return events + "data: [DONE]\n\n"
