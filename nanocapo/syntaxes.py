"""How model families write tool calls and thoughts. To add a syntax, list its reader in SYNTAXES.

transformers can parse some of these, but does not say where a tool's name stands, which CAPO's labels need.
A reader is given what stands between a syntax's marks, and raises ValueError if it cannot read that.
"""

import ast
import functools
import json
import re
from collections.abc import Collection, Iterator, Sequence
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


# Thoughts. What a reasoning model drafts in one is not run, and stops nothing. Throughout, `open_thought` is
# the mark that closes a thought which the prompt has opened, or "".

# What opens a thought, and what closes it.
MARKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # after which gpt-oss writes its reply


def thoughts(
    text: str, open_thought: str = "", tags: Collection[str] = (), prompt_known: bool = False
) -> Iterator[tuple[int, int, str]]:
    """Each thought's start and end, and the closing mark that it lacks if the text ends inside it.

    Marks inside a tool call, or between `tags`, are only text. A </think> that nothing opened ends a first
    thought, but is stray after an action. An endpoint's unknown prompt may have opened one, though: there,
    text both before that action and after the mark shows the action to be a draft.
    """
    patterns = ["</think>", *map(re.escape, MARKS)]
    for kind in [*SYNTAXES, *tag_syntaxes(tags)]:
        rest = ".*"
        if kind.closing:
            rest = f"(?:(?!{kind.opening}).)*?" + re.escape(kind.closing)
        patterns.append(kind.opening + rest)
    mark_or_action = re.compile("|".join(patterns), re.DOTALL)

    closing = open_thought
    start = position = 0
    first_action = None  # where it starts
    may_be_open = True
    while True:
        if closing:
            found = text.find(closing, position)
            if found < 0:
                yield start, len(text), closing
                return
            position = found + len(closing)
            may_be_open = False
            yield start, position, ""
        if not (match := mark_or_action.search(text, position)):
            return
        start, position = match.span()
        closing = MARKS.get(match[0], "")
        if match[0] != "</think>":
            if first_action is None:
                first_action = start
        elif may_be_open:
            may_be_open = False
            is_surrounded = text[:first_action].strip() and text[position:].strip()
            if first_action is None or (is_surrounded and not prompt_known):
                yield 0, position, ""


def is_thinking(text: str) -> bool:
    return any(unclosed for _, _, unclosed in thoughts(text))


def blanked(text: str, open_thought: str = "", tags: Collection[str] = (), prompt_known: bool = False) -> str:
    """The text with spaces in place of its thoughts, so that offsets still hold."""
    characters = list(text)
    for start, end, _ in thoughts(text, open_thought, tags, prompt_known):
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def conclusion(text: str, open_thought: str = "", tags: Collection[str] = ()) -> str:
    """What follows the last finished thought, up to any unfinished one."""
    first, last = 0, len(text)
    for start, end, unclosed in thoughts(text, open_thought, tags):
        if unclosed:
            last = start
        else:
            first = end
    return text[first:last].rpartition(_FINAL_CHANNEL)[2].strip()


def end_of_stop(text: str, stops: Sequence[str], open_thought: str = "") -> int | None:
    """Where the first stop string ends that is not inside a thought. A closing mark may itself be one."""
    tags = re.findall(r"</([^<>]+)>", " ".join(stops))
    spans = list(thoughts(text, open_thought, tags))
    ends = []
    for stop in filter(None, stops):
        for match in re.finditer(re.escape(stop), text):
            at = match.end()
            inside = any(start < at and (unclosed or at < end) for start, end, unclosed in spans)
            if not inside:
                ends.append(at)
                break
    return min(ends, default=None)
