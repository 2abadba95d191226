"""Sampling completions from the weights that are being trained."""

from burnish.rollout.draft import Request, Sampling
from burnish.rollout.engine import Engine

__all__ = ["Engine", "Request", "Sampling"]
