"""Keys belong in environment variables: a config is saved with the run, and beside weights that get uploaded.

A url may name one as ${NAME}. A key written into a url is swapped for such a name as the config is read, and
is held by this process alone.
"""

import os
import re
from urllib.parse import quote

from nanocapo.errors import UserError, warn
from nanocapo.storage import digest

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_IN_A_URL = re.compile(
    r"""(?: ://
          | [?&] [^=&]* (?:key|token|secret|pass|pwd|auth|credential|sig|code) [^=&]* =
          | [?&] [^=&]* = (?=[^&#]{20})
          | / (?=sk-[\w-]{8}|[a-z0-9]{32})
        )
        (?P<key> (?<=://) [^/?#]+ (?=@) | (?<==) [^&#]+ | (?<=[^/]/) [^/?#]+ )""",
    re.IGNORECASE | re.VERBOSE,
)
_held: dict[str, str] = {}  # by the variable that stands for it


def without_keys(url: str) -> str:
    """A variable's name depends on the rest of the url, so the same command resumes even with a new key."""
    rest = _IN_A_URL.sub("", url)
    count = 0

    def swap(match: re.Match[str]) -> str:
        nonlocal count
        count += 1
        key = match["key"]
        if _VARIABLE.search(key):
            return match[0]
        variable = f"NANOCAPO_KEY_{digest(rest, count)[:6].upper()}"
        if variable not in _held:
            warn(f"a url's key is not saved; it belongs in api_key_env, or for later use in {variable}")
        _held[variable] = key
        return match[0].removesuffix(key) + "${" + variable + "}"

    return _IN_A_URL.sub(swap, url)


def with_keys(url: str) -> str:
    def value(match: re.Match[str]) -> str:
        key = _held.get(match[1]) or os.environ.get(match[1])
        if not key:
            raise UserError(f"a url names the variable {match[1]}, which is not set; export the key in it")
        return key

    return _VARIABLE.sub(value, url)


def redacted(text: str, url: str) -> str:
    """The text without any key that the url names."""
    for variable in _VARIABLE.finditer(url):
        key = with_keys(variable[0])
        text = text.replace(key, "[key]").replace(quote(key, safe=""), "[key]")
    return text


def is_variable(name: str) -> bool:
    """As opposed to a key pasted in its place."""
    return name in os.environ or bool(re.fullmatch(r"[A-Z_][A-Z0-9]{0,15}(_[A-Z0-9]{0,15})*", name))
