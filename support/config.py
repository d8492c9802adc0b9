"""Every setting, typed and strict. support/stages.py reads a file into one `Config` a stage."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from support._secrets import is_variable, without_keys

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
