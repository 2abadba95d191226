"""Trains a plain stack of Llama's layers in int16, with a backward pass that is written out.

Autograd would keep every product's input in float32. This keeps half as much or less, so a pass can take more
tokens, and it has less Python to run between two products. Any other model runs its own code.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from burnish.model import family
from burnish.model.kernel import cpu, int16, spans_of
from burnish.model.recompute import layers_run_again
from burnish.model.replay import Replay
from burnish.model.stack.layer import Passage, through
from burnish.model.stack.parts import Parts, is_bare, is_plain
from burnish.model.tree import Tree

__all__ = ["is_bare", "is_plain", "matrices", "states", "takes"]


def takes(body: Any) -> bool:
    """Whether the next pass over a plain body may go here."""
    return torch.is_grad_enabled() and int16.is_on() and cpu.is_usable() and is_bare(body)


def matrices(body: Any) -> list[Tensor]:
    """The weights whose gradient can start as a product. That of the embeddings is a tied head's."""
    weights = [each.weight for layer in body.layers for each in Parts.of(layer, None).linear]
    return [*weights, *filter(lambda each: each.requires_grad, body.embed_tokens.parameters())]


def states(body: Any, tree: Tree, replay: Replay | None, budget: float) -> Tensor:
    """What the body puts out for each of the tree's tokens: [tokens, features]."""
    layers = list(map(Parts.of, body.layers, family.layer_windows(body.config)))
    ids, positions = torch.tensor([tree.ids, tree.positions], device="cpu")
    x = body.embed_tokens(ids)
    cos, sin = (each[0].contiguous() for each in body.rotary_emb(x[None], positions[None]))
    weights = (each.weight for layer in layers for each in layer.linear)
    passage = Passage(cos, sin, spans_of(tree.parents()), replay.found(tree, weights) if replay else None)
    twice = layers_run_again(len(layers), len(ids), budget)
    for layer in layers[:twice]:
        x = checkpoint(partial(through, layer, passage), x, use_reentrant=False)
    for layer in layers[twice:]:
        x = through(layer, passage, x)
    return body.norm(x)
