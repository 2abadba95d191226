"""Turns rewards into advantages. Who gets the credit is decided here, apart from any loss."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.groups import Completion, Group, all_equal, rewards_of

# Keeps a nearly flat group's advantages small, at the value that TRL uses.
SPREAD_FLOOR = 1e-4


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


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Each reward minus the mean of the others."""
    return [advantage * len(rewards) / max(len(rewards) - 1, 1) for advantage in centred(rewards)]


def generalised_advantages(rewards: Tensor, values: Tensor, gamma: float, decay: float) -> Tensor:
    """GAE (Schulman et al., 2016) for one completion, after which nothing more is earned."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards.tolist()), reversed(values.tolist()), strict=True):
        advantage = reward + gamma * next_value - value + gamma * decay * advantage
        advantages.append(advantage)
        next_value = value
    return torch.tensor(advantages[::-1], device="cpu")


def whiten(completions: list[Completion]) -> None:
    """Give the advantages of all the tokens mean 0 and variance 1."""
    if not completions:
        return
    advantages = torch.cat([each["advantage"] for each in completions]).double()
    variance = advantages.var(correction=min(len(advantages) - 1, 1))
    mean, spread = advantages.mean(), (variance + SPREAD_FLOOR**2).sqrt()
    for each in completions:
        each["advantage"] = ((each["advantage"].double() - mean) / spread).float()
