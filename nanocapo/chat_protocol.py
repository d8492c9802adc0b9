"""OpenAI's chat completions protocol: reading a request, and shaping a reply or an error."""

import json
import time
import uuid
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json, PositiveInt

from nanocapo.reasoning import end_of_stop
from nanocapo.records import Message, Reply

# Each with the values that change nothing. We cannot give what another value promises...
REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    "logprobs": (False,),
    "functions": ([],),
}
# ... and these would have the policy sample from one distribution while another is trained.
OVERRIDDEN: dict[str, tuple[Any, ...]] = {
    "temperature": (),
    "seed": (),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none"),  # a call cannot be forced
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Invocation(BaseModel):
    name: str
    arguments: Json[dict[str, Any]]  # text on the wire, but chat templates want the object


class _ToolCall(BaseModel):
    id: str | int | None = None
    function: _Invocation


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | int | None = None

    def plain(self) -> Message:
        """Without call ids: they are random, and must not reach a prompt."""
        text = "".join(p.text for p in self.content) if isinstance(self.content, list) else self.content
        message: Message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": text or "",
        }
        if self.tool_calls:
            functions = [call.function.model_dump() for call in self.tool_calls]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message


def _in_call_order(messages: list[_Message]) -> list[_Message]:
    """Tool results may come in any order. With their ids gone, only their order ties them to the calls."""
    ordered: list[_Message] = []
    for are_results, neighbours in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].tool_calls or [])}
            ordered += sorted(neighbours, key=lambda result: places.get(result.tool_call_id, len(places)))
        else:
            ordered += neighbours
    return ordered


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str  # names a role
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    include_stop_str_in_output: bool = False  # vLLM's name for it
    continue_final_message: bool | None = None  # and for a reply that goes on from the assistant's text
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    def changes(self, parameters: dict[str, tuple[Any, ...]]) -> list[str]:
        """Those of `parameters` that this request sets to a value that matters."""
        return [name for name, value in self if name in parameters and value not in (None, *parameters[name])]

    @property
    def chat(self) -> list[Message]:
        messages = [message.plain() for message in _in_call_order(self.messages)]
        if self.continue_final_message and messages[-1]["role"] == "assistant":
            messages[-1]["prefix"] = True
        return messages

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments for `env.chat`."""
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools or []]
        return {
            "role": self.model,
            "tools": [] if self.tool_choice == "none" else tools,
            "stop": self.stops,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
        }


class SearchRequest(BaseModel):
    query: str
    k: Annotated[int, Field(ge=1, le=100)] = 3


def completion(request: ChatRequest, reply: Reply) -> dict[str, Any]:
    """Readable tool calls leave the text. A malformed one stays in it, for the agent to deal with."""
    offered = {tool["function"]["name"] for tool in request.options["tools"]}
    # A tool call spells its name once, and a pair of tags twice.
    tool_actions = [action for action in reply.actions if action.name in offered and len(action.spans) == 1]
    calls = []
    for action in tool_actions:
        function = {"name": action.name, "arguments": json.dumps(action.arguments, ensure_ascii=False)}
        calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
    text = reply.text
    for start, end in sorted({action.extent for action in tool_actions}, reverse=True):
        text = text[:start] + text[end:]
    stop_end = end_of_stop(text, request.stops, reply.awaited)
    if stop_end is not None and not request.include_stop_str_in_output:
        longest = max(len(stop) for stop in request.stops if text.endswith(stop, 0, stop_end))
        text = text[: stop_end - longest]

    said = {"content": text.strip() or None, "tool_calls": calls} if calls else {"content": text}
    finish = "length" if reply.finish == "length" else "tool_calls" if calls else "stop"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": {"role": "assistant", **said}, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.reply_tokens,
            "total_tokens": reply.prompt_tokens + reply.reply_tokens,
        },
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """A finished completion as server-sent events. Replies are sampled in batches, so none comes early."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    [choice] = whole["choices"]
    deltas = [{"role": "assistant", "content": choice["message"]["content"]}]
    for index, call in enumerate(choice["message"].get("tool_calls", [])):
        deltas.append({"tool_calls": [{"index": index, **call}]})
    pieces = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    pieces.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
    chunks: list[dict[str, Any]] = [{"choices": [piece]} for piece in pieces]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(head | chunk)}\n\n"
    yield "data: [DONE]\n\n"
