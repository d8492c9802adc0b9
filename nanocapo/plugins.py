"""Plug-ins: a config names a function, built in or `my_file.py:function`, and gives it keyword arguments."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from nanocapo.config import Config, Plug, stage_folder
from nanocapo.errors import PLUG_IN_PREFIX, UserError, warn
from nanocapo.storage import HOME, digest, file_hash, read_json, write_json

ASYNC_KEYS = ("harness", "reward", "demonstrations.teacher", "specialist")
PATH_KEYS = ("train", "valid", "test", "corpus", "index", "encoder", "reranker", "model", "wording")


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

    signature = signature_of(function)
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
    bound.__name__ = getattr(function, "__name__", plug.name.rpartition(":")[2])  # a tool is known by these
    bound.__doc__ = describe(function)
    if key == "specialist" and not bound.__doc__:
        raise UserError(f"{plug.name} has no docstring; add one, as the central agent reads it")
    return bound


def with_env(tool: Callable[..., Any], env: object) -> Callable[..., Any]:
    if "env" not in inspect.signature(tool).parameters:
        return tool
    bound: Any = functools.partial(tool, env=env)
    bound.__name__, bound.__doc__ = tool.__name__, tool.__doc__
    return bound


def describe(function: Callable[..., Any]) -> str | None:
    """Its docstring, which a model reads."""
    return inspect.getdoc(getattr(function, "func", function))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """With its annotations evaluated. One that names what was imported only for a type checker is Any."""
    signature = inspect.signature(function)
    names = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    parameters = []
    for parameter in signature.parameters.values():
        annotation = parameter.annotation
        try:
            annotation = eval(annotation, names) if isinstance(annotation, str) else annotation
        except NameError:
            annotation = Any
        parameters.append(parameter.replace(annotation=annotation))
    return signature.replace(parameters=parameters)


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
    spec: Any = importlib.util.spec_from_file_location(f"{PLUG_IN_PREFIX}{path.stem}_{digest(path)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def plug_files(config: Config) -> dict[str, list[Path]]:
    """Each of a user's Python files that the config names: itself, then its neighbours that it imports."""
    files = {}
    for name in re.findall(r'(?<=")[^"]+?\.py(?=:)|[^\s"]+\.py\b', config.model_dump_json()):
        if not os.path.isfile(name) or Path(name).resolve() == (HOME / Path(name).name).resolve():
            continue
        found = files[name] = [Path(name)]
        for file in found:  # it grows
            for module in re.findall(rb"^\s*(?:from|import) +(\w+)", file.read_bytes(), re.MULTILINE):
                neighbour = file.with_name(f"{module.decode()}.py")
                if neighbour.is_file() and neighbour not in found:
                    found.append(neighbour)
    return files


def keep_plug_files(config: Config, stage: Path) -> None:
    """Copy them into a stage's folder, each version apart, and note where its relative paths start from."""
    copies = {}
    for name, files in plug_files(config).items():
        folder = Path("plugins", digest(list(map(file_hash, files))))
        (stage / folder).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, stage / folder / file.name)
        copies[name] = str(folder / files[0].name)
    write_json(stage / "plugins.json", {"working_folder": os.getcwd(), "copies": copies})


def as_trained(config: Config, overrides: Sequence[str]) -> Config:
    """A trained model's settings, with the plug-ins and paths that its stage had, wherever we now are."""
    stage = stage_folder(Path(config.model))
    if not (stage / "plugins.json").exists():
        return config
    record = read_json(stage / "plugins.json")
    present = plug_files(config)

    def relocated(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {
                name: relocated(inner, key if key in PATH_KEYS else name) for name, inner in value.items()
            }
        if isinstance(value, list):
            return [relocated(inner, key) for inner in value]
        if not isinstance(value, str):
            return value
        file = value.rpartition(":")[0]
        if any((file or value) in override for override in overrides):
            return value
        if copy := record["copies"].get(file):
            if file in present and digest(list(map(file_hash, present[file]))) == Path(copy).parent.name:
                return value  # unchanged, and beside whatever else it reads
            if file in present:
                warn(f"using the {file} that was kept in {stage}; for the edited one, name it in an override")
            return str(stage / copy) + value.removeprefix(file)
        path = os.path.join(record["working_folder"], value)
        is_elsewhere = record["working_folder"] != os.getcwd() and os.path.exists(path)
        return path if key in PATH_KEYS and is_elsewhere else value

    settings = relocated(config.model_dump(exclude={"model"}), "")
    return Config.model_validate(settings | {"model": config.model})
