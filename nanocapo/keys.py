"""Keys belong in environment variables: a config is saved with the run, and beside weights that get uploaded.

A url or an extra_body may name one as ${NAME}. A key written into either is swapped for such a name as the
config is read, and is held by this process alone.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

from pydantic import ValidationInfo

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
# In an extra_body, a key is a string under a name like these, or one that looks like a key under any name.
_KEY_NAME = re.compile(
    r"(?<!cache_)keys?$|secret|passw|pwd|credential|auth(?!or$|ors)|bearer|cookie|signature"
    r"|(?<![be]os_)(?<!pad_)(?<!stop_)token$",
    re.IGNORECASE,
)
_KEY_VALUE = re.compile(r"(sk-|hf_|Bearer )\S{8,}|\$\{\w+\}")
_held: dict[str, str] = {}  # keys, by the variable that stands for each


def without_keys(url: str) -> str:
    """A variable's name depends on the rest of the url, so the same command resumes even with a new key."""
    rest = _IN_A_URL.sub("", url)
    numbers = itertools.count(1)

    def swap(match: re.Match[str]) -> str:
        key = match["key"]
        return match[0].removesuffix(key) + _hold(key, rest, next(numbers))

    return _IN_A_URL.sub(swap, url)


def body_without_keys(body: dict[str, Any], section: ValidationInfo) -> dict[str, Any]:
    """A variable's name depends on the section's url, so that no server is ever sent another's key."""
    return _map_keys(body, lambda key, path: _hold(key, section.data.get("url"), path))


def body_with_keys(body: dict[str, Any]) -> dict[str, Any]:
    return _map_keys(body, lambda key, path: with_keys(key))


def _map_keys(value: Any, change: Callable[[str, tuple], str], path: tuple = ()) -> Any:
    """A JSON value with `change(key, path)` in place of each key in it."""
    if isinstance(value, dict):
        return {name: _map_keys(inner, change, (*path, name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [_map_keys(inner, change, (*path, place)) for place, inner in enumerate(value)]
    names = path[-1:] if "properties" in path else path  # a JSON schema may describe a field called "key"
    named_as_key = any(_KEY_NAME.search(str(name)) for name in names)
    if value and isinstance(value, str) and (named_as_key or _KEY_VALUE.fullmatch(value)):
        return change(value, path)
    return value


def _hold(key: str, *place: object) -> str:
    """The ${NAME} that stands for the key at this place in a config."""
    if _VARIABLE.search(key):
        return key
    variable = f"NANOCAPO_KEY_{digest(*place)[:6].upper()}"
    if _held.get(variable, key) != key:  # another role has another key at the same place
        return _hold(key, *place, "next")
    if variable not in _held:
        warn(f"a key in the config is not saved; it belongs in api_key_env, or for later use in {variable}")
    _held[variable] = key
    return "${" + variable + "}"


def with_keys(url: str) -> str:
    def value(match: re.Match[str]) -> str:
        key = _held.get(match[1]) or os.environ.get(match[1])
        if not key:
            raise UserError(f"the config names {match[1]}, which is not set; export the key in it")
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
    named = [_held.get(name) or os.environ.get(name) for name in _VARIABLE.findall(settings)]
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
