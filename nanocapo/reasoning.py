"""A reasoning model thinks before it replies. What it drafts there is not run, and stops nothing."""

import re
from collections.abc import Sequence

# What opens a thought, and what closes it.
MARKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
_OPENING = re.compile("|".join(map(re.escape, MARKS)))
_FINAL_CHANNEL = "<|channel|>final<|message|>"


def left_open(prompt: str) -> str:
    """The mark that closes a thought which a chat template has opened; "" if it opened none."""
    for opening, closing in MARKS.items():
        if prompt.rstrip().endswith(opening):
            return closing
    return ""


def thoughts(text: str, awaited: str = "") -> list[tuple[int, int | None]]:
    """Where each thought starts and ends; None if it never does. `awaited` closes one begun in the prompt."""
    before, closed, _ = text.partition("</think>")
    if not awaited and closed and "<think>" not in before:  # an endpoint's template opened it
        awaited = closed
    spans: list[tuple[int, int | None]] = []
    start = position = 0
    while True:
        if awaited:
            found = text.find(awaited, position)
            if found < 0:
                return [*spans, (start, None)]
            position = found + len(awaited)
            spans.append((start, position))
        match = _OPENING.search(text, position)
        if not match:
            return spans
        start, position = match.span()
        awaited = MARKS[match[0]]


def is_thinking(text: str, awaited: str = "") -> bool:
    return any(end is None for _, end in thoughts(text, awaited))


def still_awaited(text: str, awaited: str = "") -> str:
    """The mark that would close the thought in which the text ends; "" if it ends in none."""
    for start, end in thoughts(text, awaited):
        if end is None:
            opening = _OPENING.match(text, start)
            return MARKS[opening[0]] if opening else awaited
    return ""


def without_special_thoughts(text: str) -> str:
    """Templates know <think> in an earlier turn's text. The other marks would be shown there as text."""
    is_special = any(opening in text for opening in MARKS if opening != "<think>")
    return conclusion(text) if is_special else text


def blanked(text: str, awaited: str = "") -> str:
    """The text with spaces in place of its thoughts, so that offsets still hold."""
    pieces = []
    position = 0
    for start, end in thoughts(text, awaited):
        end = len(text) if end is None else end
        pieces += [text[position:start], " " * (end - start)]
        position = end
    return "".join(pieces) + text[position:]


def conclusion(text: str, awaited: str = "") -> str:
    """What follows the last finished thought, up to any unfinished one."""
    first, last = 0, len(text)
    for start, end in thoughts(text, awaited):
        if end is None:
            last = start
        else:
            first = end
    return text[first:last].rpartition(_FINAL_CHANNEL)[2].strip()


def end_of_stop(text: str, stops: Sequence[str], awaited: str = "") -> int | None:
    """Where the first stop string ends that is not inside a thought."""
    spans = thoughts(text, awaited)
    ends = []
    for stop in filter(None, stops):
        for match in re.finditer(re.escape(stop), text):
            if not any(start < match.end() and (end is None or match.end() < end) for start, end in spans):
                ends.append(match.end())
                break
    return min(ends, default=None)
