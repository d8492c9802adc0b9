"""Keys belong in environment variables: a config is saved with the run, and beside weights that get uploaded.

A url may name one as ${NAME}. A key written into a url is swapped for such a name as the config is read, and
is held by this process alone.
"""

import contextlib
import itertools
import os
import re
from urllib.parse import quote, urlsplit

from nanocapo.errors import UserError, warn
from nanocapo.storage import digest

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_IN_A_URL = re.compile(
    r"""(?: ://                                     # a login
          | [?&] [^=&]* (?:key|token|secret|pass|pwd|auth|credential|sig|code) [^=&]* =
          | [?&] [^=&]* = (?=[^&#]{20})             # a long value, under any name
          | / (?=sk-[\w-]{8}|[a-z0-9]{32})          # a part of the path
        )
        (?P<key> (?<=://) [^/?#]+ (?=@) | (?<==) [^&#]+ | (?<=[^/]/) [^/?#]+ )""",
    re.IGNORECASE | re.VERBOSE,
)
_held: dict[str, str] = {}  # keys, by the variable that stands for each


def without_keys(url: str) -> str:
    """A variable's name depends on the rest of the url, so the same command resumes even with a new key."""
    rest = _IN_A_URL.sub("", url)
    numbers = itertools.count(1)

    def swap(match: re.Match[str]) -> str:
        return match[0].removesuffix(match["key"]) + _hold(match["key"], rest, next(numbers))

    return _IN_A_URL.sub(swap, url)


def _hold(key: str, *place: object) -> str:
    """The ${NAME} that stands for the key at this place in a config."""
    if _VARIABLE.search(key):
        return key
    variable = f"NANOCAPO_KEY_{digest(*place)[:6].upper()}"
    if variable not in _held:
        warn(f"a key in the config is not saved; it belongs in api_key_env, or for later use in {variable}")
    _held[variable] = key
    return "${" + variable + "}"


def with_keys(url: str) -> str:
    def value(match: re.Match[str]) -> str:
        key = _held.get(match[1]) or os.environ.get(match[1])
        if not key:
            raise UserError(f"a url names the variable {match[1]}, which is not set; export the key in it")
        return key

    return _VARIABLE.sub(value, url)


def public_url(url: str) -> str:
    """The url as messages and records show it: without a login or query."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    raise UserError("a url is missing or not an HTTP address; write it like http://127.0.0.1:8000/v1")


def redacted(text: str, settings: str, key: str) -> str:
    """The text without `key`, or any key that the settings name."""
    named = [with_keys(variable[0]) for variable in _VARIABLE.finditer(settings)]
    for secret in filter(None, [key, *named]):
        text = text.replace(secret, "[key]").replace(quote(secret, safe=""), "[key]")
    return text


def api_key(variable: str | None) -> str:
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        name = variable if is_variable(variable) else "a variable"  # a pasted key must not be printed
        raise UserError(f"api_key_env names {name}, which is not set to a key; export the key in it")
    return key


def is_variable(name: str) -> bool:
    """As opposed to a key pasted in its place."""
    return name in os.environ or bool(re.fullmatch(r"[A-Z_][A-Z0-9]{0,15}(_[A-Z0-9]{0,15})*", name))
