"""Messages to prompt ids, and sampled ids to text. Nothing here ever re-encodes a reply."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from support.errors import UserError
from support.model.actions import JOINER, tool_call
from support.records import Episode, Message, Passage
from support.storage import digest


class ChatFormat:
    """A tokenizer with its chat template and the ids that end a reply."""

    def __init__(
        self, tokenizer: Any, end_ids: Sequence[int], template: dict[str, Any] | None = None
    ) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name_or_path} has no chat template; use an instruction-tuned model")
        self.tokenizer, self.template = tokenizer, template or {}
        self.end_ids = {*end_ids, tokenizer.eos_token_id} - {None}

        added = tokenizer.added_tokens_decoder.values()
        self._special = _any_of([token.content for token in added if token.special])
        self._markers = _any_of([token.content for token in added if token.special or "<" in token.content])

        # Templates differ in what they accept and how they end a turn, so ask this one.
        user: list[Message] = [{"role": "user", "content": "?"}]
        probe = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        self._has_tools = "probe_tool" in self._try(user, [{"type": "function", "function": probe}])
        self._has_system = "probe_text" in self._try([{"role": "system", "content": "probe_text"}, *user])
        after = self._try([*user, {"role": "assistant", "content": "probe_text"}]).partition("probe_text")[2]
        self.end_of_turn = next((i for i in self.encode(after) if i in self.end_ids), tokenizer.eos_token_id)

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = ()) -> list[int]:
        turns = [self._as_text(message) for message in messages]
        if not self._has_tools:
            turns, tools = inline_tools(turns, tools), ()
        if not self._has_system and turns[0]["role"] == "system" and turns[1:]:
            turns = [{**turns[1], "content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}, *turns[2:]]
        try:
            return self.encode(self._render(turns, tools))
        except TemplateError as error:
            raise UserError(f"the chat template refuses these messages ({error}); fix the harness") from None

    def encode(self, text: str) -> list[int]:
        # No special tokens are added: a template that wants BOS writes it.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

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

    def _as_text(self, message: Message) -> Message:
        """Special-token strings in content must not become special tokens.

        The system and the assistant may still write markers such as <tool_call>; outsiders may not.
        """
        pattern = self._special if message["role"] in ("system", "assistant") else self._markers

        def broken(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: broken(item) for key, item in value.items()}
            if isinstance(value, list):
                return [broken(item) for item in value]
            return (
                pattern.sub(lambda m: m[0][0] + JOINER + m[0][1:], value) if isinstance(value, str) else value
            )

        return broken({**message, "content": message.get("content") or ""})

    def _render(self, messages: list[Message], tools: Sequence[dict[str, Any]]) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=list(tools) or None, add_generation_prompt=True, tokenize=False, **self.template
        )

    def _try(self, messages: list[Message], tools: Sequence[dict[str, Any]] = ()) -> str:
        try:
            return self._render(messages, tools)
        except TemplateError:
            return ""


def _any_of(strings: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(s) for s in strings if len(s) > 1) or r"(?!)")


def inline_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """The same chat for a model that knows only system, user and assistant text."""
    parts: list[tuple[str, list[str]]] = []
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        for call in message.get("tool_calls") or []:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            content += tool_call(name, **(json.loads(arguments) if isinstance(arguments, str) else arguments))
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        if role == "user" and parts and parts[-1][0] == "user":  # many templates insist on alternation
            parts[-1][1].append(content)
        else:
            parts.append((role, [content]))
    turns: list[Message] = [{"role": role, "content": "\n".join(texts)} for role, texts in parts]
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

    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        self.ids: list[int] = []
        self.spans: list[tuple[int, int]] = []
        self._settled, self._pending = "", ""
        self._window, self._open = 0, 0  # indices into ids

    @property
    def text(self) -> str:
        return self._settled + self._pending

    def push(self, token: int) -> None:
        start = len(self._settled) + len(self._pending.removesuffix("\ufffd"))
        self.ids.append(token)
        if token in self.chat.end_ids:
            self.spans.append((len(self.text), len(self.text)))
            return
        known = self.chat.decode(self.ids[self._window : self._open])
        self._pending = self.chat.decode(self.ids[self._window :])[len(known) :]
        self.spans.append((min(start, len(self.text)), len(self.text)))
        whole = self._pending and not self._pending.endswith("\ufffd")
        if whole or len(self.ids) - self._open > 32:  # bytes that never make a character must not pile up
            self._settled, self._pending = self.text, ""
            self._window, self._open = self._open, len(self.ids)

    def pieces(self) -> list[str]:
        """The text of each id, for display. A character that spans ids goes to the last of them."""
        text, starts = self.text, [start for start, _ in self.spans]
        pieces = [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)])]
        return [self.chat.decode([i]) if i in self.chat.end_ids else p for i, p in zip(self.ids, pieces)]
