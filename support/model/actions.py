"""Actions as text: describing tools, finding tool calls and tags in a reply, and running them."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from support.errors import UserError
from support.records import Action, Tool

MALFORMED = "malformed"  # the name of an action that could not be read
JOINER = "\u200b"  # a zero-width space: it breaks a marker and leaves the text readable
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\]:]')


def defuse(text: str) -> str:
    """Break every tag in untrusted text, so that it cannot close its wrapper or be copied as an action."""
    return re.sub(r"<(?=[/|A-Za-z])", "<" + JOINER, text)


def unlisted(line: str) -> str:
    """Without the bullet, number or quotes that models put around an item of a list."""
    return re.sub(r"^(\d+[.)]|[-*•]) +", "", line.strip()).strip('*", ')


def tool_call(name: str, /, **arguments: Any) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def parse_actions(text: str, tools: Collection[str] = (), tags: Collection[str] = ()) -> list[Action]:
    """The tool calls and tags of a reply, in order, in linear time. What a tag encloses is only text."""
    known = {*tags, *(["tool_call"] if tools else [])}
    opening = re.compile("<({})>".format("|".join(map(re.escape, known | {"think"}))))
    actions, unclosed, position = [], set(), 0
    while match := opening.search(text, position):
        name, position = match[1], match.end()
        end = -1 if name in unclosed else text.find(f"</{name}>", position)
        if end < 0:
            if name in known and name not in unclosed:
                actions.append(Action(MALFORMED, error=f"The {name} tag was never closed."))
            unclosed.add(name)
            continue
        if name == "tool_call":
            actions.append(_parse_tool_call(text[position:end], position, tools))
        elif name in known:  # a model's own <think> block is skipped unless it is an action
            spans = [match.span(1), (end + 2, end + 2 + len(name))]
            actions.append(Action(name, text=text[position:end].strip(), spans=spans))
        position = end + len(name) + 3
    return actions


def _parse_tool_call(body: str, offset: int, tools: Collection[str]) -> Action:
    try:
        call = json.loads(body)
        json.dumps(call, ensure_ascii=False).encode()  # an escaped half of a surrogate pair is not text
    except (ValueError, RecursionError):
        return Action(MALFORMED, error="The tool call is not valid JSON.")
    if not isinstance(call, dict) or not isinstance(call.get("arguments", {}), dict):
        return Action(MALFORMED, error="A tool call is an object with a name and an object of arguments.")
    if not isinstance(call.get("name"), str) or call["name"] not in tools:
        return Action(MALFORMED, error=f"No such tool. The tools are: {', '.join(tools)}.")
    start, end = _name_span(body)
    return Action(call["name"], call.get("arguments", {}), spans=[(offset + start, offset + end)])


def _name_span(body: str) -> tuple[int, int]:
    """Where the value of the outer "name" stands in valid JSON. An argument may be called "name" too."""
    tokens = list(_JSON_TOKEN.finditer(body))
    depth, span = 0, (0, 0)
    for key, colon, value in zip(tokens, tokens[1:], tokens[2:]):
        depth += (key[0] in "{[") - (key[0] in "}]")
        if depth == 1 and colon[0] == ":" and json.loads(key[0]) == "name":
            span = (value.start() + 1, value.end() - 1)
    return span


def tool_schema(tool: Tool) -> dict[str, Any]:
    """OpenAI's description of a tool."""
    if isinstance(tool, dict):
        return tool
    description, parameters = inspect.getdoc(tool), _signature(tool)[1]
    function = {"name": tool.__name__, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


async def run_tool(action: Action, tools: Sequence[Callable[..., Any]]) -> str | None:
    """The tool's result as text. Bad arguments set `action.error`, which comes back as the observation.

    A tool refuses arguments of the right type by raising ValueError or ArithmeticError.
    """
    if not action.error:
        tool = next(tool for tool in tools if tool.__name__ == action.name)
        try:
            result = tool(**dict(_signature(tool)[0].model_validate(action.arguments)))
            result = await result if inspect.isawaitable(result) else result
            return None if result is None else str(result)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            action.error = f"Bad arguments for {action.name}. {'; '.join(problems)}."
        except (ValueError, ArithmeticError) as error:
            action.error = f"{action.name} failed: {error}"
    return defuse(action.error)


def _signature(tool: Callable[..., Any]) -> tuple[type[BaseModel], dict[str, Any]]:
    if not inspect.getdoc(tool):
        raise UserError(f"tool {tool.__name__} has no docstring; add one, as the model reads it")
    fixed = getattr(tool, "keywords", {})  # set in the config, so not the model's to choose
    signature = inspect.signature(tool, eval_str=True)
    return _arguments_model(signature, frozenset(fixed))


@functools.cache
def _arguments_model(
    signature: inspect.Signature, fixed: frozenset[str]
) -> tuple[type[BaseModel], dict[str, Any]]:
    fields: dict[str, Any] = {
        name: (Any if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
        for name, p in signature.parameters.items()
        if name not in fixed
    }
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    model = create_model("arguments", __config__=config, **fields)
    schema = model.model_json_schema()
    for part in [schema, *schema["properties"].values()]:
        part.pop("title", None)  # it repeats the name, at a cost in every prompt
    return model, schema
