"""Every setting, typed and strict. support/stages.py reads a file into one `Config` a stage."""

import copy
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from nanocapo.errors import UserError
from nanocapo.keys import is_variable, without_keys
from nanocapo.storage import HOME, check_version, write_text

MAX_DEPTH = 32
MAX_SIZE = 2**20  # characters, with every alias written out


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, AttributeError, KeyError):  # such as 2024-13-04, which looks like a date
            kind = node.tag.rpartition(":")[2]
            raise _mistake(
                f"{str(node.value)[:40]} is not a valid {kind}, so it needs quotes", node
            ) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
            if str(key.value) in seen:
                raise _mistake(f"{key.value} is set twice", key)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)


def _mistake(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _check_size(root: yaml.Node) -> None:
    size = 0
    waiting = [(root, 1)]
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise _mistake(f"it is nested more than {MAX_DEPTH} deep, or an anchor holds itself", node)
        size += 1 + len(node.value)
        if size > MAX_SIZE:
            raise _mistake(f"it is over {MAX_SIZE:,} characters with its aliases written out", node)
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                waiting += [(key, depth + 1), (value, depth + 1)]


def parse_yaml(text: str | bytes, where: str) -> Any:
    if len(text) > MAX_SIZE:
        raise UserError(f"{where} is over {MAX_SIZE:,} characters, too long for a config; check the path")
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{where[:200]} is nested more than {MAX_DEPTH} deep; flatten it") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where}{line}: {cause}; fix the YAML") from None


Count = Annotated[int, Field(gt=0, strict=True)]
Natural = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
_Url = Annotated[str, AfterValidator(without_keys)]


def stage_named(model: str | None) -> str | None:
    """The stage whose trained model `stage:NAME` means; None for any other model."""
    if model and model.startswith("stage:"):
        return model.removeprefix("stage:")
    return None


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Plug(BaseModel):
    """A function, built in or `my_file.py:function`, with its keyword arguments beside its name."""

    model_config = ConfigDict(extra="allow")
    name: str

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Split(Section):
    valid: Share = 0.0
    test: Share = 0.0


class Data(Section):
    train: str | list[str] | None = None
    valid: str | list[str] | dict[str, str] | None = None  # one set, several, or name: path
    test: str | list[str] | dict[str, str] | None = None
    corpus: str | list[str] | None = None  # by default, the paragraphs that the question files carry
    columns: dict[str, str] = {}  # ours: theirs, such as {question: prompt, text: body}
    split: Split = Split()  # shares of `train` to hold out
    sample: Count | None = None  # questions drawn from each valid and test set
    seed: int = 0  # of the split and the sample: apart from the run's, so that seeds can be compared
    chunk_words: Count = 100  # passage length for a folder of text


class Retrieval(Section):
    kind: Literal["bm25", "dense", "remote"] = "bm25"
    index: str | None = None  # where the index is kept (default: the cache), or a ready-made faiss file
    encoder: str = "intfloat/e5-base-v2"
    query_prefix: str | None = None  # by default, what the encoder needs
    passage_prefix: str | None = None
    pooling: Literal["mean", "cls"] = "mean"
    max_tokens: Count = 256
    factory: str = "Flat"
    reranker: str | None = None  # a cross-encoder that puts the best hits in its own order
    rerank_depth: Count = 20
    title_depth: Count | None = None  # among so many hits, a page named as [[Title]] comes first
    mention_weight: Positive = 1.0  # multiplies the BM25 score of those hits that spell the name out
    url: _Url | None = None  # of a Search-R1 /retrieve server
    timeout: Positive = 30.0
    retries: Natural = 2
    batch: Count = 64  # queries a request
    concurrent: bool = False  # whether the server may be asked by several ranks at once
    extra_body: dict[str, Any] = {}  # further fields of each request


class Role(Section):
    served_by: Literal["policy", "frozen", "endpoint"] = "policy"
    model: str | None = None  # frozen: name, path or stage:NAME (default: the stage's starting weights)
    url: _Url | None = None  # an OpenAI-compatible base URL
    api_key_env: str | None = None  # the variable that holds the key; keys are never in a config
    temperature: NonNegative = 0.0  # the policy uses sampling.temperature instead
    max_tokens: Count | None = None  # default: budget.reply
    timeout: Positive = 120.0
    retries: Natural = 3
    concurrency: Count = 16
    extra_body: dict[str, Any] = {}  # further fields of each request to an endpoint
    tools: list[Plug] = []

    @field_serializer("api_key_env")
    def _never_the_key(self, name: str | None) -> str | None:
        return name if name is None or is_variable(name) else "a key was pasted here"

    @model_validator(mode="before")
    @classmethod
    def _infer_server(cls, value: Any) -> Any:
        if isinstance(value, dict) and "served_by" not in value:
            served_by = "endpoint" if value.get("url") else "frozen" if value.get("model") else "policy"
            return {**value, "served_by": served_by}
        return {"served_by": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.served_by == "endpoint" and not (self.url and self.model):
            raise ValueError("an endpoint needs both url and model")
        if self.served_by != "endpoint" and self.url:
            raise ValueError("a url needs served_by: endpoint")
        if self.served_by == "policy" and self.model:
            raise ValueError("a model of its own needs served_by: frozen")
        return self


DEFAULT_ROLES = {
    **dict.fromkeys(["agent", "central", "searcher"], "policy"),
    **dict.fromkeys(["researcher", "reporter", "generator"], "frozen"),
}


class Budget(Section):
    """In tokens."""

    context: Count = 4096  # prompt and reply of one call
    reply: Count = 256
    observation: Count = 512  # passage text from one search


class Sampling(Section):
    temperature: NonNegative = 1.0
    top_p: float = 1.0  # here only so that another value is refused with the reason
    top_k: int = 0

    @model_validator(mode="after")
    def _untruncated(self) -> Self:
        if self.top_p != 1 or self.top_k > 0:
            raise ValueError("top_p and top_k would make the trained log-probs wrong; remove them")
        return self


class Optim(Section):
    lr: Positive = 1e-5
    warmup: Natural = 0  # steps
    decay: Literal["constant", "linear"] = "constant"
    betas: tuple[Share, Share] = (0.9, 0.999)
    weight_decay: NonNegative = 0.0
    clip: Positive = 1.0  # of the gradient's norm
    minibatches: Count = 1  # optimiser steps an epoch
    epochs: Count = 1  # passes over one rollout
    average: Literal["token", "episode"] = "token"
    activation_checkpointing: bool = False


class Capo(Section):
    mode: Literal["off", "units", "layers", "random"] = "off"
    denominator: Literal["shared", "route"] = "shared"
    keep: Annotated[float, Field(gt=0, le=1)] = 0.25  # share of each layer's units, per route
    strength: Share = 0.2  # layers: W = 1 + strength x residual
    measure_every: Count = 1  # steps between the routes' metrics; the others skip what W would zero
    probe_rollouts: Count = 2
    probe_min_episodes: Count = 4
    probe_max_episodes: Count = 32
    probe_reward: float = 0.0  # an episode is probed if its reward is above this
    file: str | None = None  # a routing file to use instead of probing
    rule: Plug | None = None  # (model, engine, calls, config) -> scores, in place of the mode's own
    routes: list[str] = ["args", "action"]  # their names, by number
    labels: Plug | None = None  # (text, token spans, routes) -> routes, to put tokens on further routes

    @property
    def _by_units(self) -> bool:
        """W chooses among the MLPs' units, and all else is frozen."""
        return self.mode in ("units", "random")

    @field_validator("routes")
    @classmethod
    def _ours_first(cls, routes: list[str]) -> list[str]:
        if routes[:2] != ["args", "action"] or len(set(routes)) < len(routes):
            raise ValueError("write args, action, and then each further route once")
        return routes

    @field_validator("mode", mode="before")
    @classmethod
    def _yaml_off(cls, value: Any) -> Any:
        return "off" if value is False else value  # YAML reads a bare `off` as false


class Critic(Section):
    """Its presence turns GRPO into PPO."""

    lr: Positive = 1e-5
    gamma: Share = 1.0
    lam: Share = 1.0
    value_clip: Positive = 0.5
    kl: NonNegative = 0.0  # taken from the reward, token by token
    whiten: bool = True


class Overlong(Section):
    """DAPO's penalty: 0 up to `limit - buffer` sampled tokens an episode, then linear to -`penalty`."""

    limit: Count
    buffer: Count
    penalty: NonNegative = 1.0


class Lora(Section):
    rank: Count = 16
    alpha: Positive = 32.0


class Demonstrations(Section):
    teacher: Plug | None = Plug(name="scripted")  # null: sample the policy
    tasks: Count | None = None  # questions tried a round (default: steps x batch_size / rounds)
    samples: Count = 1  # tries a question
    min_reward: float | None = 1.0  # keep episodes that reach it; null keeps every finished one
    rounds: Count = 1  # after the first, the model in training is the teacher
    file: str | None = None  # recorded episodes to train on instead


class Memory(Section):
    pack_nodes: Count = 2048  # trie nodes in one forward pass
    pack_positions: Count = 1024  # of them, those that need logits
    pack_keys: Count = 32768  # gathered keys: the sum of its sequences' lengths
    pack_whole_episodes: bool = False  # for a loss that looks across an episode's calls
    pool_tokens: Count = 32768  # KV entries a sampler keeps
    decode_keys: Count = 65536  # gathered keys in one decode batch
    episodes: Count = 128  # running at once on a rank
    huge_pages: bool = True  # on a Linux CPU; the first stage's holds for the run
    release_every: Natural = 0  # steps between returns of freed memory to the system; 0 is never


class Evaluation(Section):
    every: Natural = 0  # steps between scorings of data.valid; 0 is never
    judge: bool = False  # also score with roles.judge


class Checkpoints(Section):
    every: Count = 50
    keep: Count = 1


class Config(Section):
    out: str = "runs/default"
    seed: int = 0
    model: str  # a hub name, a folder, `tiny` (random weights, offline) or stage:NAME
    reference: str | None = None  # the model behind a loss's ref_logprob (default: the starting weights)
    engine: Literal["auto", "tree", "hf"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    cuda_graphs: bool = False  # replay the decode step as a graph; `make gpu-check` tries it
    template: dict[str, Any] = {}  # for the chat template, such as {enable_thinking: false}

    data: Data = Data()
    retriever: Retrieval = Retrieval()
    roles: dict[str, Role] = Field(default={}, validate_default=True)
    budget: Budget = Budget()

    harness: Plug = Plug(name="central")
    reward: Plug = Plug(name="f1")
    tasks: Plug = Plug(name="shuffled")
    advantage: Plug = Plug(name="grpo")
    loss: Plug = Plug(name="clipped")  # of an rl stage; sft minimises the negative log-likelihood

    kind: Literal["sft", "rl"] = "rl"
    steps: Count = 100
    batch_size: Count = 8  # over all ranks: questions (rl) or demonstrations (sft) a step
    group_size: Count = 4
    refills: Natural = 0  # DAPO's dynamic sampling: extra draws to replace groups with equal outcomes
    process_weight: NonNegative = 0.1
    max_void_rate: Share = 0.5  # stop when more than this share of recent episodes is void
    sampling: Sampling = Sampling()
    optim: Optim = Optim()
    capo: Capo = Capo()
    critic: Critic | None = None
    overlong: Overlong | None = None
    lora: Lora | None = None
    demonstrations: Demonstrations = Demonstrations()

    memory: Memory = Memory()
    eval: Evaluation = Evaluation()
    checkpoints: Checkpoints = Checkpoints()
    wandb: str | None = None  # a Weights & Biases project that also gets the metrics

    @field_validator("roles", mode="before")
    @classmethod
    def _with_defaults(cls, roles: Any) -> Any:
        """A role that sets only options, such as max_tokens, is still served as by default."""
        if not isinstance(roles, dict):
            return roles
        merged = DEFAULT_ROLES | roles
        for name, role in roles.items():
            if (
                name in DEFAULT_ROLES
                and isinstance(role, dict)
                and not (role.get("url") or role.get("model"))
            ):
                merged[name] = {"served_by": DEFAULT_ROLES[name], **role}
        return merged

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "rl" and self.sampling.temperature == 0:
            raise ValueError("RL needs sampling.temperature above 0")
        if self.capo._by_units and self.optim.weight_decay:
            raise ValueError("weight decay would move units outside the partitions; set optim.weight_decay=0")
        if self.budget.context > self.memory.pool_tokens:
            raise ValueError("one context must fit in the KV pool; raise memory.pool_tokens")
        if self.eval.judge and not self.roles.get("judge", Role()).url:
            raise ValueError("eval.judge needs roles.judge.url and roles.judge.model")
        if self.eval.every and not (self.data.valid or self.data.split.valid):
            raise ValueError("eval.every needs data.valid or data.split.valid")
        if self.kind == "sft" and self.demonstrations.rounds > self.steps:
            raise ValueError("each round of demonstrations needs a step; raise steps")
        if self.kind == "rl" and self.group_size == 1:
            relative = not self.critic and (self.advantage.name, self.loss.name) == ("grpo", "clipped")
            if relative or self.refills:
                raise ValueError("GRPO and refills compare the episodes of a group; raise group_size")
        if self.critic and self.kind == "sft":
            raise ValueError("a critic belongs under an rl stage")
        return self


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
    check_version(settings.pop("version", 1), 1, path)  # a file that a person wrote has none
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
    return yaml.safe_dump({"version": 1, "stages": spelled}, sort_keys=False, allow_unicode=True)


def save_settings(config: Config, model_folder: Path) -> None:
    """Beside a trained model, the settings that run it. Frozen roles keep the weights that they had."""
    settings = config.model_dump(mode="json")
    for role in settings["roles"].values():
        if role["served_by"] == "frozen":
            role["model"] = role["model"] or config.model
    write_text(model_folder / SAVED_SETTINGS, yaml.safe_dump({"version": 1, **settings}, sort_keys=False))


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
