"""Actions as text: describing tools, finding tool calls and tags in a reply, and running them."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from nanocapo.errors import UserError
from nanocapo.plugins import signature_of
from nanocapo.records import Action, Tool
from nanocapo.syntaxes import HERMES, Syntax, blanked, tag_syntaxes, thoughts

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
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{call}</tool_call>"


def parse_actions(
    text: str,
    tools: Collection[str] = (),
    tags: Collection[str] = (),
    syntax: Syntax = HERMES,
    open_thought: str = "",
    prompt_known: bool = False,
) -> list[Action]:
    """The tool calls and tags of a reply, in order, in linear time. What a tag encloses is only text.

    `tools` are names, or map each name to its parameters' JSON schema. Calls may be in `syntax` or in ours.
    Thoughts are skipped, and `syntaxes.thoughts` explains the last two arguments.
    """
    actions = []
    if "think" in tags:
        for start, end, missing in thoughts(text, open_thought, tags, prompt_known):
            if missing:
                actions.append(_never_closed("</think>", start))
            elif text.startswith("<think>", start):
                actions.append(_tag_action("think", text, start, end))

    text = blanked(text, open_thought, tags, prompt_known)
    kinds = tag_syntaxes(tags)
    if tools:
        kinds += [syntax, HERMES]
    groups = [f"({kind.opening})" for kind in kinds]
    opening = re.compile("|".join(groups) or "(?!)")
    unclosed = set()  # closing marks that the rest of the text lacks
    position = 0
    while match := opening.search(text, position):
        kind = kinds[(match.lastindex or 1) - 1]
        start = position = match.end()
        if kind.closing in unclosed:
            continue
        if not kind.closing:
            following = opening.search(text, start + 1)
            end = following.start() if following else len(text)
            last_quote = max(start, text.rfind('"', start, end))
            if (stray := text.find("</think>", last_quote, end)) >= 0:
                end = stray
        elif (end := text.find(kind.closing, start)) < 0:
            actions.append(_never_closed(kind.closing, match.start()))
            unclosed.add(kind.closing)
            continue
        position = end + len(kind.closing)
        if kind.read:
            for action in _tool_actions(kind, text[start:end], start, tools):
                action.extent = (match.start(), position)
                actions.append(action)
        else:
            actions.append(_tag_action(kind.name, text, match.start(), position))
    return sorted(actions, key=lambda action: action.extent)


def _tag_action(tag: str, text: str, start: int, end: int) -> Action:
    opened = start + 1 + len(tag)  # where the name ends in <tag>
    closed = end - 1 - len(tag)  # and starts in </tag>
    inside = text[opened + 1 : closed - 2]
    names = [(start + 1, opened), (closed, end - 1)]
    return Action(tag, text=inside.strip(), spans=names, extent=(start, end))


def _never_closed(closing: str, at: int) -> Action:
    return Action(MALFORMED, error=f"The {closing.strip('</|>')} tag was never closed.", extent=(at, at))


def _tool_actions(syntax: Syntax, body: str, offset: int, tools: Collection[str]) -> Iterator[Action]:
    try:
        calls = syntax.read(body)
        for call in calls:
            json.dumps(call.arguments, ensure_ascii=False).encode()  # half of a surrogate pair is not text
    except (ValueError, TypeError, RecursionError):
        form = "valid JSON" if syntax is HERMES else "well formed"
        yield Action(MALFORMED, error=f"The tool call is not {form}.")
        return

    for name, at, arguments, typed in calls:
        if not isinstance(arguments, dict):
            yield Action(MALFORMED, error="A tool call is an object with a name and an object of arguments.")
        elif name not in list(tools):
            yield Action(MALFORMED, error=f"No such tool. The tools are: {', '.join(tools)}.")
        else:
            if not typed and isinstance(tools, Mapping):
                arguments = _typed(arguments, tools[name])
            start = offset + at
            yield Action(name, arguments, spans=[(start, start + len(name))])


def _typed(arguments: dict[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """Values that a syntax wrote as text, read as JSON where the tool does not ask for text."""
    typed: dict[str, Any] = dict(arguments)
    for name, text in arguments.items():
        parameter = schema.get("properties", {}).get(name)
        if not isinstance(parameter, dict):
            continue
        kinds: list[str] = []  # the JSON types that it may have
        for option in parameter.get("anyOf", [parameter]):
            if "$ref" in option:  # a nested model or an enum
                definition = option["$ref"].removeprefix("#/$defs/")
                option = schema.get("$defs", {}).get(definition, {})
            kind = option.get("type", [])
            kinds += [kind] if isinstance(kind, str) else kind
        if kinds and "string" not in kinds:
            with contextlib.suppress(ValueError, RecursionError):
                typed[name] = json.loads(_AS_JSON.get(text, text))
    return typed


def tool_schema(tool: Tool) -> dict[str, Any]:
    """OpenAI's description of a tool."""
    if isinstance(tool, dict):
        return tool
    _, parameters = _signature(tool)
    function = {"name": tool.__name__, "description": inspect.getdoc(tool), "parameters": parameters}
    return {"type": "function", "function": function}


async def run_tool(action: Action, tools: Sequence[Callable[..., Any]]) -> str | None:
    """The tool's result as text. Bad arguments set `action.error`, which comes back as the observation.

    A tool refuses arguments of the right type by raising ValueError or ArithmeticError.
    """
    if not action.error:
        tool = next(tool for tool in tools if tool.__name__ == action.name)
        model, _ = _signature(tool)
        try:
            arguments = model.model_validate(action.arguments)
            result = tool(**dict(arguments))
            result = await result if inspect.isawaitable(result) else result
            return None if result is None else str(result)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                where = ".".join(map(str, problem["loc"]))
                problems.append(f"{where}: {problem['msg']}")
            action.error = f"Bad arguments for {action.name}. {'; '.join(problems)}."
        except (ValueError, ArithmeticError) as error:
            action.error = f"{action.name} failed: {error}"
    return defuse(action.error)


def _signature(tool: Callable[..., Any]) -> tuple[type[BaseModel], dict[str, Any]]:
    """A pydantic model of the arguments that the policy chooses, and its JSON schema."""
    if not inspect.getdoc(tool):
        raise UserError(f"tool {tool.__name__} has no docstring; add one, as the model reads it")
    fixed = getattr(tool, "keywords", {})  # set in the config
    free = [p for p in signature_of(tool).parameters.values() if p.name not in fixed]
    if all(isinstance(p.default, Hashable) for p in free):
        return _arguments_model(*free)
    return _arguments_model.__wrapped__(*free)  # past the cache


@functools.cache
def _arguments_model(*parameters: inspect.Parameter) -> tuple[type[BaseModel], dict[str, Any]]:
    fields: dict[str, Any] = {}
    for p in parameters:
        kind = Any if p.annotation is p.empty else p.annotation
        fields[p.name] = (kind, ... if p.default is p.empty else p.default)
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    model = create_model("arguments", __config__=config, **fields)
    schema = model.model_json_schema()
    for part in [schema, *schema["properties"].values()]:
        part.pop("title", None)  # it repeats the name, at a cost in every prompt
    return model, schema
