"""Messages to prompt ids, and sampled ids to text. Nothing here ever re-encodes a reply."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from nanocapo.actions import JOINER, parse_actions, tool_call
from nanocapo.errors import UserError, warn
from nanocapo.reasoning import conclusion, left_open, still_awaited, without_special_thoughts
from nanocapo.records import Action, Episode, Message, Passage, Turn
from nanocapo.storage import digest
from nanocapo.syntaxes import HERMES, SYNTAXES, Syntax

_QUESTION: Message = {"role": "user", "content": "?"}
_PROBE_ARGUMENTS = {"text": "a b"}
_PROBE_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "Probe.", "parameters": _PROBE_PARAMETERS},
}
_CALL_ENDS = ("<|call|>", "<|tool_response>", "<|eom_id|>")  # of templates that end a call unlike a turn
_WRAPPER = re.compile(r"(<information>)(.*)(</information>)", re.DOTALL)  # that a harness puts around results
_KEPT_WINDOWS = 2**14


class _RefusedMessages(UserError):
    """A chat template does not take one request's messages."""


class ChatFormat:
    """A tokenizer with its chat template, the ids that end a reply, and its way of writing a tool call."""

    def __init__(
        self, tokenizer: Any, end_ids: Sequence[int], template: dict[str, Any] | None = None
    ) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name_or_path} has no chat template; use an instruction-tuned model")
        self.tokenizer = tokenizer
        self.template = template or {}
        self._windows: dict[tuple[int, ...], str] = {}  # a few ids -> their text
        self.end_ids = {*end_ids, tokenizer.eos_token_id} - {None}

        added = tokenizer.added_tokens_decoder
        self._added_ids = set(added)
        self._special = _any_of([token.content for token in added.values() if token.special])
        self._markers = _any_of([t.content for t in added.values() if t.special or "<" in t.content])

        # Templates differ in what they accept, how they end a turn and how they call a tool, so ask this one.
        self._has_system = "probe_text" in self._try([{"role": "system", "content": "probe_text"}, _QUESTION])
        self.end_of_turn = self._find_end_of_turn()
        self.end_ids |= {self.end_of_turn} - {None}
        self._lists_tools = "probe_tool" in self._try([_QUESTION], [_PROBE_TOOL])
        self._own_syntax = self._find_syntax() if self._lists_tools else None
        self.syntax = self._own_syntax or HERMES

    def _find_end_of_turn(self) -> Any:
        answered = [_QUESTION, {"role": "assistant", "content": "probe_text"}]
        for messages in (answered, [*answered, _QUESTION]):  # some end a turn only by opening the next
            after = self._try(messages, reply=False).partition("probe_text")[2]
            if (token := self._first_marker(after)) is not None:
                return token
        return self.tokenizer.eos_token_id

    def _first_marker(self, text: str) -> int | None:
        return next((token for token in self.encode(text) if token in self._added_ids), None)

    def _find_syntax(self) -> Syntax | None:
        """The syntax in which a call, as the template renders it, parses back."""
        prompt = self._try([_QUESTION], [_PROBE_TOOL])
        call = _structured_call(Action("probe_tool", _PROBE_ARGUMENTS), 0)
        called = self._try(
            [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], [_PROBE_TOOL], False
        )
        # A prompt that opens a thought is no prefix of the finished turn. That is then found by its question.
        reply = called[len(prompt) if called.startswith(prompt) else called.rfind("?") :]
        if "probe_tool" not in reply:  # it expects calls as text, in the form that its instructions give
            return HERMES if "<tool_call>" in prompt else None

        for end in _CALL_ENDS:
            if end in reply:
                self.end_ids.update(self._added_ids.intersection(self.encode(end)))
        name = reply.index("probe_tool")
        for token in self.end_ids:  # cut it where a sampled reply would end
            if (mark := self.decode([token])) and (end_at := reply.find(mark, name)) >= 0:
                reply = reply[:end_at]
        for syntax in SYNTAXES:
            actions = parse_actions(reply, ["probe_tool"], syntax=syntax)
            if [action.arguments for action in actions] == [_PROBE_ARGUMENTS]:
                return syntax
        return None

    def prompt_ids(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = (), tags: Sequence[str] = ()
    ) -> list[int]:
        """`tags` are the actions that the reply may use, which may be special tokens of this model."""
        if tools and self._lists_tools and not self._own_syntax:
            _warn_of_unknown_syntax(self.tokenizer.name_or_path)
        begun = ""
        if messages[-1].get("prefix"):
            begun = self._as_text(messages[-1], tags)["content"]
            messages = messages[:-1]
        messages = list(map(_as_history, messages))

        turns = [self._as_text(message, tags) for message in messages]
        if self.syntax is not HERMES:
            structured = [self._as_text(message, tags) for message in self._with_tool_calls(messages, tools)]
            if prompt := self._try(self._system_placed(structured), tools):
                return self.encode(prompt + begun)
            turns = inline_tools(turns, ())  # it refuses them, as Llama's does parallel calls
        elif not self._own_syntax:
            turns = inline_tools(turns, tools)
            tools = ()
        try:
            return self.encode(self._render(self._system_placed(turns), tools) + begun)
        except TemplateError as error:
            cause = f"the chat template refuses these messages ({error})"
            raise _RefusedMessages(f"{cause}; fix the harness") from None

    def _awaited(self, prompt: Sequence[int], messages: Sequence[Message]) -> str:
        """The mark that closes a thought which the template, or the reply's given start, has left open."""
        if messages and messages[-1].get("prefix"):
            return still_awaited(messages[-1].get("content") or "", left_open(self._reply_opening))
        return left_open(self.decode(prompt[-16:]))

    @functools.cached_property
    def _reply_opening(self) -> str:
        """What the template writes between a question and its reply."""
        return self._try([_QUESTION]).rpartition(_QUESTION["content"])[2]

    def _system_placed(self, turns: list[Message]) -> list[Message]:
        if self._has_system or turns[0]["role"] != "system" or len(turns) == 1:
            return turns
        system, first, *rest = turns
        return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]

    def _with_tool_calls(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
        """A harness hands back a reply as text, but these templates show results only after `tool_calls`."""
        parameters = Turn("", [], list(tools), [], []).tool_parameters
        turns: list[Message] = []
        waiting: list[dict[str, Any]] = []  # calls whose results have not come yet
        for message in messages:
            if message["role"] == "assistant":
                text = message.get("content") or ""
                given = [Action(**call["function"]) for call in message.get("tool_calls") or []]
                actions = given or parse_actions(text, parameters, syntax=self.syntax)
                if actions and not any(action.error for action in actions):
                    waiting = [
                        _structured_call(action, len(turns) * 100 + n) for n, action in enumerate(actions)
                    ]
                    content = text if given else conclusion(text[: actions[0].extent[0]])
                    message = {**message, "content": content, "tool_calls": list(waiting)}
            elif message["role"] == "tool" and waiting:
                call = waiting.pop(0)
                message = {**message, "tool_call_id": call["id"], "name": call["function"]["name"]}
            elif message["role"] == "tool":
                [message] = inline_tools([message], ())
            turns.append(message)
        return turns

    def encode(self, text: str) -> list[int]:
        # No special tokens are added: a template that wants BOS writes it.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _decode_window(self, ids: Sequence[int]) -> str:
        """The same few ids come again and again, and the device waits while the host decodes them."""
        text = self._windows.get(tuple(ids))
        if text is None:
            if len(self._windows) >= _KEPT_WINDOWS:
                self._windows.clear()
            text = self._windows[tuple(ids)] = self.decode(ids)
        return text

    @functools.cached_property
    def vocabulary(self) -> str:
        """A hash that is equal for tokenizers whose ids mean the same."""
        return digest(self.tokenizer.get_vocab())

    def fit(self, passages: Sequence[Passage], room: int) -> list[Passage]:
        """The passages, with texts cut so that together they take at most `room` tokens."""
        ids = [self.encode(passage.text) for passage in passages]
        fitted = list(passages)
        # Shortest first: each gets an equal share of what is left, and passes on what it does not need.
        shortest_first = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        for done, index in enumerate(shortest_first):
            share = room // (len(ids) - done)
            if len(ids[index]) > share:
                text = self.decode(ids[index][:share]).rstrip("\ufffd")
                fitted[index] = replace(passages[index], text=text)
            room -= min(len(ids[index]), share)
        return fitted

    def check(self, episodes: Sequence[Episode], where: object) -> None:
        """Recorded ids mean something only under the tokenizer that made them."""
        for call in [call for episode in episodes[:8] for call in episode.trained_calls]:
            if call.text.strip()[:20] not in self.decode(call.sampled_ids):
                raise UserError(f"{where} was recorded with another tokenizer; use this model's episodes")
        first_calls = [episode.trained_calls[0] for episode in episodes[:8] if episode.trained_calls]
        prompts = [self.decode(call.prompt_ids) for call in first_calls]
        if prompts and not any(prompt.endswith(self._reply_opening) for prompt in prompts):
            warn(f"{where} seems to be of another chat template; its prompts are used as they were recorded")

    def _as_text(self, message: Message, tags: Sequence[str]) -> Message:
        """Special-token strings in content must not become special tokens.

        The system and the assistant may still write markers such as <tool_call>, and tags; outsiders may not.
        """
        trusted = message["role"] in ("system", "assistant")
        pattern = self._special if trusted else self._markers
        allowed = set()
        for tag in [*tags, "think", "information"] if trusted else []:
            allowed |= {f"<{tag}>", f"</{tag}>"}

        def broken_marker(match: re.Match[str]) -> str:
            marker = match[0]
            return marker if marker in allowed else marker[0] + JOINER + marker[1:]

        def broken(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: broken(item) for key, item in value.items()}
            if isinstance(value, list):
                return [broken(item) for item in value]
            return pattern.sub(broken_marker, value) if isinstance(value, str) else value

        content = message.get("content") or ""
        text = broken({**message, "content": content})
        if isinstance(content, str) and (wrapped := _WRAPPER.fullmatch(content)):
            text["content"] = wrapped[1] + broken(wrapped[2]) + wrapped[3]
        return text

    def _render(self, messages: list[Message], tools: Sequence[dict[str, Any]], reply: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=list(tools) or None, add_generation_prompt=reply, tokenize=False, **self.template
        )

    def _try(self, messages: list[Message], tools: Sequence[dict[str, Any]] = (), reply: bool = True) -> str:
        try:
            return self._render(messages, tools, reply)
        except (TemplateError, TypeError):
            return ""


def _as_history(message: Message) -> Message:
    content = message.get("content")
    if message["role"] == "assistant" and isinstance(content, str):
        return {**message, "content": without_special_thoughts(content)}
    return message


def _structured_call(action: Action, number: int) -> dict[str, Any]:
    function = {"name": action.name, "arguments": action.arguments}
    return {"id": f"{number:09d}", "type": "function", "function": function}  # Mistral wants nine characters


@functools.cache
def _warn_of_unknown_syntax(model: str) -> None:
    warn(
        f"{model} writes tool calls in a syntax that nanocapo cannot read; the prompt describes ours instead"
    )


def _any_of(strings: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(s) for s in strings if len(s) > 1) or r"(?!)")


def inline_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """The same chat for a model that knows only system, user and assistant text."""
    parts: list[tuple[str, list[str]]] = []
    for message in messages:
        role = message["role"]
        content = message.get("content") or ""
        for call in message.get("tool_calls") or []:
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            content += tool_call(call["function"]["name"], **arguments)
        if role == "tool":
            role = "user"
            content = f"<tool_response>{content}</tool_response>"
        if role == "user" and parts and parts[-1][0] == "user":  # many templates insist on alternation
            parts[-1][1].append(content)
        else:
            parts.append((role, [content]))
    turns: list[Message] = [{"role": role, "content": "\n".join(texts)} for role, texts in parts]
    if messages and messages[-1].get("prefix"):
        turns[-1]["prefix"] = True
    if tools:
        system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
        usage = 'Call a tool as <tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:'
        turns.insert(0, {"role": "system", "content": "\n".join([system + usage, *map(_describe, tools)])})
    return turns


def _describe(tool: dict[str, Any]) -> str:
    """One line a tool: a small model reads this better than a JSON schema, in a third of the tokens."""
    function = tool["function"]
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties", {})
    plain = isinstance(properties, dict) and all(isinstance(schema, dict) for schema in properties.values())
    if "$defs" in parameters or not plain:
        return json.dumps(function)
    arguments = [
        f"{name}: {schema['type'] if schema.keys() - {'title'} == {'type'} else json.dumps(schema)}"
        for name, schema in properties.items()
    ]
    return f"{function['name']}({', '.join(arguments)}): {function.get('description') or ''}"


class ReplyText:
    """A reply's text, grown one sampled id at a time, and the characters that each id covers.

    A character may span ids, and an id's text may depend on the id before it. So each step decodes a short
    window: the last finished stretch, then the ids that have not yet made whole characters.
    """

    def __init__(
        self, chat: ChatFormat, prompt: Sequence[int] = (), messages: Sequence[Message] = ()
    ) -> None:
        self.chat = chat
        self.awaited = chat._awaited(prompt, messages)  # closes a thought that the prompt has opened
        self.ids: list[int] = []
        self.spans: list[tuple[int, int]] = []
        self._settled = ""
        self._pending = ""
        self._window = 0  # index of the first id of the last finished stretch
        self._open = 0  # and of the first that is pending

    @property
    def text(self) -> str:
        return self._settled + self._pending

    def push(self, token: int) -> None:
        start = len(self._settled) + len(self._pending.removesuffix("\ufffd"))
        self.ids.append(token)
        if token in self.chat.end_ids:
            self.spans.append((len(self.text), len(self.text)))
            return
        known = self.chat._decode_window(self.ids[self._window : self._open])
        self._pending = self.chat._decode_window(self.ids[self._window :])[len(known) :]
        self.spans.append((min(start, len(self.text)), len(self.text)))
        whole = self._pending and not self._pending.endswith("\ufffd")
        if whole or len(self.ids) - self._open > 32:  # bytes that never make a character must not pile up
            self._settled = self.text
            self._pending = ""
            self._window = self._open
            self._open = len(self.ids)

    def actions(self, turn: Turn) -> list[Action]:
        """The tool calls and tags in it, of those that the turn offered."""
        return parse_actions(self.text, turn.tool_parameters, turn.actions, self.chat.syntax, self.awaited)

    def pieces(self) -> list[str]:
        """The text of each id, for display. A character that spans ids goes to the last of them."""
        starts = [start for start, _ in self.spans]
        ends = [*starts[1:], len(self.text)]
        pieces = []
        for token, start, end in zip(self.ids, starts, ends):
            pieces.append(self.chat.decode([token]) if token in self.chat.end_ids else self.text[start:end])
        return pieces
