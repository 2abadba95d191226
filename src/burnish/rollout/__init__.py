"""Sampling completions from the weights that are being trained."""

from burnish.rollout.draft import Draft, Request, Sampling
from burnish.rollout.engine import Engine
from burnish.rollout.rollout import Rollout
from burnish.rollout.scheduler import Usage

__all__ = ["Draft", "Engine", "Request", "Rollout", "Sampling", "Usage"]
