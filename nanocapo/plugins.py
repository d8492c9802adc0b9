"""Plug-ins: a config names a function, built in or `my_file.py:function`, and gives it keyword arguments."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from nanocapo.config import Plug
from nanocapo.errors import UserError
from nanocapo.storage import HOME, digest

ASYNC_KEYS = ("harness", "reward", "demonstrations.teacher")


def load_plug(
    plug: Plug,
    key: str,
    built_in: Mapping[str, Callable[..., Any]],
    takes: int,
    offers: Collection[str] = (),
) -> Callable[..., Any]:
    """The function with its arguments checked and bound. `key` is where the config names it.

    The loop will pass it `takes` more arguments, and by name those of `offers` that it asks for.
    """
    if plug.name in built_in:
        function = built_in[plug.name]
    elif ":" in plug.name:
        function = load_function(plug.name)
    else:
        choices = ", ".join([*built_in, "my_file.py:function"])
        raise UserError(f"{key} {plug.name!r} is unknown; choose from {choices}")

    # A plain decorator may stand between us and the async function.
    if key in ASYNC_KEYS and not any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))):
        raise UserError(f"{key} {plug.name} is a plain function; define it with `async def`")

    signature = inspect.signature(function, eval_str=True)
    arguments = dict(plug.model_extra or {})
    offered = {name: None for name in offers if name in signature.parameters}
    bind = signature.bind if takes else signature.bind_partial
    try:
        bind(*[None] * takes, **offered | arguments)
    except TypeError as error:
        settings = [name for name in list(signature.parameters)[takes:] if name not in offered]
        names = ", ".join(settings) or "none"
        raise UserError(f"{key} {plug.name}: {error}; its settings are: {names}") from None
    for name, parameter in signature.parameters.items():
        if name in arguments and parameter.annotation is not parameter.empty:
            try:
                arguments[name] = TypeAdapter(parameter.annotation).validate_python(arguments[name])
            except ValidationError as error:
                raise UserError(f"{key}.{name}: {error.errors()[0]['msg']}; fix it in the config") from None
            except PydanticSchemaGenerationError:
                pass  # a type of the user's own: theirs to check

    bound: Any = functools.partial(function, **arguments)
    bound.__name__, bound.__doc__ = function.__name__, function.__doc__  # a tool is known by these
    return bound


def find_function(name: str) -> tuple[Path, str]:
    """`file.py:function`. The file is looked for from the working folder, then among nanocapo's own."""
    file, _, attribute = name.rpartition(":")
    for path in (Path(file), HOME / file, HOME / "methods" / file):
        if path.is_file() and path.suffix == ".py":
            return path.resolve(), attribute
    raise UserError(f"{name}: there is no such Python file; write path/from/here.py:function")


def load_function(name: str) -> Callable[..., Any]:
    path, attribute = find_function(name)
    function = getattr(_import(path), attribute, None)
    if not callable(function):
        raise UserError(f"{path.name} has no function {attribute!r}; check the name")
    return function


@functools.cache
def _import(path: Path) -> ModuleType:
    for folder, package in ((HOME, "nanocapo"), (HOME / "methods", "nanocapo.methods")):
        if path == (folder / path.name).resolve():  # one of ours must not be loaded a second time
            return importlib.import_module(f"{package}.{path.stem}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # its neighbours can be imported, and cannot shadow ours
    spec: Any = importlib.util.spec_from_file_location(f"{path.stem}_{digest(path)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
