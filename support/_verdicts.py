"""Reading a judge's reply. Where it is not plainly a pass or a fail, it is unreadable: never a guess."""

import json
import re

from support._reasoning import conclusion, is_thinking

_VALUES = dict.fromkeys(["yes", "true", "1", "y"], True) | dict.fromkeys(["no", "false", "0", "n"], False)

# `correct: no` says the opposite of its first word. So do `correct? no` and `<correct>no`.
_FIELD = re.compile(
    r"(?:\bis )?\b(?P<name>(?:in)?correct|wrong)\b ?"
    rf"(?:[-:=?>|,(\n][-:=>| \n]*(?P<value>{'|'.join(_VALUES)})\b(?![/-]|\.\d| or\b| \w)|[:=?])"
)
# In prose, a verdict ends its clause ("the correct answer is Rome" holds none), and a pass also opens
# one or follows "is" ("partly correct" is none).
_VERDICT = re.compile(
    r"(?:(?P<fail>\bincorrect|\bwrong|\bnot correct|n't correct)|(?:^|[.,:] ?|\bis )correct)"
    r"(?= ?(?:$|[.,:;!(){}-]|because\b))",
    re.MULTILINE,
)
_UNDECIDED = re.compile(r"\b(whether|if)\b[^.,:\n]*|correct or incorrect|\bnot (wrong|incorrect)")


def read_verdict(reply: str) -> bool | None:
    if is_thinking(reply):  # cut short while reasoning
        return None
    text = conclusion(reply).lower()
    passes = _in_json(text) or _in_prose(text)
    if passes and not passes[-1]:
        return False
    # A pass that follows a fail may be a quotation of the candidate, so it settles nothing.
    return True if passes and all(passes) else None


def _in_json(text: str) -> list[bool]:
    try:
        fields = json.loads(text.strip("`").removeprefix("json"))
        if "verdict" in fields:
            return [{"correct": True, "incorrect": False}[fields["verdict"]]]
        return [_VALUES[str(fields.get("correct", fields.get("is_correct"))).lower()]]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _in_prose(text: str) -> list[bool]:
    text = re.sub(r"[*`\"#]", "", text)
    text = re.sub(r"[ \t\r_]+", " ", text).strip()
    text = _UNDECIDED.sub("?", _FIELD.sub(_as_a_word, text))
    return [match["fail"] is None for match in _VERDICT.finditer(text)]


def _as_a_word(field: re.Match[str]) -> str:
    name = field["name"]
    if not field["value"]:  # "Incorrect: it names Rome" is a fail, but "correct: partly" is no pass
        return "?" if name == "correct" or "?" in field[0] else field[0]
    passed = _VALUES[field["value"]] == (name == "correct")
    return "correct." if passed else "incorrect."
