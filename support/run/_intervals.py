"""How sure a difference between two arms is, when both the questions and the seeds are samples."""

from typing import Any

import numpy as np
from scipy.special import stdtrit as t_quantile

_POWER = 0.8


def over_seeds_and_questions(differences: np.ndarray) -> dict[str, Any]:
    """The mean of paired differences [S seeds, Q questions], its 95% interval, and the least one could see.

    Seeds and questions are crossed random effects. With the mean squares of a two-way ANOVA,

        Var(mean) = (MS_question + max(MS_seed - MS_residual, 0)) / (S Q)

    and the t quantile has Satterthwaite's degrees of freedom. `detectable` is the true difference whose
    interval would be clear of 0 four times in five. One seed says nothing about seeds: its term is 0.
    """
    seeds, questions = differences.shape
    mean = float(differences.mean())
    if questions < 2:
        return {"difference": mean, "interval": None, "detectable": None}
    by_seed = differences.mean(1) - mean
    by_question = differences.mean(0) - mean
    question_term = seeds * (by_question**2).sum() / (questions - 1)
    seed_term = 0.0
    if seeds > 1:
        residuals = differences - mean - by_seed[:, None] - by_question
        residual_square = (residuals**2).sum() / ((seeds - 1) * (questions - 1))
        seed_square = questions * (by_seed**2).sum() / (seeds - 1)
        seed_term = max(seed_square - residual_square, 0.0)

    total = question_term + seed_term
    if total < 1e-18:  # every pair differs alike, so there is no spread to judge by
        return {"difference": mean, "interval": None, "detectable": None}
    freedom = total**2 / (question_term**2 / (questions - 1) + seed_term**2 / max(seeds - 1, 1))
    error = np.sqrt(total / (seeds * questions))
    reach = float(t_quantile(freedom, 0.975) * error)
    detectable = reach + float(t_quantile(freedom, _POWER) * error)
    return {"difference": mean, "interval": [mean - reach, mean + reach], "detectable": detectable}
