"""What the multi-hop searcher has to beat: one search, and the best fixed rule in its own harness."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

from tqdm import tqdm

from nanocapo.config import Config, Plug
from nanocapo.data import Splits
from nanocapo.eval import evaluate
from nanocapo.methods.multihop import Rule
from nanocapo.records import Passage
from nanocapo.retriever import Retriever
from nanocapo.runtime import Runtime

RULES = get_args(Rule)
RULE_QUESTIONS = 800  # training questions on which the best rule is chosen
ONE_SHOT = "one-shot search"
RULE = "best fixed rule"

Plan = tuple[str, ...]  # a rule for each turn


class CachedSearch:
    """Most plans ask what an earlier one did."""

    def __init__(self, retriever: Retriever) -> None:
        self.identity = retriever.identity
        self.hits = functools.cache(lambda query, k: retriever.search([query], k)[0])

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        return [self.hits(query, k) for query in queries]


def with_harness(config: Config, **settings: Any) -> Runtime:
    return Runtime(config.model_copy(update={"harness": Plug(**settings)}))


def with_rules(config: Config, rules: Sequence[str]) -> Runtime:
    """A rule sees as much of each passage as the policy does."""
    settings = config.harness.model_dump(include={"view", "later_view", "head_start"})
    return with_harness(config, name="multihop.py:searcher", rules=rules, turns=len(rules), **settings)


def with_one_search(config: Config) -> Runtime:
    """It fetches as many passages as the policy does."""
    settings = config.harness.model_dump(include={"turns", "head_start"})
    return with_harness(config, name="multihop.py:one_shot", **settings)


def best_plan(rules: Sequence[str], turns: int, recall: Callable[[Plan], float]) -> Plan:
    """A beam search over the turns. It keeps as many plans as there are rules, so two turns try all."""
    beam: list[Plan] = [()]
    for _ in range(turns):
        plans = [(*plan, rule) for plan in beam for rule in rules]
        recalls = {}
        for plan in tqdm(plans, "rules", leave=False, disable=None):
            recalls[plan] = recall(plan)
        plans.sort(key=recalls.__getitem__, reverse=True)
        beam = plans[: len(rules)]
    return beam[0]


def score_baselines(config: Config, data: Splits, folder: Path) -> tuple[dict[str, Path], Plan]:
    """Each baseline's evaluation on the test questions, and the plan that did best on training ones."""
    count = min(len(data.train), RULE_QUESTIONS)
    tasks = random.Random(0).sample(data.train, count)
    retriever = CachedSearch(Runtime(config).retriever)

    def recall(plan: Plan) -> float:
        runtime = with_rules(config, plan)
        runtime.retriever = retriever
        return evaluate(runtime, tasks)["retrieval_recall"]

    plan = best_plan(RULES, getattr(config.harness, "turns", 2), recall)
    arms = {ONE_SHOT: folder / "one-shot", RULE: folder / "rule"}
    evaluate(with_one_search(config), data.test, arms[ONE_SHOT])
    evaluate(with_rules(config, plan), data.test, arms[RULE])
    return arms, plan
