"""What the multi-hop searcher has to beat: one search, and the best fixed rule in its own harness."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanocapo.config import Config, Plug
from nanocapo.data import Splits
from nanocapo.eval import evaluate
from nanocapo.methods import multihop
from nanocapo.records import Passage, Task
from nanocapo.retriever import Retriever
from nanocapo.runtime import Runtime
from nanocapo.storage import digest, read_json, write_json

RULE_QUESTIONS = 800  # training questions on which the best rule is chosen
ONE_SHOT, RULE = "one-shot search", "best fixed rule"

Plan = tuple[str, ...]  # a rule for each turn


class CachedSearch:
    """Most plans ask what an earlier one did."""

    def __init__(self, retriever: Retriever) -> None:
        self.identity = retriever.identity
        self._hits = functools.cache(lambda query, k: retriever.search([query], k)[0])

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        return [self._hits(query, k) for query in queries]


def with_harness(config: Config, name: str, **settings: Any) -> Runtime:
    harness = Plug(name=f"multihop.py:{name}", **settings)
    return Runtime(config.model_copy(update={"harness": harness}))


def harness_settings(config: Config, *keys: str) -> dict[str, Any]:
    settings = config.harness.model_extra or {}
    return {key: settings[key] for key in keys if key in settings}


def with_rules(config: Config, rules: Sequence[str]) -> Runtime:
    """A rule sees as much of each passage as the policy does."""
    settings = harness_settings(config, "view", "later_view", "head_start")
    return with_harness(config, "searcher", rules=rules, turns=len(rules), **settings)


def with_one_search(config: Config) -> Runtime:
    """It fetches as many passages as the policy does."""
    return with_harness(config, "one_shot", **harness_settings(config, "turns", "head_start"))


def best_plan(rules: Sequence[str], turns: int, recall: Callable[[Plan], float]) -> Plan:
    """A beam search over the turns. It keeps as many plans as there are rules, so two turns try all."""
    beam: list[Plan] = [()]
    for turn in range(turns):
        plans = [(*plan, rule) for plan in beam for rule in rules]
        progress = tqdm(plans, f"rules for turn {turn + 1}", leave=False, disable=None)
        recalls = {plan: recall(plan) for plan in progress}
        beam = sorted(plans, key=recalls.__getitem__, reverse=True)[: len(rules)]
    return beam[0]


def best_rules(config: Config, tasks: list[Task], turns: int, folder: Path) -> list[str]:
    """Each plan's recall is kept in `folder`, so that a stopped search goes on."""
    tasks = random.Random(0).sample(tasks, min(len(tasks), RULE_QUESTIONS))
    retriever = CachedSearch(Runtime(config).retriever)
    setting = config.model_dump(include={"data", "retriever", "harness"})
    file = folder / f"rules-{digest(setting, retriever.identity, tasks)[:8]}.json"
    recalls = read_json(file)["recall"] if file.exists() else {}

    def recall(plan: Plan) -> float:
        name = " ".join(plan)
        if name not in recalls:
            runtime = with_rules(config, plan)
            runtime.retriever = retriever
            recalls[name] = evaluate(runtime, tasks)["retrieval_recall"]
            write_json(file, {"recall": recalls})
        return recalls[name]

    return list(best_plan(list(multihop.RULES), turns, recall))


def score_baselines(config: Config, data: Splits, folder: Path) -> tuple[dict[str, Path], list[str]]:
    turns = (config.harness.model_extra or {}).get("turns", 2)
    rules = best_rules(config, data.train, turns, folder)
    evaluate(with_one_search(config), data.test, folder / "one-shot")
    evaluate(with_rules(config, rules), data.test, folder / "rule")
    return {ONE_SHOT: folder / "one-shot", RULE: folder / "rule"}, rules
