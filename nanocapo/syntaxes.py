"""The ways in which model families write a tool call. To add one, write its reader and list it in SYNTAXES.

transformers can parse some of these, but does not say where a tool's name stands, which CAPO's labels need.
A reader is given what stands between a syntax's marks, and raises ValueError if it cannot read that.
"""

import ast
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\]:]')
_HARMONY_OPENING = r"(?:<\|start\|>assistant)?(?:<\|channel\|>commentary)? ?to=functions\."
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
    calls, depth = (parsed, 2) if isinstance(parsed, list) else ([parsed], 1)

    # Find where each call's name starts. An argument may be called "name" too, but lies deeper.
    tokens = list(_JSON_TOKEN.finditer(body))
    places = []
    level = 0
    for key, colon, value in zip(tokens, tokens[1:], tokens[2:]):
        level += (key[0] in "{[") - (key[0] in "}]")
        if level == depth and colon[0] == ":" and json.loads(key[0]) == "name":
            places.append(value.start() + 1)
    if not calls or len(places) != len(calls) or not all(isinstance(call, dict) for call in calls):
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
    rest = call["rest"].strip()
    argument = re.compile(rf"{argument_pattern}\s*", re.DOTALL)
    arguments = {}
    position = 0
    while position < len(rest):
        if not (match := argument.match(rest, position)):
            raise ValueError
        arguments[match[1]] = match[2]
        position = match.end()
    return [Invocation(call["name"], call.start("name"), arguments, typed=False)]


def _xml_call(body: str) -> list[Invocation]:
    """<function=f><parameter=key>value</parameter></function>"""
    argument = r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"
    return _tagged_call(rf"<function={_NAME}>(?P<rest>.*)</function>", argument, body)


def _glm_call(body: str) -> list[Invocation]:
    """f<arg_key>key</arg_key><arg_value>value</arg_value>"""
    argument = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    return _tagged_call(rf"{_NAME}(?P<rest>.*)", argument, body)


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
        is_text = index % 2
        as_json += json.dumps(part) if is_text else re.sub(r"(?<![\w-])([\w-]+):", r'"\1":', part)
    return [Invocation(call["name"], call.start("name"), json.loads(as_json))]


def _python_calls(body: str) -> list[Invocation]:
    """f(key="text"), a call a line or in a list. It is parsed, never run."""
    found = []
    lines = body.lstrip().split("\n")
    indent = len(body) - len(body.lstrip())
    try:
        for statement in ast.parse(body.lstrip()).body:
            value: Any = getattr(statement, "value", None)
            calls: list[Any] = value.elts if isinstance(value, ast.List) else [value]
            for call in calls:
                if call.args:
                    raise ValueError
                arguments = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
                line_start = sum(len(line) + 1 for line in lines[: call.lineno - 1])
                column = len(lines[call.lineno - 1].encode()[: call.col_offset].decode())  # ast counts bytes
                found.append(Invocation(call.func.id, indent + line_start + column, arguments))
    except (SyntaxError, AttributeError, TypeError, IndexError, MemoryError):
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
    Syntax(
        "bare JSON",
        r"(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>)?(?=\{\s*\"(?:name|type)\")",
        "",
        _json_calls,
    ),
]
