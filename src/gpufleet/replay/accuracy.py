"""How good the estimates were, judged on forecasts made before each job was first scheduled."""

from typing import Any

import numpy as np

QUANTILES = (0.1, 0.5, 0.9)

Guess = tuple[float, ...]
"""A job's true duration, and then its forecast at each of `QUANTILES`."""


def accuracy_of(guesses: list[Guess]) -> dict[str, Any] | None:
    if not guesses:
        return None
    true, low, median, high = np.maximum(np.array(guesses), 1.0).T
    factor = np.maximum(true / median, median / true)
    return {
        "jobs": len(guesses),
        "median_factor": float(np.median(factor)),
        "within_factor_2": float(np.mean(factor <= 2)),
        "inside_80_percent_interval": float(np.mean((low <= true) & (true <= high))),
    }
