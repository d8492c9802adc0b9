"""From a YAML file and dotted overrides to one checked `Config` a stage."""

import copy
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from support import formats
from support._yaml import parse_yaml
from support.config import Config, Plug, stage_named
from support.errors import UserError
from support.plugins import HOME
from support.storage import write_text

Stages = dict[str, Config]
# Where a function is named, with stages left out of the path, and what it is by default.
PLUGS = {key: field.default.name for key, field in Config.model_fields.items() if field.annotation is Plug}
PLUGS["demonstrations.teacher"] = "scripted"
PLUGS |= {"capo.rule": None, "capo.labels": None}
SAVED_SETTINGS = "nanocapo.yaml"  # in a stage's model folder


def load_stages(file: str | Path, overrides: Sequence[str] = ()) -> Stages:
    """A file without `stages` is one stage, named after its kind. `stages.NAME=null` leaves a stage out."""
    base = read_settings(file)
    stages = base.pop("stages", None) or {}
    if not isinstance(stages, dict) or not all(isinstance(own, dict) for own in stages.values()):
        raise UserError(f"{file}: stages must map each stage's name to its settings")
    dropped = [name for name in stages if f"stages.{name}=null" in overrides]
    if dropped and len(dropped) == len(stages):
        raise UserError("every stage is left out; keep one")

    settings: dict[Any, dict[str, Any]] = {} if stages else {None: base}  # by stage
    for name, own in stages.items():
        if not re.fullmatch(r"[A-Za-z0-9][\w-]*", str(name)):
            raise UserError(f"stage name {name!r} will name a folder; use letters, digits, - and _")
        if name not in dropped:
            start = {"model": f"stage:{list(settings)[-1]}"} if settings else {}
            settings[name] = _merge(base, start | own)
    for override in overrides:
        if not any(override.startswith((f"stages.{name}.", f"stages.{name}=")) for name in dropped):
            _apply(override, settings)

    configs = {}
    for name, own in settings.items():
        config = _validate(own, file, name)
        configs[str(name or config.kind)] = config
    return _check_order(configs)


def _apply(override: str, settings: dict[Any, dict[str, Any]]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override; write key.sub=value")
    keys = key.split(".")
    value = parse_yaml(text, key)

    targets = list(settings)
    if keys[0] == "stages":
        if len(keys) < 3 or keys[1] not in settings:
            names = [name for name in settings if name]
            raise UserError(f"{key}: write stages.NAME.key=value, with NAME among {names}")
        targets = [keys[1]]
        keys = keys[2:]
    elif keys == ["model"] and len(settings) > 1:  # a stage that starts from another still does
        targets = [name for name in settings if not stage_named(str(settings[name].get("model")))]
    for part in reversed(keys):
        value = {part: value}
    for name in targets:
        settings[name] = _merge(settings[name], value)


def read_settings(file: str | Path, heirs: Sequence[Path] = ()) -> dict[str, Any]:
    """`extends: FILE` starts from the settings of another file: one beside this one, or a shipped one."""
    path = _find_config(file)
    settings = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings; write lines such as `model: tiny`")
    version = settings.pop("version", formats.CONFIG.version)  # a file that a person wrote has none
    settings = formats.CONFIG.upgrade(settings, version, path)
    if path.resolve() in heirs:
        raise UserError(f"{path} extends itself; remove one `extends`")
    parent = str(settings.pop("extends", None) or "")
    if not parent:
        return settings
    beside = path.parent / parent
    inherited = read_settings(beside if beside.is_file() else parent, [*heirs, path.resolve()])
    merged = _merge(inherited, settings)
    if isinstance(merged.get("stages"), dict) and isinstance(inherited.get("stages"), dict):
        for name in inherited["stages"]:
            if merged["stages"][name] is None:  # as the override `stages.NAME=null`
                del merged["stages"][name]
        if not merged["stages"]:
            raise UserError(f"{path} leaves every stage out; keep one")
    return merged


def _find_config(file: str | Path) -> Path:
    for path in (Path(file), HOME / file, HOME / "configs" / f"{file}.yaml"):
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.stem for path in (HOME / "configs").glob("*.yaml")))
    raise UserError(f"there is no config {file}; give a YAML file, or one of: {shipped}")


def dump_stages(stages: Stages) -> str:
    """Every setting spelled out, as a file that `load_stages` reads back."""
    spelled = {name: config.model_dump(mode="json") for name, config in stages.items()}
    return yaml.safe_dump(formats.CONFIG.stamp({"stages": spelled}), sort_keys=False, allow_unicode=True)


def save_settings(config: Config, model_folder: Path) -> None:
    """Beside a trained model, the settings that run it. Frozen roles keep the weights that they had."""
    settings = config.model_dump(mode="json")
    for role in settings["roles"].values():
        if role["served_by"] == "frozen":
            role["model"] = role["model"] or config.model
    write_text(model_folder / SAVED_SETTINGS, yaml.safe_dump(formats.CONFIG.stamp(settings), sort_keys=False))


def find_model(path: Path | str) -> Path:
    """A trained model's folder, given that, its stage's folder, or its run's (for the last stage)."""
    path = Path(path)
    stages = list(load_stages(path / "config.yaml")) if (path / "config.yaml").is_file() else []
    for folder in [path, path / "model", *(path / name / "model" for name in stages[-1:])]:
        if (folder / SAVED_SETTINGS).exists():
            return folder
    raise UserError(f"{path} holds no trained model; name the folder of a finished run or stage")


def load_settings(model_folder: Path | str, overrides: Sequence[str] = ()) -> Config:
    """The settings saved beside a model, wherever its run folder now is."""
    model_folder = Path(model_folder)
    [config] = load_stages(model_folder / SAVED_SETTINGS, overrides).values()
    # An override may leave a frozen role without a model. It gets the starting weights, not the trained ones.
    for role in config.roles.values():
        if role.served_by == "frozen" and not role.model:
            role.model = read_settings(model_folder / SAVED_SETTINGS)["model"]
    return config.model_copy(
        update={"model": str(model_folder), "out": str(model_folder.resolve().parents[1])}
    )


def with_defaults(stored: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Some keys of stored settings. A setting that has been added since gets its default."""
    filled = {}
    for key in keys:
        field: Any = Config.model_fields[key]
        kind: TypeAdapter[Any] = TypeAdapter(field.annotation)
        value = kind.validate_python(stored.get(key, field.default))
        filled[key] = kind.dump_python(value, mode="json")
    return filled


def _merge(
    base: dict[str, Any], update: dict[str, Any], prefix: str = "", whole: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`base` is the part of the settings `whole` that lies at `prefix`."""
    whole = whole or base
    merged = copy.deepcopy(base)
    for key, new in update.items():
        old = merged.get(key)
        path = re.sub(r"^stages\.[^.]+\.", "", f"{prefix}{key}")
        if path in PLUGS and isinstance(new, str | dict) and isinstance(old, str | dict | None):
            new = _spelled(new, "name")
            old = _spelled(old or {}, "name")
            old_name = old.get("name", _function_at(path, whole))
            if new.get("name", old_name) != old_name:
                old = {}  # they were another function's arguments
            elif not prefix.startswith("stages."):  # a stage that names no function has the file's
                old = {"name": old_name} | old
        if re.fullmatch(r"roles\.[^.]+", path) and isinstance(new, dict):
            old = _spelled(old, "served_by")
            if isinstance(old, dict) and (new.get("url") or new.get("model")):
                old.pop("served_by", None)  # it follows from them
        if isinstance(new, dict) and isinstance(old, dict | None):
            new = _merge(old or {}, new, f"{prefix}{key}.", whole)
        merged[key] = new
    return merged


def _function_at(path: str, settings: dict[str, Any]) -> str | None:
    """The function that is named outside the stages, or else the default."""
    value: Any = settings
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    plug = _spelled(value, "name")
    return plug.get("name", PLUGS[path]) if isinstance(plug, dict) else PLUGS[path]


def _spelled(value: Any, key: str) -> Any:
    """`harness: search` is short for `harness: {name: search}`."""
    return {key: value} if isinstance(value, str) else value


def _validate(settings: dict[str, Any], file: str | Path, stage: str | None) -> Config:
    try:
        return Config.model_validate(_merge({}, settings))
    except ValidationError as errors:
        error = errors.errors()[0]
    key = ".".join(map(str, error["loc"]))
    cause = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        close = _closest_key(key)
        cause = f"no such setting; did you mean {close}?" if close else "no such setting; see docs/config.md"
    parts = [str(file), stage and f"stage {stage}", key, cause]
    raise UserError(": ".join(filter(None, parts)))


def _closest_key(key: str) -> str | None:
    """By the last part alone, or any two keys of a section would look alike. Other trainers' names count."""
    section, _, name = key.rpartition(".")
    name = {"learning_rate": "lr", "max_steps": "steps", "num_generations": "group_size"}.get(name, name)
    by_name = {}
    for known in _keys(Config(model="").model_dump()):
        its_section, _, its_name = known.rpartition(".")
        if its_name not in by_name or its_section == section:
            by_name[its_name] = known
    close = difflib.get_close_matches(name, by_name, 1)
    return by_name[close[0]] if close else None


def _keys(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _check_order(stages: Stages) -> Stages:
    if len({(config.out, config.device) for config in stages.values()}) > 1:
        raise UserError("out and device belong to the whole run; set them once, outside the stages")
    earlier: list[str | None] = [None]
    for name, config in stages.items():
        models = [config.model, config.reference, *(role.model for role in config.roles.values())]
        for model in models:
            if len(stages) > 1 and stage_named(model) not in earlier:
                raise UserError(f"stage {name} uses {model}, which is not an earlier stage; fix the name")
        earlier.append(name)
    return stages
