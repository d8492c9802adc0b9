"""Who serves each role in a stage: the policy, frozen models, endpoints, the retriever and the tools.

Everything is loaded on first use, so a run pays only for what its harness asks.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanocapo import cpu, distributed, harness, losses, rewards
from nanocapo import model as loading
from nanocapo.chat import ChatFormat
from nanocapo.config import Config, Role
from nanocapo.data import corpus_of
from nanocapo.errors import UserError
from nanocapo.plugins import load_plug
from nanocapo.records import Passage
from nanocapo.retriever import Retriever, open_retriever
from nanocapo.run.outages import Outages
from nanocapo.sampler import HFSampler, Request, TreeSampler

REWARDS = {name: getattr(rewards, name) for name in ("em", "f1", "recall", "span", "judge")}
REWARDS["evidence"] = rewards.reward


def load_advantage(config: Config) -> Callable[..., Any]:
    return load_plug(config.advantage, "advantage", losses.ADVANTAGES, takes=1, offers=["episodes"])


def load_loss(config: Config) -> Callable[[losses.Tokens], losses.Terms]:
    if config.kind == "sft":
        return losses.nll
    return load_plug(config.loss, "loss", losses.LOSSES, takes=1)


class _Needs(NamedTuple):
    reference: bool  # log-probs under the reference model
    every_call: bool  # even those whose advantage is 0


def loss_needs(config: Config) -> _Needs:
    """Work is left out only for `losses.clipped`, where its settings show that the result is not used."""
    if config.kind == "sft":
        return _Needs(reference=False, every_call=True)
    loss: Any = load_loss(config)
    settings = {name: parameter.default for name, parameter in inspect.signature(loss).parameters.items()}
    known = loss.func is losses.clipped and settings.keys() == {
        "tokens",
        "clip_low",
        "clip_high",
        "kl",
        "entropy",
    }
    reference = not known or settings["kl"] or (config.critic and config.critic.kl)
    every_call = reference or settings["entropy"] or config.critic
    return _Needs(bool(reference), bool(every_call))


def _check_reference(config: Config, reference: ChatFormat, policy: ChatFormat) -> None:
    """It reads the policy's ids, so they must mean the same."""
    if reference.vocabulary != policy.vocabulary:
        name = config.reference
        raise UserError(f"the reference {name} has another tokenizer; choose one of the policy's family")


class LocalModel:
    """A model in this process: an unsharded copy in the compute dtype, with a sampler of its own."""

    def __init__(self, name: str, config: Config, adapters: bool = False) -> None:
        self.path = loading.locate(name, config)
        self.config = config
        self.adapters = adapters
        self.engine, self.why = loading.choose_engine(self.path, config.engine)
        self.chat: ChatFormat = loading.load_chat(self.path, config)
        limit = getattr(loading.load_config(self.path).get_text_config(), "max_position_embeddings", None)
        self.context = min(config.budget.context, limit or config.budget.context)
        self.weights: Callable[[], Any] = contextlib.nullcontext  # entered around every use of `model`

    @functools.cached_property
    def model(self) -> Any:
        dtype = loading.compute_dtype(self.config)
        model = loading.load_model(self.path, self.engine, dtype)
        if self.adapters and self.config.lora:
            loading.add_adapters(model, self.config.lora, self.config)
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
        model.requires_grad_(False).to(distributed.pick_device(self.config.device))
        if self.engine == "hf":  # the tree sampler packs the weights instead
            cpu.lay_out_for_decoding(model)
        return model

    @functools.cached_property
    def sampler(self) -> TreeSampler | HFSampler:
        if self.engine == "tree":
            return TreeSampler(self.model, self.config.memory, self.config.cuda_graphs)
        return HFSampler(self.model, self.config.memory)

    def generate(self, requests: list[Request]) -> None:
        with self.weights():
            self.sampler.generate(requests)

    def clear(self) -> None:
        if "sampler" in vars(self):
            self.sampler.clear()


@dataclass
class Query:
    text: str
    k: int
    passages: list[Passage] = field(default_factory=list)


class Runtime:
    def __init__(self, config: Config, training: bool = False) -> None:
        self.config = config
        self.training = training
        self.harness = load_plug(config.harness, "harness", harness.HARNESSES, takes=2)
        self.reward = load_plug(config.reward, "reward", REWARDS, takes=3)
        self.tools = {
            name: [load_plug(tool, f"roles.{name}.tools", {}, takes=0) for tool in role.tools]
            for name, role in config.roles.items()
        }
        labels = config.capo.labels
        self.relabel = load_plug(labels, "capo.labels", {}, takes=3) if labels else None
        self.outages = Outages(config.max_void_rate)
        self._frozen: dict[str, LocalModel] = {}

    def role(self, name: str) -> Role:
        if name not in self.config.roles:
            raise UserError(f"nobody serves role {name!r}; set roles.{name} to policy, frozen or an endpoint")
        return self.config.roles[name]

    @functools.cached_property
    def policy(self) -> LocalModel:
        return LocalModel(self.config.model, self.config, adapters=self.training)

    @property
    def has_policy(self) -> bool:
        """An evaluation served wholly by endpoints never loads one."""
        return "policy" in vars(self)

    def frozen(self, name: str | None = None) -> LocalModel:
        """By default the stage's starting weights."""
        name = name or self.config.model
        if name not in self._frozen:
            frozen = self._frozen[name] = LocalModel(name, self.config)
            if name == self.config.model and (self.config.lora or not self.training):  # no second copy
                frozen.model = self.policy.model
                frozen.weights = functools.partial(loading.without_adapters, frozen.model)
        return self._frozen[name]

    def reference(self) -> LocalModel:
        """The model behind a loss's `ref_logprob`."""
        model = self.frozen(self.config.reference)
        if self.config.reference:
            _check_reference(self.config, model.chat, self.policy.chat)
        return model

    @functools.cached_property
    def retriever(self) -> Retriever:
        data = self.config.data
        return open_retriever(self.config.retriever, data.model_copy(update={"corpus": corpus_of(data)}))

    def search(self, queries: list[Query]) -> None:
        """One request for each k, since a reranker's first hits change when it is asked for more."""
        for k in sorted({query.k for query in queries}):
            asking = [query for query in queries if query.k == k]
            texts = list(dict.fromkeys(query.text for query in asking))  # a group often asks the same thing
            hits = dict(zip(texts, self.retriever.search(texts, k)))
            for query in asking:
                query.passages = hits[query.text][:k]

    def clear_caches(self) -> None:
        for model in [*self._frozen.values(), *([self.policy] if self.has_policy else [])]:
            model.clear()
