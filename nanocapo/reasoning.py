"""A reasoning model thinks before it replies. What it drafts there is not run, and stops nothing.

Throughout, `open_thought` is the mark that closes a thought which the prompt has opened, or "".
"""

import re
from collections.abc import Collection, Iterator, Sequence

from nanocapo.syntaxes import SYNTAXES, tag_syntaxes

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
