"""Actions as text: describing tools, finding tool calls and tags in a reply, and running them."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from nanocapo.errors import UserError
from nanocapo.reasoning import blanked, thoughts
from nanocapo.records import Action, Tool
from nanocapo.syntaxes import HERMES, Syntax

MALFORMED = "malformed"  # the name of an action that could not be read
JOINER = "\u200b"  # a zero-width space: it breaks a marker and leaves the text readable
_AS_JSON = {"True": "true", "False": "false", "None": "null"}  # templates print values as Python does


def defuse(text: str) -> str:
    """Break every tag in untrusted text, so that it cannot close its wrapper or be copied as an action."""
    return re.sub(r"<(?=[/|A-Za-z])", "<" + JOINER, text)


def unlisted(line: str) -> str:
    """Without the bullet, number or quotes that models put around an item of a list."""
    return re.sub(r"^(\d+[.)]|[-*•]) +", "", line.strip()).strip('*", ')


def tool_call(name: str, /, **arguments: Any) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def parse_actions(
    text: str,
    tools: Collection[str] = (),
    tags: Collection[str] = (),
    syntax: Syntax = HERMES,
    awaited: str = "",
) -> list[Action]:
    """The tool calls and tags of a reply, in order, in linear time. What a tag encloses is only text.

    `tools` are names, or map each name to its parameters' JSON schema. Calls may be in `syntax` or in ours.
    Thoughts are skipped, `awaited` being the mark that closes one which the prompt has opened.
    """
    actions = _thoughts_as_actions(text, awaited) if "think" in tags else []
    text = blanked(text, awaited)
    kinds: list[Any] = [tag for tag in tags if tag != "think"]
    openings = [re.escape(f"<{tag}>") for tag in kinds]
    for candidate in dict.fromkeys([syntax, HERMES] if tools else []):
        kinds.append(candidate)
        openings.append(candidate.opening)
    opening = re.compile("|".join(f"({pattern})" for pattern in openings) or "(?!)")

    unclosed = set()
    position = 0
    while match := opening.search(text, position):
        kind = kinds[(match.lastindex or 1) - 1]
        closing = f"</{kind}>" if isinstance(kind, str) else kind.closing
        start = match.end()
        if not closing:
            following = opening.search(text, start + 1)
            end = following.start() if following else len(text)
        else:
            end = -1 if closing in unclosed else text.find(closing, start)
        if end < 0:
            if closing not in unclosed:
                actions.append(_never_closed(closing, match.start()))
            unclosed.add(closing)
            position = start
            continue
        position = end + len(closing)
        extent = (match.start(), position)
        if isinstance(kind, str):
            actions.append(_tag_action(kind, text, extent))
        else:
            actions += _tool_actions(kind, text[start:end], start, tools, extent)
    return sorted(actions, key=lambda action: action.extent)


def _tag_action(tag: str, text: str, extent: tuple[int, int]) -> Action:
    start, end = extent
    opening_name = (start + 1, start + 1 + len(tag))
    closing_name = (end - 1 - len(tag), end - 1)
    inside = text[opening_name[1] + 1 : closing_name[0] - 2]
    return Action(tag, text=inside.strip(), spans=[opening_name, closing_name], extent=extent)


def _never_closed(closing: str, at: int) -> Action:
    return Action(MALFORMED, error=f"The {closing.strip('</|>')} tag was never closed.", extent=(at, at))


def _thoughts_as_actions(text: str, awaited: str) -> list[Action]:
    actions = []
    for start, end in thoughts(text, awaited):
        if end is None:
            actions.append(_never_closed("</think>", start))
        elif text.startswith("<think>", start):
            actions.append(_tag_action("think", text, (start, end)))
    return actions


def _tool_actions(
    syntax: Syntax, body: str, offset: int, tools: Collection[str], extent: tuple[int, int]
) -> list[Action]:
    try:
        calls = syntax.read(body)
        for call in calls:
            json.dumps(call.arguments, ensure_ascii=False).encode()  # half of a surrogate pair is not text
    except (ValueError, TypeError, RecursionError):
        form = "valid JSON" if syntax is HERMES else "well formed"
        return [Action(MALFORMED, error=f"The tool call is not {form}.", extent=extent)]

    actions = []
    for call in calls:
        action = Action(MALFORMED, extent=extent)
        if not isinstance(call.arguments, dict):
            action.error = "A tool call is an object with a name and an object of arguments."
        elif not isinstance(call.name, str) or call.name not in tools:
            action.error = f"No such tool. The tools are: {', '.join(tools)}."
        else:
            schema = tools[call.name] if isinstance(tools, Mapping) else {}
            action.name = call.name
            action.arguments = call.arguments if call.typed else _typed(call.arguments, schema)
            action.spans = [(offset + call.at, offset + call.at + len(call.name))]
        actions.append(action)
    return actions


def _typed(arguments: dict[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """Values that a syntax wrote as text, read as JSON where the tool does not ask for text."""
    typed: dict[str, Any] = dict(arguments)
    for name, text in arguments.items():
        parameter = schema.get("properties", {}).get(name)
        kinds = _kinds(parameter, schema)
        if kinds and "string" not in kinds:
            with contextlib.suppress(ValueError, RecursionError):
                typed[name] = json.loads(_AS_JSON.get(text, text))
    return typed


def _kinds(parameter: Any, schema: dict[str, Any]) -> list[str]:
    """The JSON types that a parameter of a tool's `schema` may have."""
    if not isinstance(parameter, dict):
        return []
    kinds: list[str] = []
    for option in parameter.get("anyOf", [parameter]):
        if "$ref" in option:  # a nested model or an enum
            option = schema.get("$defs", {}).get(option["$ref"].rpartition("/")[2], {})
        kind = option.get("type", [])
        kinds += [kind] if isinstance(kind, str) else kind
    return kinds


def tool_schema(tool: Tool) -> dict[str, Any]:
    """OpenAI's description of a tool."""
    if isinstance(tool, dict):
        return tool
    description = inspect.getdoc(tool)
    parameters = _signature(tool)[1]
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
    can_be_cached = all(isinstance(p.default, Hashable) for p in signature.parameters.values())
    build = _arguments_model if can_be_cached else _arguments_model.__wrapped__
    return build(signature, frozenset(fixed))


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
