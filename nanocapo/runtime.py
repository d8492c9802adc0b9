"""Who serves each role in a stage: the policy, frozen models, endpoints, the retriever and the plug-ins.

Everything is loaded on first use, so a run pays only for what its harness asks.
"""

import contextlib
import functools
import inspect
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nanocapo import harness, losses, rewards
from nanocapo.batcher import BatchCache
from nanocapo.chat import ReplyText
from nanocapo.config import Config, Role
from nanocapo.data import corpus_of
from nanocapo.distributed import pick_device
from nanocapo.errors import ServiceError, UserError
from nanocapo.model import (
    add_adapters,
    choose_engine,
    compute_dtype,
    load_chat,
    load_config,
    load_model,
    locate,
    without_adapters,
)
from nanocapo.plugins import load_plug
from nanocapo.records import Episode, Passage
from nanocapo.retriever import Retriever, open_retriever
from nanocapo.sampler import HFSampler, Request, TreeSampler
from nanocapo.tree import Pack, token_logprobs


class LocalModel:
    """A model in this process: an unsharded copy in the compute dtype, with a sampler of its own."""

    def __init__(self, name: str, config: Config, adapters: bool = False) -> None:
        self.path = locate(name, config)
        self.config = config
        self.adapters = adapters
        self.engine, self.why = choose_engine(self.path, config.engine)
        self.chat = load_chat(self.path, config)
        limit = getattr(load_config(self.path).get_text_config(), "max_position_embeddings", None)
        self.context = min(config.budget.context, limit or config.budget.context)
        self.weights: Callable[[], Any] = contextlib.nullcontext  # entered around every use of `model`

    @functools.cached_property
    def model(self) -> Any:
        dtype = compute_dtype(self.config)
        model = load_model(self.path, self.engine, dtype)
        if self.adapters and self.config.lora:
            add_adapters(model, self.config)
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
        return model.requires_grad_(False).to(pick_device(self.config.device))

    @functools.cached_property
    def sampler(self) -> TreeSampler | HFSampler:
        if self.engine == "tree":
            return TreeSampler(self.model, self.config.memory, self.config.cuda_graphs)
        return HFSampler(self.model, self.config.memory)

    def generate(self, requests: list[Request]) -> None:
        with self.weights():
            self.sampler.generate(requests)

    def logprobs(self, pack: Pack) -> Tensor:
        with self.weights():
            return token_logprobs(self.model, pack, self.engine, self.config.loss_temperature)[0]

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
        self.reward = load_plug(config.reward, "reward", rewards.REWARDS, takes=3)
        self.tools = {
            name: [load_plug(tool, f"roles.{name}.tools", {}, takes=0) for tool in role.tools]
            for name, role in config.roles.items()
        }
        labels = config.capo.labels
        self.relabel = load_plug(labels, "capo.labels", {}, takes=3) if labels else None
        self.outages = Outages(config.max_void_rate)
        self.batch_caches: dict[Callable[..., Any], BatchCache] = {}  # of `env.batched`, by function
        self.frozen_models: dict[str, LocalModel] = {}  # those used so far, by name

    @functools.cached_property
    def advantage(self) -> Callable[..., Any]:
        return load_plug(self.config.advantage, "advantage", losses.ADVANTAGES, takes=1, offers=["episodes"])

    @functools.cached_property
    def loss(self) -> Any:
        if self.config.kind == "sft":
            return losses.nll
        return load_plug(self.config.loss, "loss", losses.LOSSES, takes=1, offers=["minibatch"])

    def _may_use(self, term: str) -> bool:
        """Only of `losses.clipped`, as shipped, can the settings show that a term of the loss is unused."""
        settings = inspect.signature(self.loss).parameters
        is_known = self.loss.func is losses.clipped and len(settings) == 6
        return not is_known or bool(settings[term].default)

    @property
    def needs_reference(self) -> bool:
        critic = self.config.critic
        return self.config.kind == "rl" and (self._may_use("kl") or bool(critic and critic.kl))

    @functools.cached_property
    def needs_every_call(self) -> bool:
        """Whether even the calls with no advantage have a gradient."""
        config = self.config
        return config.kind == "sft" or bool(config.critic) or self._may_use("kl") or self._may_use("entropy")

    def relabelled(self, reply: ReplyText, routes: list[int]) -> list[int]:
        """Each token's route, after a user's `capo.labels` if there is one."""
        if self.relabel:
            routes = list(map(int, self.relabel(reply.text, reply.spans, routes)))
            if len(routes) != len(reply.ids) or not set(routes) <= set(range(len(self.config.capo.routes))):
                raise UserError("capo.labels must give each token the number of one of capo.routes")
        return routes

    def role(self, name: str) -> Role:
        if name not in self.config.roles:
            raise UserError(f"nobody serves role {name!r}; set roles.{name} to policy, frozen or an endpoint")
        return self.config.roles[name]

    @functools.cached_property
    def policy(self) -> LocalModel:
        return LocalModel(self.config.model, self.config, adapters=self.training)

    def frozen(self, name: str | None = None) -> LocalModel:
        """By default the stage's starting weights."""
        name = name or self.config.model
        if name not in self.frozen_models:
            frozen = self.frozen_models[name] = LocalModel(name, self.config)
            if name == self.config.model and (self.config.lora or not self.training):  # no second copy
                frozen.model = self.policy.model
                frozen.weights = functools.partial(without_adapters, frozen.model)
        return self.frozen_models[name]

    @property
    def reference(self) -> LocalModel:
        """The model behind a loss's `ref_logprob`. It reads the policy's ids, so they must mean the same."""
        name = self.config.reference
        if name and self.frozen(name).chat.vocabulary != self.policy.chat.vocabulary:
            raise UserError(f"the reference {name} has another tokenizer; choose one of the policy's family")
        return self.frozen(name)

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
        self.batch_caches.clear()  # a result may depend on its batch, and a resumed run must get the same
        for model in self.frozen_models.values():
            model.clear()
        if "policy" in vars(self):  # an evaluation served wholly by endpoints never loads one
            self.policy.clear()


# Outages. When a service is down, the episodes that survive are those that did not need it: not a fair
# sample. So losses are counted among the episodes that used each service, as well as among all of them.

WINDOW = 64  # recent episodes that a rate is taken over, unless one rollout has more
FEWEST = 8  # episodes that can show an outage
PATIENCE = 3  # rollouts in a row that may lose too many


def _errors_by_service(episodes: Sequence[Episode]) -> dict[str, list[str]]:
    """An entry an episode, empty unless it was void. All episodes are listed under ""."""
    errors = defaultdict(list)
    for episode in episodes:
        for service in ["", *episode.services]:
            errors[service].append(episode.error)
    return errors


def _too_many(errors: Sequence[str], limit: float) -> bool:
    return sum(map(bool, errors)) > limit * len(errors)


def lost_too_many(episodes: Sequence[Episode], limit: float) -> bool:
    return any(_too_many(errors, limit) for errors in _errors_by_service(episodes).values())


class Outages:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.recent: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self.bad_rollouts = Counter[str]()
        self.retried: set[str] = set()  # tasks that were lost before: they may fail with every service up

    def check(self, episodes: Sequence[Episode]) -> None:
        """Stop the run if a service seems to be down."""
        first_tries = [episode for episode in episodes if episode.task_id not in self.retried]
        for service, errors in _errors_by_service(first_tries).items():
            self.recent[service].extend(errors)
            if not _too_many(errors, self.limit):
                self.bad_rollouts[service] = 0
                continue
            self.bad_rollouts[service] += 1
            recent = max(list(self.recent[service]), errors, key=len)
            down = len(recent) >= FEWEST and _too_many(recent, self.limit)
            if down or self.bad_rollouts[service] >= PATIENCE:
                counted = recent if down else errors
                lost = [error for error in counted if error]
                among = f"episodes that used the {service}" if service else "episodes"
                raise ServiceError(
                    f"{len(lost)} of the last {len(counted)} {among} were lost ({lost[-1]}); "
                    "fix that, then resume"
                )
