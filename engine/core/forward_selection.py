"""Selects a subset greedily, one candidate at a time."""

import math
from collections.abc import Callable, Sequence
from itertools import filterfalse


def select_forward(
    candidates: Sequence[str], max_count: int, evaluate: Callable[[list[str]], tuple[float, float]]
) -> list[str]:
    """Return at most `max_count` of `candidates`, in their order.

    `evaluate` returns the objective of a subset, and the margin by which it must exceed the best one so far. The margin
    also resolves near ties in favor of the earlier candidate.
    """
    selected: list[str] = []
    best_objective = -math.inf
    for _ in range(max_count):
        best_subset = selected
        for candidate in filterfalse(selected.__contains__, candidates):
            subset = [name for name in candidates if name in selected or name == candidate]
            objective, margin = evaluate(subset)
            if objective > best_objective + margin:
                best_subset, best_objective = subset, objective
        if best_subset is selected:
            break
        selected = best_subset
    return selected
