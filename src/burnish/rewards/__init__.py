"""Rewards: from specs and functions to one score for each completion."""

from burnish.rewards.samples import Sample, Scores
from burnish.rewards.scoring import Rewards

__all__ = ["Rewards", "Sample", "Scores"]
