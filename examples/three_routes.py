"""CAPO with a third route, for reasoning, and with another rule for choosing each route's units.

python train.py --config examples/three_routes.yaml
"""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nanocapo import capo
from nanocapo.config import Config
from nanocapo.records import ARGS, Call

REASONING = 2  # its place in capo.routes, after ARGS and ACTION


def labels(text: str, token_spans: Sequence[tuple[int, int]], routes: list[int]) -> list[int]:
    """What stands inside <think> moves from the args route to a route of its own."""
    thoughts = [match.span(1) for match in re.finditer(r"<think>(.*?)</think>", text, re.DOTALL)]
    relabelled = []
    for (start, _), route in zip(token_spans, routes):
        in_a_thought = any(first <= start < last for first, last in thoughts)
        relabelled.append(REASONING if in_a_thought and route == ARGS else route)
    return relabelled


def selectivity(model: Any, engine: str, calls: Sequence[Call], config: Config) -> Tensor:
    """[routes, layers, units]: a route's share of a unit's activity. One busy on all routes scores low."""
    activity = capo.unit_scores(model, engine, calls, config)
    return activity / activity.sum(0).clamp(min=1e-12)
