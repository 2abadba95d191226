"""Cuts a step's completions into the batches of its updates."""

import numpy as np

from burnish.groups import Group, completions_of


def minibatches_of(groups: list[Group], parts: int, order: np.random.Generator) -> list[list[Group]]:
    """Minibatches of equal size. Groups are shuffled whole, so that most still share their prompt."""
    if parts == 1:
        return [groups]
    shuffled, total = [groups[index] for index in order.permutation(len(groups))], len(completions_of(groups))
    minibatches: list[list[Group]] = [[] for _ in range(parts)]
    seen = 0
    for group in shuffled:
        places = [(seen + index) * parts // total for index in range(len(group.completions))]
        for part in dict.fromkeys(places):
            kept = [each for each, place in zip(group.completions, places, strict=True) if place == part]
            minibatches[part].append(group.keeping(kept))
        seen += len(places)
    return minibatches
