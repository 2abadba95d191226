"""Turns rewards into advantages. Who gets the credit is decided here, apart from any loss."""

import math
import statistics
from collections.abc import Sequence

from burnish.groups import Group, completions_of

# Keeps a nearly flat group's advantages small, at the value that TRL uses.
SPREAD_FLOOR = 1e-4


def all_equal(rewards: Sequence[float]) -> bool:
    """Equal up to float32 rounding, which dividing by the spread would blow up into a signal."""
    return math.isclose(min(rewards, default=0), max(rewards, default=0), rel_tol=2.5e-7, abs_tol=1e-9)


def rewards_of(groups: list[Group]) -> list[float]:
    return [each.reward for each in completions_of(groups) if each.reward is not None]


def centred(rewards: Sequence[float]) -> list[float]:
    if all_equal(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def assign_group_advantages(groups: list[Group], scale: str) -> None:
    """Reward minus the group's mean, over the spread of the `group`, of the `batch`, or `none`."""
    batch_spread = _spread(rewards_of(groups))
    for group in groups:
        rewards = rewards_of([group])
        divisor = {"group": _spread(rewards), "batch": batch_spread, "none": 1.0}[scale]
        for completion, advantage in zip(group.completions, centred(rewards), strict=True):
            completion["advantage"] = advantage / divisor


def _spread(rewards: Sequence[float]) -> float:
    return (statistics.stdev(rewards) if len(rewards) > 1 else 0.0) + SPREAD_FLOOR
