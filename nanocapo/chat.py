"""Messages to prompt ids, and sampled ids to text. Nothing here ever re-encodes a reply."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError

from nanocapo.actions import JOINER, parse_actions, tool_call
from nanocapo.errors import UserError, warn, warn_once
from nanocapo.records import Action, Episode, Message, Passage, Turn
from nanocapo.syntaxes import HERMES, MARKS, SYNTAXES, Syntax, conclusion, thoughts

Schemas = Sequence[dict[str, Any]]  # of tools, in OpenAI's shape

_QUESTION: Message = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
_FUNCTION = {"name": "probe_tool", "description": "Probe.", "parameters": _PARAMETERS}
_PROBE_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL_ENDS = ("<|call|>", "<|tool_response>", "<|eom_id|>")  # of templates that end a call unlike a turn
_WRAPPER = re.compile("<information>(.*)</information>", re.DOTALL)  # that a harness puts around results


class RefusedMessages(UserError):
    """A chat template does not take one request's messages."""


class ChatFormat:
    """A tokenizer with its chat template, the ids that end a reply, and its way of writing a tool call."""

    def __init__(self, tokenizer: Any, end_ids: Sequence[int], template: dict | None = None) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name_or_path} has no chat template; use an instruction-tuned model")
        self.tokenizer = tokenizer
        self.template = template or {}  # arguments of the chat template
        self._clock = _fixed_clock(self.template.get("today", "2026-01-01"))
        self.decode_cached = functools.lru_cache(2**14)(self.decode)  # the device waits while we decode

        self._added = tokenizer.added_tokens_decoder  # id -> token
        added = self._added.values()
        self._special = _any_of(token.content for token in added if token.special)
        self._markers = _any_of(token.content for token in added if token.special or "<" in token.content)

        # Templates differ in what they accept, how they end a turn and how they call a tool, so ask this one.
        self._has_system = True  # so that the probe reaches the template as it is
        system = {"role": "system", "content": "probe_text"}
        self._has_system = "probe_text" in self._try([system, _QUESTION])
        self.reply_opening = self._try([_QUESTION]).rpartition("?")[2]
        self.end_of_turn = self._find_end_of_turn()
        self.end_ids = {*end_ids, tokenizer.eos_token_id, self.end_of_turn} - {None}
        self._lists_tools = "probe_tool" in self._try([_QUESTION], _PROBE_TOOLS)
        self._own_syntax = self._find_syntax() if self._lists_tools else None
        self.syntax = self._own_syntax or HERMES

    def _find_end_of_turn(self) -> int:
        answered = [_QUESTION, {"role": "assistant", "content": "probe_text"}]
        for messages in (answered, [*answered, _QUESTION]):  # some end a turn only by opening the next
            _, _, after = self._try(messages, reply=False).partition("probe_text")
            for token in self.encode(after):
                if token in self._added:
                    return token
        return self.tokenizer.eos_token_id

    def _find_syntax(self) -> Syntax | None:
        """The syntax in which a call, as the template renders it, parses back."""
        probe = Action("probe_tool", {"text": "a b"})
        turn = {"role": "assistant", "content": "", "tool_calls": [_structured_call(probe, 0)]}
        prompt = self._try([_QUESTION], _PROBE_TOOLS)
        called = self._try([_QUESTION, turn], _PROBE_TOOLS, reply=False)
        # A prompt that opens a thought is no prefix of the finished turn. That is then found by its question.
        start = len(prompt) if called.startswith(prompt) else called.rfind("?")
        reply = called[start:]
        if probe.name not in reply:  # it expects calls as text, in the form that its instructions give
            return HERMES if "<tool_call>" in prompt else None

        for end in _CALL_ENDS:
            if end in reply:
                self.end_ids |= self._added.keys() & self.encode(end)
        ends = _any_of(self.decode([token]) for token in self.end_ids)
        if stop := ends.search(reply, reply.index(probe.name)):  # where a sampled reply would end
            reply = reply[: stop.start()]
        for syntax in SYNTAXES:
            for action in parse_actions(reply, [probe.name], syntax=syntax):
                if action.arguments == probe.arguments:
                    return syntax
        return None

    def prompt_ids(
        self, messages: Sequence[Message], tools: Schemas = (), tags: Sequence[str] = ()
    ) -> list[int]:
        """`tags` are the actions that the reply may use, which may be special tokens of this model."""
        begun = ""  # the start of the reply, where the harness gives one
        if messages[-1].get("prefix"):
            begun = self._escaped(messages[-1], tags)["content"]
            messages = messages[:-1]
        messages = [_without_special_thoughts(message, tags) for message in messages]

        turns = [self._escaped(message, tags) for message in messages]
        if self.syntax is not HERMES:
            with_calls = self._with_tool_calls(messages, tools)
            structured = [self._escaped(message, tags) for message in with_calls]
            if prompt := self._try(structured, tools):
                return self.encode(prompt + begun)
            turns = inline_tools(turns, ())  # it refuses them, as Llama's does parallel calls
        elif not self._own_syntax:
            if tools and self._lists_tools:
                warn_once("the model writes tool calls in an unknown way; the prompt describes ours instead")
            turns = inline_tools(turns, tools)
            tools = ()
        try:
            return self.encode(self._render(turns, tools) + begun)
        except TemplateError as error:
            raise RefusedMessages(f"the chat template refuses a request ({error}); fix the harness") from None

    def _with_tool_calls(self, messages: Sequence[Message], tools: Schemas) -> list[Message]:
        """A harness hands back a reply as text, but these templates show results only after `tool_calls`."""
        parameters = Turn("", [], list(tools), [], []).tool_parameters
        turns: list[Message] = []
        waiting: list[dict[str, Any]] = []  # calls whose results have not come yet
        for message in messages:
            role = message["role"]
            if role == "assistant":
                text = message.get("content") or ""
                given = [Action(**call["function"]) for call in message.get("tool_calls") or []]
                actions = given or parse_actions(text, parameters, syntax=self.syntax)
                if actions and not any(action.error for action in actions):
                    numbered = enumerate(actions, len(turns) * 100)
                    waiting = [_structured_call(action, number) for number, action in numbered]
                    start, _ = actions[0].extent
                    content = text if given else conclusion(text[:start])
                    message = {**message, "content": content, "tool_calls": list(waiting)}
            elif role == "tool" and waiting:
                call = waiting.pop(0)
                message = {**message, "tool_call_id": call["id"], "name": call["function"]["name"]}
            elif role == "tool":
                [message] = inline_tools([message], ())
            turns.append(message)
        return turns

    def _escaped(self, message: Message, tags: Sequence[str]) -> Message:
        """Special-token strings in content must not become special tokens.

        The system and the assistant may still write markers such as <tool_call>, and tags; outsiders may not.
        """
        pattern = self._markers
        allowed = []
        if message["role"] in ("system", "assistant"):
            pattern = self._special
            for tag in [*tags, "think", "information"]:
                allowed += [f"<{tag}>", f"</{tag}>"]

        def break_marker(match: re.Match[str]) -> str:
            marker = match[0]
            return marker if marker in allowed else marker[0] + JOINER + marker[1:]

        def escape(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: escape(item) for key, item in value.items()}
            if isinstance(value, list):
                return [escape(item) for item in value]
            if isinstance(value, str):
                return pattern.sub(break_marker, value)
            return value

        content = message.get("content") or ""
        escaped = escape({**message, "content": content})
        if isinstance(content, str) and (wrapped := _WRAPPER.fullmatch(content)):
            escaped["content"] = f"<information>{escape(wrapped[1])}</information>"
        return escaped

    def _render(self, messages: list[Message], tools: Schemas, reply: bool = True) -> str:
        if not self._has_system and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            content = f"{system['content']}\n\n{first['content']}"
            messages = [{**first, "content": content}, *rest]
        options = {**self.template, "tools": list(tools) or None, "add_generation_prompt": reply}
        source = self.tokenizer.get_chat_template(options.get("chat_template"), options["tools"])
        if "strftime_now" in source:
            options["chat_template"] = self._clock + source
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _try(self, messages: list[Message], tools: Schemas = (), reply: bool = True) -> str:
        try:
            return self._render(messages, tools, reply)
        except (TemplateError, TypeError):
            return ""

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)  # templates write BOS

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    def fit(self, passages: Sequence[Passage], room: int) -> list[Passage]:
        """The passages, with texts cut so that together they take at most `room` tokens."""
        encoded = [self.encode(passage.text) for passage in passages]
        fitted = list(passages)
        # Shortest first: each gets an equal share of what is left, and passes on what it does not need.
        left = len(passages)
        for index, ids in sorted(enumerate(encoded), key=lambda pair: len(pair[1])):
            kept = ids[: room // left]
            if kept != ids:
                text = self.decode(kept).rstrip("\ufffd")
                fitted[index] = replace(passages[index], text=text)
            room -= len(kept)
            left -= 1
        return fitted

    def check(self, episodes: Sequence[Episode], where: object) -> None:
        """Recorded ids mean something only under the tokenizer that made them."""
        same_template = []
        for episode in episodes[:8]:
            for call in episode.trained_calls:
                if call.text.strip()[:20] not in self.decode(call.sampled_ids):
                    raise UserError(f"{where} was recorded with another tokenizer; use this model's episodes")
                same_template.append(self.decode(call.prompt_ids).endswith(self.reply_opening))
        if same_template and not any(same_template):
            warn(f"{where} seems to be of another chat template; its prompts are used as they were recorded")


def _fixed_clock(today: object) -> str:
    """The real date would make a resumed run differ. A macro, as transformers gives templates only data."""
    try:
        date = datetime.fromisoformat(str(today))
    except ValueError:
        raise UserError("template.today is not a date; write it like 2026-01-01") from None
    macro = "{% macro strftime_now(format) %}{{ format"
    for letter in "aAbBcCdDefFGhHIjlmMpRSTuUVwWxXyYzZ":
        for code in ("%" + letter, "%-" + letter):
            macro += f" | replace({code!r}, {date.strftime(code)!r})"
    return macro + " }}{% endmacro %}\n"


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    patterns = [re.escape(string) for string in strings if len(string) > 1]
    return re.compile("|".join(patterns) or "(?!)")


def _without_special_thoughts(message: Message, tags: Sequence[str]) -> Message:
    """Templates know <think> in an earlier turn's text. The other marks would be shown there as text."""
    content = message.get("content") or ""
    has_marks = any(mark in content for mark in MARKS if mark != "<think>")
    if message["role"] == "assistant" and has_marks:
        return {**message, "content": conclusion(content, tags=tags)}
    return message


def _structured_call(action: Action, number: int) -> dict[str, Any]:
    function = {"name": action.name, "arguments": action.arguments}
    return {"id": f"{number:09d}", "type": "function", "function": function}  # Mistral wants nine characters


def inline_tools(messages: Sequence[Message], tools: Schemas) -> list[Message]:
    """The same chat for a model that knows only system, user and assistant text."""
    turns: list[Message] = []
    for message in messages:
        role = message["role"]
        content = message.get("content") or ""
        for call in message.get("tool_calls") or []:
            function = call["function"]
            arguments = function["arguments"]
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            content += tool_call(function["name"], **arguments)
        if role == "tool":
            role = "user"
            content = f"<tool_response>{content}</tool_response>"
        if role == "user" and turns and turns[-1]["role"] == "user":  # many templates insist on alternation
            turns[-1]["content"].append(content)
        else:
            turns.append({"role": role, "content": [content]})
    for turn in turns:
        turn["content"] = "\n".join(turn["content"])
    if messages and messages[-1].get("prefix"):
        turns[-1]["prefix"] = True
    if tools:
        usage = 'Call a tool as <tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:'
        for tool in tools:
            usage += "\n" + _describe(tool["function"])
        if turns[0]["role"] == "system":
            turns[0]["content"] += "\n\n" + usage
        else:
            turns.insert(0, {"role": "system", "content": usage})
    return turns


def _describe(function: dict[str, Any]) -> str:
    """One line a tool: a small model reads this better than a JSON schema, in a third of the tokens."""
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties", {})
    if "$defs" in parameters or not isinstance(properties, dict):
        return json.dumps(function)
    arguments = []
    for name, schema in properties.items():
        if not isinstance(schema, dict):
            return json.dumps(function)
        only_a_type = schema.keys() - {"title"} == {"type"}
        kind = schema["type"] if only_a_type else json.dumps(schema)
        arguments.append(f"{name}: {kind}")
    description = function.get("description") or ""
    return f"{function['name']}({', '.join(arguments)}): {description}"


class ReplyText:
    """A reply's text, grown one sampled id at a time, and the characters that each id covers.

    A character may span ids, and an id's text may depend on the id before it. So each step decodes the last
    finished stretch again, with the ids since. tokenizers' DecodeStream would drop a broken last character,
    and raises if a stray byte follows a whole one.
    """

    def __init__(
        self, chat: ChatFormat, prompt: Sequence[int] = (), messages: Sequence[Message] = ()
    ) -> None:
        self.chat = chat
        self.ids: list[int] = []
        self.spans: list[tuple[int, int]] = []
        self.text = ""
        self._settled = ""  # the start of the text, which no later id can change
        self._context: tuple[int, ...] = ()  # the last finished stretch
        self._pending: tuple[int, ...] = ()  # ids that have not yet made whole characters

        # The template, or the reply's given start, may have opened a thought. This mark then closes it.
        continued = messages and messages[-1].get("prefix")
        opening = chat.reply_opening if continued else chat.decode(prompt[-16:])
        self.open_thought = ""
        for mark, closing in MARKS.items():
            if opening.rstrip().endswith(mark):
                self.open_thought = closing
        if continued:
            begun = thoughts(messages[-1]["content"], self.open_thought)
            self.open_thought = "".join(unclosed for _, _, unclosed in begun)

    def push(self, token: int) -> None:
        self.ids.append(token)
        end = len(self.text)
        if token in self.chat.end_ids:
            self.spans.append((end, end))
            return
        start = end
        if self.text.endswith("\ufffd", len(self._settled)):  # it goes on with a character
            start -= 1
        self._pending += (token,)
        known = self.chat.decode_cached(self._context)
        new = self.chat.decode_cached(self._context + self._pending)[len(known) :]
        self.text = self._settled + new
        end = len(self.text)
        self.spans.append((min(start, end), end))
        whole = new and not new.endswith("\ufffd")
        if whole or len(self._pending) > 32:  # bytes that never make a character must not pile up
            self._settled = self.text
            self._context = self._pending
            self._pending = ()

    def actions(self, turn: Turn) -> list[Action]:
        """The tool calls and tags in it, of those that the turn offered."""
        tools, syntax = turn.tool_parameters, self.chat.syntax
        return parse_actions(self.text, tools, turn.actions, syntax, self.open_thought, prompt_known=True)

    def pieces(self) -> list[str]:
        """The text of each id, for display. A character that spans ids goes to the last of them."""
        starts = [start for start, _ in self.spans]
        pieces = [self.text[start:end] for start, end in pairwise([*starts, None])]
        if self.ids and self.ids[-1] in self.chat.end_ids:
            pieces[-1] = self.chat.decode(self.ids[-1:])
        return pieces
