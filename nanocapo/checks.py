"""What a user's function returned, checked before it can become a wrong number."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nanocapo.errors import UserError
from nanocapo.records import Episode, Reply


def checked_answer(result: Any, name: str) -> str:
    if isinstance(result, Reply):
        raise UserError(f"harness {name} returned a Reply; return its .text")
    return "" if result is None else str(result)


def checked_loss(result: Any, logprob: torch.Tensor, name: str) -> tuple[torch.Tensor, dict[str, Any]]:
    if isinstance(result, torch.Tensor):
        raise UserError(f"loss {name} must return its terms and a dict of metrics, which may be empty")
    terms, metrics = result
    if terms.shape != logprob.shape:
        raise UserError(f"loss {name} must return one term a token; do not reduce them")
    return terms, metrics


def checked_reward(result: Any, name: str) -> dict[str, float]:
    """Numbers by name, with a `total`. A bare number is the total."""
    parts = result if isinstance(result, dict) else {"total": result}
    try:
        numbers = {part: float(value) for part, value in parts.items()}
        if math.isfinite(numbers["total"]):
            return numbers
    except (TypeError, ValueError, KeyError):
        pass
    raise UserError(f"reward {name} returned {parts}; return numbers by name, with a finite total")


def checked_advantages(result: Any, group: Sequence[Episode]) -> list[Any]:
    """For each episode a number, or for each a list with a number for each of its trained calls."""
    calls = [len(episode.trained_calls) for episode in group]
    try:
        rows = [torch.as_tensor(row, dtype=torch.float64) for row in result]
    except (TypeError, ValueError):
        rows = []
    shapes = [row.shape for row in rows]
    if shapes not in ([()] * len(group), [(count,) for count in calls]):
        raise UserError(
            f"the advantage function must return {len(group)} numbers, one an episode, "
            f"or as many lists with one a trained call (here {calls})"
        )
    if not all(row.isfinite().all() for row in rows):
        raise UserError(
            "the advantage function returned NaN or inf; give 0 where a group's rewards are equal"
        )
    return [row.tolist() for row in rows]


def checked_routes(result: Any, tokens: int, routes: Sequence[str]) -> list[int]:
    labels = list(result)
    if len(labels) != tokens or not set(labels) <= set(range(len(routes))):
        raise UserError(f"capo.labels must give each token the number of one of capo.routes, {list(routes)}")
    return [int(label) for label in labels]
