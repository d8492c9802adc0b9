"""A reasoning model thinks before it replies. What it drafts there is not run, and stops nothing.

Throughout, `open_thought` is the mark that closes a thought which the prompt has opened, or "".
"""

import re
from collections.abc import Iterator, Sequence

# What opens a thought, and what closes it.
MARKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
_OPENING = re.compile("|".join(map(re.escape, MARKS)))
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # after which gpt-oss writes its reply


def thoughts(text: str, open_thought: str = "") -> Iterator[tuple[int, int, str]]:
    """Each thought's start and end, and the closing mark that it lacks if the text ends inside it."""
    before, closing, _ = text.partition("</think>")
    if open_thought or "<think>" in before:  # else an endpoint's template may have opened one
        closing = open_thought
    start = position = 0
    while True:
        if closing:
            found = text.find(closing, position)
            if found < 0:
                yield start, len(text), closing
                return
            position = found + len(closing)
            yield start, position, ""
        if not (match := _OPENING.search(text, position)):
            return
        start, position = match.span()
        closing = MARKS[match[0]]


def is_thinking(text: str) -> bool:
    return any(unclosed for _, _, unclosed in thoughts(text))


def blanked(text: str, open_thought: str = "") -> str:
    """The text with spaces in place of its thoughts, so that offsets still hold."""
    characters = list(text)
    for start, end, _ in thoughts(text, open_thought):
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def conclusion(text: str, open_thought: str = "") -> str:
    """What follows the last finished thought, up to any unfinished one."""
    first, last = 0, len(text)
    for start, end, unclosed in thoughts(text, open_thought):
        if unclosed:
            last = start
        else:
            first = end
    return text[first:last].rpartition(_FINAL_CHANNEL)[2].strip()


def end_of_stop(text: str, stops: Sequence[str], open_thought: str = "") -> int | None:
    """Where the first stop string ends that is not inside a thought. A closing mark may itself be one."""
    spans = list(thoughts(text, open_thought))
    ends = [match.end() for stop in stops if stop for match in re.finditer(re.escape(stop), text)]
    for at in sorted(ends):
        if not any(start < at and (unclosed or at < end) for start, end, unclosed in spans):
            return at
    return None
