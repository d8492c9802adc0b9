"""From a YAML file and dotted overrides to one checked `Config` a stage."""

import copy
import difflib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from support import formats
from support.config import Config, Plug
from support.errors import UserError
from support.plugins import HOME
from support.storage import write_text

Stages = dict[str, Config]
# Where a function is named, with stages left out of the path, and what it is by default.
PLUGS = {key: field.default.name for key, field in Config.model_fields.items() if field.annotation is Plug}
PLUGS["demonstrations.teacher"] = "scripted"
SAVED_SETTINGS = "nanocapo.yaml"  # in a stage's model folder


class _Loader(yaml.SafeLoader):
    """YAML in which 1e-5 is a number and a repeated key is a mistake."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)


def load_stages(file: str | Path, overrides: Sequence[str] = ()) -> Stages:
    """A file without `stages` is one stage, named after its kind. `stages.NAME=null` leaves a stage out."""
    settings = read_settings(file)
    base = {key: value for key, value in settings.items() if key != "stages"}
    stages = settings.get("stages") or {}
    if not isinstance(stages, dict) or not all(isinstance(own, dict) for own in stages.values()):
        raise UserError(f"{file}: stages must map each stage's name to its settings")

    dropped = [name for name in stages if f"stages.{name}=null" in overrides]
    stages = {name: own for name, own in stages.items() if name not in dropped}
    if dropped and not stages:
        raise UserError("every stage is left out; keep one")

    merged, previous = {}, None
    for name, own in (stages or {None: {}}).items():
        if name is not None and not re.fullmatch(r"[A-Za-z0-9][\w-]*", str(name)):
            raise UserError(f"stage name {name!r} will name a folder; use letters, digits, - and _")
        merged[name] = _merge(base, {"model": f"stage:{previous}", **own} if previous else own)
        previous = name

    for override in overrides:
        keys, value = _parse_override(override)
        if keys[:2] in [["stages", name] for name in dropped]:
            continue
        targets = list(merged)
        if keys[0] == "stages":
            if len(keys) < 3 or keys[1] not in merged:
                raise UserError(f"{override}: write stages.NAME.key=value, with NAME among {list(stages)}")
            targets, keys = [keys[1]], keys[2:]
        elif keys == ["model"] and len(merged) > 1:  # a stage that starts from another still does
            targets = [name for name in merged if not str(merged[name].get("model")).startswith("stage:")]
        for key in reversed(keys):
            value = {key: value}
        merged |= {name: _merge(merged[name], value) for name in targets}

    configs = {name: _validate(own, file, name) for name, own in merged.items()}
    return _check_order({str(name or config.kind): config for name, config in configs.items()})


def read_settings(file: str | Path, heirs: Sequence[Path] = ()) -> dict[str, Any]:
    """`extends: FILE` starts from the settings of another file: one beside this one, or a shipped one."""
    path = next(
        (path for path in (Path(file), HOME / file, HOME / "configs" / f"{file}.yaml") if path.is_file()),
        None,
    )
    if path is None:
        shipped = ", ".join(sorted(path.stem for path in (HOME / "configs").glob("*.yaml")))
        raise UserError(f"there is no config {file}; give a YAML file, or one of: {shipped}")
    settings = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings; write lines such as `model: tiny`")
    version = settings.pop("version", formats.CONFIG.version)  # a file that a person wrote has none
    settings = formats.CONFIG.upgrade(settings, version, path)
    if path.resolve() in heirs:
        raise UserError(f"{path} extends itself; remove one `extends`")
    if parent := str(settings.pop("extends", None) or ""):
        beside = path.parent / parent
        return _merge(
            read_settings(beside if beside.is_file() else parent, [*heirs, path.resolve()]), settings
        )
    return settings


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


def find_model(path: Path) -> Path:
    """A trained model's folder, given that, its stage's folder, or its run's (for the last stage)."""
    stages = list(load_stages(path / "config.yaml")) if (path / "config.yaml").is_file() else []
    for folder in [path, path / "model", *(path / name / "model" for name in stages[-1:])]:
        if (folder / SAVED_SETTINGS).exists():
            return folder
    raise UserError(f"{path} holds no trained model; name the folder of a finished run or stage")


def load_settings(model_folder: Path, overrides: Sequence[str] = ()) -> Config:
    """The settings saved beside a model, wherever its run folder now is."""
    [config] = load_stages(model_folder / SAVED_SETTINGS, overrides).values()
    return config.model_copy(
        update={"model": str(model_folder), "out": str(model_folder.resolve().parents[1])}
    )


def with_defaults(stored: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Some keys of stored settings. A setting that has been added since gets its default."""
    filled = {}
    for key in keys:
        field = Config.model_fields[key]
        kind: TypeAdapter[Any] = TypeAdapter(field.annotation)
        value = kind.validate_python(stored.get(key, field.default))
        filled[key] = kind.dump_python(value, mode="json")
    return filled


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where}{f':{mark.line + 1}' if mark else ''}: {cause}; fix the YAML") from None


def _parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override; write key.sub=value")
    return key.split("."), _parse_yaml(text, override)


def _merge(base: dict[str, Any], update: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    merged = copy.deepcopy(base)
    for key, new in update.items():
        old, path = merged.get(key), re.sub(r"^stages\.[^.]+\.", "", f"{prefix}{key}")
        if path in PLUGS and isinstance(new, str | dict) and isinstance(old, str | dict | None):
            old, new = ({"name": plug} if isinstance(plug, str) else plug or {} for plug in (old, new))
            old = {"name": PLUGS[path]} | old
            if new.get("name", old["name"]) != old["name"]:
                old = {}  # they were another function's arguments
        if re.fullmatch(r"roles\.[^.]+", path) and isinstance(new, dict):
            old = {"served_by": old} if isinstance(old, str) else old
            if isinstance(old, dict) and (new.get("url") or new.get("model")):
                old.pop("served_by", None)  # it follows from them
        nested = isinstance(new, dict) and isinstance(old, dict | None)
        merged[key] = _merge(old or {}, new, f"{path}.") if nested else new
    return merged


def _validate(settings: dict[str, Any], file: str | Path, stage: str | None) -> Config:
    try:
        return Config.model_validate(_merge({}, settings))
    except ValidationError as errors:
        error = errors.errors()[0]
        key, cause = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            close = _closest_key(key)
            cause = f"no such setting; {f'did you mean {close}?' if close else 'see docs/config.md'}"
        raise UserError(
            ": ".join(filter(None, [str(file), stage and f"stage {stage}", key, cause]))
        ) from None


def _closest_key(key: str) -> str | None:
    """By the last part alone, or any two keys of a section would look alike. Other trainers' names count."""
    section, _, name = key.rpartition(".")
    name = {"learning_rate": "lr", "max_steps": "steps", "num_generations": "group_size"}.get(name, name)
    keys = sorted(_keys(Config(model="").model_dump()), key=lambda key: key.rpartition(".")[0] == section)
    by_name = {key.rpartition(".")[2]: key for key in keys}  # of two, the one in the same section stays
    return next((by_name[close] for close in difflib.get_close_matches(name, by_name, 1)), None)


def _keys(settings: dict[str, Any], prefix: str = "") -> list[str]:
    nested = [_keys(value, f"{prefix}{key}.") for key, value in settings.items() if isinstance(value, dict)]
    return [prefix + key for key in settings] + [key for keys in nested for key in keys]


def _check_order(stages: Stages) -> Stages:
    names = list(stages)
    if len({(config.out, config.device) for config in stages.values()}) > 1:
        raise UserError("out and device belong to the whole run; set them once, outside the stages")
    for index, (name, config) in enumerate(stages.items()):
        for model in [config.model, *(role.model or "" for role in config.roles.values())]:
            if len(names) > 1 and model.startswith("stage:") and model[6:] not in names[:index]:
                raise UserError(f"stage {name} uses {model}, which is not an earlier stage; fix the name")
    return stages
