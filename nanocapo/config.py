"""Every setting, typed and strict; and from a YAML file with dotted overrides, one `Config` a stage."""

import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from omegaconf._yaml import get_yaml_loader
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from nanocapo.errors import UserError
from nanocapo.keys import body_without_keys, is_variable, without_keys
from nanocapo.storage import HOME, check_version, write_text

Count = Annotated[int, Field(gt=0, strict=True)]
Natural = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
_Url = Annotated[str, AfterValidator(without_keys)]
_Body = Annotated[dict[str, Any], AfterValidator(body_without_keys)]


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
    markdown: Literal["parsed", "verbatim"] = "parsed"  # verbatim keeps front matter and markup


class Retrieval(Section):
    kind: Literal["bm25", "dense", "remote"] = "bm25"
    index: str | None = None  # where the index is kept (default: the cache), or a ready-made faiss file
    encoder: str = "intfloat/e5-base-v2"
    query_prefix: str | None = None  # by default, what the encoder needs
    passage_prefix: str | None = None
    pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None  # by default, as the encoder declares
    max_tokens: Count | None = None  # by default, the limit of the encoder or reranker
    factory: str = "Flat"
    reranker: str | None = None  # a cross-encoder that puts the best hits in its own order
    rerank_depth: Count = 20
    rerank_precision: Literal["auto", "bf16", "fp32"] = "fp32"
    title_depth: Count | None = None  # among so many hits, a page named as [[Title]] comes first
    mention_weight: Positive = 1.0  # multiplies the BM25 score of those hits that spell the name out
    url: _Url | None = None  # of a Search-R1 /retrieve server
    timeout: Positive = 30.0
    retries: Natural = 2
    batch: Count = 64  # queries a request
    concurrent: bool = False  # whether the server may be asked by several ranks at once
    extra_body: _Body = {}  # further fields of each request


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
    extra_body: _Body = {}  # further fields of each request to an endpoint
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
    """In tokens, but for `stall`."""

    context: Count = 4096  # prompt and reply of one call
    reply: Count = 256
    observation: Count = 512  # passage text from one search
    stall: Positive = 600.0  # seconds that an episode may go without a call or a search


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
    betas: tuple[Beta, Beta] = (0.9, 0.999)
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
    measure_every: Count = 1  # steps between the routes' metrics
    probe_rollouts: Count = 2
    probe_min_episodes: Count = 4
    probe_max_episodes: Count = 32
    probe_reward: float = 0.0  # an episode is probed if its reward is above this
    file: str | None = None  # a routing file to use instead of probing
    rule: Plug | None = None  # (model, engine, calls, config) -> scores, in place of the mode's own
    routes: list[str] = ["args", "action"]  # their names, by number
    labels: Plug | None = None  # (text, token spans, routes) -> routes, to put tokens on further routes

    @property
    def by_units(self) -> bool:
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
    warmup: Natural = 0  # steps in which the critic learns, and the policy does not move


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
    draft_rows: Natural = 16  # a decode step with fewer requests is filled up to this with drafts
    episodes: Count = 128  # running at once on a rank
    huge_pages: bool = True  # on a Linux CPU; the first stage's holds for the run
    release_every: Natural = 0  # steps between returns of freed memory to the system; 0 is never


class Evaluation(Section):
    every: Natural = 0  # steps between scorings of data.valid; 0 is never
    judge: bool = False  # also score with roles.judge
    start: bool = True  # score the starting model on data.test, to compare the stage with


class Checkpoints(Section):
    every: Count = 50
    keep: Count = 1
    best: Literal["valid/em", "valid/f1", "valid/judge", "valid/retrieval_recall"] | None = None  # to export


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
    tensorboard: bool = False  # also log them in each stage's folder

    @property
    def loss_temperature(self) -> float:
        """Sampler, trainer and reference must agree on the distribution: softmax(logits / temperature)."""
        return self.sampling.temperature if self.kind == "rl" else 1.0

    @field_validator("roles", mode="before")
    @classmethod
    def _with_defaults(cls, roles: Any) -> Any:
        """A role that sets only options, such as max_tokens, is still served as by default."""
        if not isinstance(roles, dict):
            return roles
        merged = DEFAULT_ROLES | roles
        for name, server in DEFAULT_ROLES.items():
            role = merged[name]
            if isinstance(role, dict) and not (role.get("url") or role.get("model")):
                merged[name] = {"served_by": server, **role}
        return merged

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "rl" and self.sampling.temperature == 0:
            raise ValueError("RL needs sampling.temperature above 0")
        if self.capo.by_units and self.optim.weight_decay:
            raise ValueError("weight decay would move units outside the partitions; set optim.weight_decay=0")
        if self.budget.context > self.memory.pool_tokens:
            raise ValueError("one context must fit in the KV pool; raise memory.pool_tokens")
        if self.eval.judge and not self.roles.get("judge", Role()).url:
            raise ValueError("eval.judge needs roles.judge.url and roles.judge.model")
        if self.eval.every and not (self.data.valid or self.data.split.valid):
            raise ValueError("eval.every needs data.valid or data.split.valid")
        if self.checkpoints.best and not self.eval.every:
            raise ValueError("checkpoints.best needs validation scores; set eval.every")
        if self.checkpoints.best == "valid/judge" and not self.eval.judge:
            raise ValueError("checkpoints.best: valid/judge needs eval.judge")
        if self.kind == "sft" and self.demonstrations.rounds > self.steps:
            raise ValueError("each round of demonstrations needs a step; raise steps")
        if self.kind == "rl" and self.group_size == 1:
            relative = not self.critic and (self.advantage.name, self.loss.name) == ("grpo", "clipped")
            if relative or self.refills:
                raise ValueError("GRPO and refills compare the episodes of a group; raise group_size")
        if self.overlong and self.overlong.buffer > self.overlong.limit:
            raise ValueError("overlong.buffer is the last part of overlong.limit; lower it")
        if self.critic and self.critic.warmup >= self.steps:
            raise ValueError("the policy would never move; lower critic.warmup")
        if self.critic and self.kind == "sft":
            raise ValueError("a critic belongs under an rl stage")
        return self


# Reading.

Stages = dict[str, Config]
Settings = dict[str, Any]
# Where a function is named, and what it is by default.
PLUGS = {key: field.default.name for key, field in Config.model_fields.items() if field.annotation is Plug}
PLUGS |= {"demonstrations.teacher": "scripted", "capo.rule": None, "capo.labels": None}
SAVED_SETTINGS = "nanocapo.yaml"  # in a stage's model folder


def load_stages(file: str | Path, overrides: Sequence[str] = ()) -> Stages:
    """A stage's settings are the files' base, then its own, then the overrides, each laid over the last.

    A file without `stages` is one stage, named after its kind. `stages.NAME=null` leaves a stage out.
    """
    base: Settings = {}
    layers: dict[Any, list[Any]] = {}  # by stage; None leaves it out
    for settings in _read_with_parents(file):
        stages = settings.pop("stages", {})
        if not isinstance(stages, dict | None):
            raise UserError(f"{file}: stages must map each stage's name to its settings")
        base = _merge(base, settings)
        layers = {} if stages is None else layers
        for name, own in (stages or {}).items():
            if not re.fullmatch(r"[A-Za-z0-9][\w-]*", str(name)):
                raise UserError(f"stage name {name!r} will name a folder; use letters, digits, - and _")
            if not (isinstance(own, dict) or (own is None and name in layers)):
                raise UserError(f"{file}: stages must map each stage's name to its settings")
            layers.setdefault(str(name), []).append(own)

    dropped = [name for name in layers if layers[name][-1] is None or f"stages.{name}=null" in overrides]
    if dropped and len(dropped) == len(layers):
        raise UserError("every stage is left out; keep one")
    merged: dict[Any, Settings] = {} if layers else {None: base}
    for name in layers:
        if name not in dropped:
            start = base | {"model": f"stage:{list(merged)[-1]}"} if merged else base
            merged[name] = functools.reduce(_merge, filter(None, layers[name]), start)
    for override in overrides:
        if not any(override.startswith((f"stages.{name}.", f"stages.{name}=")) for name in dropped):
            _apply(override, merged)

    configs: Stages = {}
    for name, settings in merged.items():
        config = _validate(settings, file, name)
        for model in [config.model, config.reference, *(role.model for role in config.roles.values())]:
            if len(merged) > 1 and stage_named(model) not in [None, *configs]:
                raise UserError(f"stage {name} uses {model}, which is not an earlier stage; fix the name")
        configs[name or config.kind] = config
    if len({(config.out, config.device) for config in configs.values()}) > 1:
        raise UserError("out and device belong to the whole run; set them once, outside the stages")
    return configs


def _apply(override: str, stages: dict[Any, Settings]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override; write key.sub=value")
    keys = key.split(".")
    targets = list(stages)
    if keys[0] == "stages":
        if len(keys) < 3 or keys[1] not in stages:
            raise UserError(
                f"{key}: write stages.NAME.key=value, with NAME among {list(filter(None, stages))}"
            )
        targets = [keys[1]]
        keys = keys[2:]
    elif keys == ["model"] and len(stages) > 1:  # a stage that starts from another still does
        targets = [name for name in stages if not stage_named(str(stages[name].get("model")))]
    value = _parse_yaml(text, key)
    for part in reversed(keys):
        value = {part: value}
    for name in targets:
        stages[name] = _merge(stages[name], value)


def _merge(base: Settings, layer: Settings, prefix: str = "") -> Settings:
    merged = dict(base)
    for key, new in layer.items():
        old = base.get(key)
        path = f"{prefix}{key}"
        if path in PLUGS and isinstance(new, str | dict):
            new = {"name": new} if isinstance(new, str) else new
            old = old if isinstance(old, dict) else {"name": PLUGS[path]}
            if new.get("name", old["name"]) != old["name"]:
                old = {}  # they were another function's arguments
        elif path in ("data.valid", "data.test"):
            old = {}  # named sets replace those that were inherited
        elif prefix == "roles." and isinstance(new, dict):
            old = {"served_by": old} if isinstance(old, str) else old
            if isinstance(old, dict) and (new.get("url") or new.get("model")):  # who serves it follows anew
                old = {name: value for name, value in old.items() if name != "served_by"}
        if isinstance(new, dict):
            new = _merge(old if isinstance(old, dict) else {}, new, f"{path}.")
        merged[key] = new
    return merged


def read_settings(file: str | Path) -> Settings:
    return functools.reduce(_merge, _read_with_parents(file))


def _read_with_parents(file: str | Path, children: Sequence[Path] = ()) -> list[Settings]:
    """A file's settings, after those of the file that it `extends`: one beside it, or a shipped one."""
    candidates = (Path(file), HOME / file, HOME / "configs" / f"{file}.yaml")
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        shipped = ", ".join(sorted(path.stem for path in (HOME / "configs").glob("*.yaml")))
        raise UserError(f"there is no config {file}; give a YAML file, or one of: {shipped}")
    if path.resolve() in children:
        raise UserError(f"{path} extends itself; remove one `extends`")
    if path.stat().st_size > 2**20:
        raise UserError(f"{path} is over a megabyte, too long for a config; check the path")
    settings = _parse_yaml(path.read_bytes(), path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings; write lines such as `model: tiny`")
    if "version" in settings:  # a file that a person wrote has none
        check_version(settings.pop("version"), 1, path)
        for stage in [settings, *(settings.get("stages") or {}).values()]:
            if "chunk_words" in ((stage or {}).get("data") or {}):  # a run keeps the passages that it had
                stage["data"].setdefault("markdown", "verbatim")
    parent = str(settings.pop("extends", None) or "")
    if not parent:
        return [settings]
    beside = path.parent / parent
    return [
        *_read_with_parents(beside if beside.is_file() else parent, [*children, path.resolve()]),
        settings,
    ]


def _parse_yaml(text: str | bytes, where: object) -> Any:
    """OmegaConf's loader reads 1e-5 as a number, and refuses repeated keys and alias bombs.

    Its containers are not used: they would refuse a prompt or a command in which `${` is only text.
    """
    try:
        return yaml.load(text, get_yaml_loader())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{where}: {' '.join(str(error).split())}; fix the YAML") from None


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


def is_trained_model(folder: Path) -> bool:
    """A stage's exported model, or one of its checkpoints."""
    return (folder / SAVED_SETTINGS).exists() or (folder / "checkpoint.json").exists()


def stage_folder(model: Path) -> Path:
    model = model.resolve()
    return model.parents[1] if model.parent.name == "checkpoints" else model.parent


def find_model(path: Path | str) -> Path:
    """A trained model's folder, given that, its stage's folder, or its run's (for the last stage)."""
    path = Path(path)
    stages = list(load_stages(path / "config.yaml")) if (path / "config.yaml").is_file() else []
    for folder in [path, path / "model", *(path / name / "model" for name in stages[-1:])]:
        if is_trained_model(folder):
            return folder
    raise UserError(f"{path} holds no trained model; name a finished run or stage, or a checkpoint")


def stage_settings(model: Path, overrides: Sequence[str] = ()) -> Config:
    """Those of the stage that trained a model or a checkpoint, wherever its run folder now is."""
    stage = stage_folder(model)
    if (model / SAVED_SETTINGS).exists():
        [config] = load_stages(model / SAVED_SETTINGS, overrides).values()
    elif (stage.parent / "config.yaml").exists():
        config = load_stages(stage.parent / "config.yaml", overrides)[stage.name]
    else:
        raise UserError(f"the checkpoint {model} needs its run's config.yaml; leave it in its run folder")
    return config.model_copy(update={"out": str(stage.parent)})


def load_settings(model: Path | str, overrides: Sequence[str] = ()) -> Config:
    """The settings that run a trained model. Frozen roles have the stage's starting weights."""
    config = stage_settings(Path(model), overrides)
    start = stage_settings(Path(model)).model
    for role in config.roles.values():
        if role.served_by == "frozen":
            role.model = role.model or start
    return config.model_copy(update={"model": str(model)})


def _validate(settings: dict[str, Any], file: str | Path, stage: str | None) -> Config:
    try:
        return Config.model_validate(settings)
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
