"""Activation checkpointing, for as many layers as it takes to keep a long pass within the token budget."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from burnish.model.family import blocks_of
from burnish.model.kernel import Projecting


def layers_run_again(layers: int, tokens: int, budget: float) -> int:
    return math.ceil(layers * (1 - budget / tokens)) if tokens > budget else 0


@contextlib.contextmanager
def recomputing(body: nn.Module, tokens: int, budget: float) -> Iterator[None]:
    """Have the first layers keep only their input, and run again in the backward pass.

    Adapted experts always do, since peft builds a copy of their weights that the backward pass would keep.
    """
    chosen: list[nn.Module] = []
    if torch.is_grad_enabled():
        layers = blocks_of(body)
        count = layers_run_again(len(layers), tokens, budget)
        chosen = [layer for layer in layers[:count] if "forward" not in vars(layer)]
        # A layer runs again after this context has ended, and must then do just what it did at first.
        inside = {part for layer in chosen for part in layer.modules()}
        chosen += [each for each in _adapted_experts(body) if each not in inside]
    for layer in chosen:
        # transformers' own switch works only in training mode, which would also turn dropout on.
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=_twice_alike)
    try:
        yield
    finally:
        for layer in chosen:
            del layer.forward


def _twice_alike() -> tuple[contextlib.nullcontext[None], Projecting]:
    """Replayed products round otherwise than fresh ones, which could turn a router's choice."""
    return contextlib.nullcontext(), Projecting.as_now()


def _adapted_experts(body: nn.Module) -> list[nn.Module]:
    """peft nests one wrapper for each weight, and only the outermost applies them all."""
    return [
        layer
        for name, layer in body.named_modules()
        if type(layer).__name__ == "ParamWrapper" and not name.endswith(".base_layer")
    ]
