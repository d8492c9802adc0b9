"""The ways in which model families write a tool call. To add one, write its reader and list it in SYNTAXES.

transformers can parse some of these, but does not say where a tool's name stands, which CAPO's labels need.
A reader is given what stands between a syntax's marks, and raises ValueError if it cannot read that.
"""

import ast
import functools
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

_JSON_TOKEN = re.compile(r'(?P<name>"name"\s*:\s*)|"(?:[^"\\]|\\.)*"|[{}]')
_HARMONY_OPENING = r"(?:<\|start\|>assistant)?(?:<\|channel\|>commentary)? ?to=functions\."
_BARE_OPENING = r"(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>)?(?=\{\s*\"(?:name|type)\")"
_NAME = r"(?P<name>[\w.-]+)"


class Invocation(NamedTuple):
    name: Any
    at: int  # where the name starts in what the reader was given
    arguments: Any
    typed: bool = True  # false where the syntax writes the number 7 and the text "7" alike


class Syntax(NamedTuple):
    name: str
    opening: str  # a regular expression
    closing: str  # plain text; without any, a call runs to the next opening or to the reply's end
    read: Any = None  # text -> list[Invocation]; a plain tag has no reader


def tag_syntaxes(tags: Collection[str]) -> list[Syntax]:
    return [Syntax(tag, re.escape(f"<{tag}>"), f"</{tag}>") for tag in tags if tag != "think"]


def _json_calls(body: str) -> list[Invocation]:
    """{"name": "f", "arguments": {...}}, or a list of those. Llama says "parameters"."""
    parsed = json.loads(body)
    calls = parsed if isinstance(parsed, list) else [parsed]

    # Find where each call's name starts. An argument may be called "name" too, but lies in a deeper object.
    places = []
    depth = 0
    for token in _JSON_TOKEN.finditer(body):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        elif token["name"] and depth == 1:
            places.append(token.end() + 1)
    are_objects = all(isinstance(call, dict) for call in calls)
    if not (calls and are_objects and len(places) == len(calls)):
        return [Invocation(None, 0, None)]

    found = []
    for call, at in zip(calls, places):
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):  # as OpenAI's protocol has them
            arguments = json.loads(arguments)
        found.append(Invocation(call.get("name"), at, arguments))
    return found


def _whole(pattern: str, body: str) -> re.Match[str]:
    if not (match := re.fullmatch(rf"\s*{pattern}\s*", body, re.DOTALL)):
        raise ValueError
    return match


def _tagged_call(call_pattern: str, argument_pattern: str, body: str) -> list[Invocation]:
    call = _whole(call_pattern, body)
    arguments = dict(re.findall(rf"{argument_pattern}\s*|.+", call["rest"].strip(), re.DOTALL))
    if "" in arguments:  # text that is no argument
        raise ValueError
    return [Invocation(call["name"], call.start("name"), arguments, typed=False)]


# <function=f><parameter=key>value</parameter></function>
_xml_call = functools.partial(
    _tagged_call, rf"<function={_NAME}>(?P<rest>.*)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
)
# f<arg_key>key</arg_key><arg_value>value</arg_value>
_glm_call = functools.partial(
    _tagged_call, rf"{_NAME}(?P<rest>.*)", r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
)


def _mistral_calls(body: str) -> list[Invocation]:
    """A JSON list, or f[ARGS]{...}"""
    if body.lstrip().startswith("["):
        return _json_calls(body)
    call = _whole(rf"{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\](?P<rest>.*)", body)
    return [Invocation(call["name"], call.start("name"), json.loads(call["rest"]))]


def _harmony_call(body: str) -> list[Invocation]:
    """f<|channel|>commentary json<|message|>{...}"""
    call = _whole(rf"{_NAME}[^{{]*<\|message\|>(?P<rest>.*)", body)
    return [Invocation(call["name"], call.start("name"), json.loads(call["rest"]))]


def _gemma_call(body: str) -> list[Invocation]:
    """call:f{key:<|"|>text<|"|>}, which is JSON but for its quotes."""
    call = _whole(rf"call:{_NAME}(?P<rest>\{{.*\}})", body)
    as_json = ""
    for index, part in enumerate(call["rest"].split('<|"|>')):
        if index % 2:  # between two quotes
            as_json += json.dumps(part)
        else:
            as_json += re.sub(r"(?<![\w-])([\w-]+):", r'"\1":', part)
    return [Invocation(call["name"], call.start("name"), json.loads(as_json))]


def _python_calls(body: str) -> list[Invocation]:
    """f(key="text"), a call a line or in a list. It is parsed, never run."""
    found = []
    source = body.lstrip()
    position = 0
    try:
        for statement in ast.parse(source).body:
            value: Any = getattr(statement, "value", None)
            calls: list[Any] = value.elts if isinstance(value, ast.List) else [value]
            for call in calls:
                if call.args:
                    raise ValueError
                arguments = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
                written = ast.get_source_segment(source, call) or ""
                position = body.index(written, position)
                found.append(Invocation(call.func.id, position, arguments))
                position += len(written)
    except (SyntaxError, AttributeError, MemoryError):
        raise ValueError from None
    return found


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):  # true, false or null
        return json.loads(node.id)
    return ast.literal_eval(node)


HERMES = Syntax("Hermes", "<tool_call>", "</tool_call>", _json_calls)  # ours, which any model may use
SYNTAXES = [
    HERMES,
    Syntax("XML", r"<tool_call>(?=\s*<function=)", "</tool_call>", _xml_call),
    Syntax("GLM", r"<tool_call>(?=\s*\w)", "</tool_call>", _glm_call),
    Syntax("Mistral", r"\[TOOL_CALLS\]", "", _mistral_calls),
    Syntax("Gemma", r"<\|tool_call>", "<tool_call|>", _gemma_call),
    Syntax("Python", "<function_calls>", "</function_calls>", _python_calls),
    Syntax("Python list", r"<\|tool_call_start\|>", "<|tool_call_end|>", _python_calls),
    Syntax("Harmony", _HARMONY_OPENING, "", _harmony_call),
    Syntax("bare JSON", _BARE_OPENING, "", _json_calls),
]
