"""Trains Llama's layers in int16 with a backward pass that is written out.

Autograd would keep every product's input in float32. This keeps half as much or less, so a pass can take more
tokens, and it has far less Python to run between two products. Any other model runs its own code.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.model import family
from burnish.model.kernel import cpu, int16, layers, spans_of
from burnish.model.recompute import run_again
from burnish.model.replay import Replay
from burnish.model.stack.layer import Passage, through
from burnish.model.tree import Tree

# Named, since no probe would show all that a look-alike may do, such as clip values or scale far positions.
BODIES = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}Model"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}


def is_plain(body: Any) -> bool:
    """Whether the model is of the kind, in sizes that the kernel takes. It need not have weights."""
    if f"{type(body).__module__}.{type(body).__name__}" not in BODIES:
        return False
    config, head_size = body.config, body.layers[0].self_attn.head_dim
    sizes = (config.hidden_size, config.intermediate_size, head_size)
    return config.hidden_act == "silu" and all(size % 16 == 0 for size in sizes)


def takes(body: Any) -> bool:
    """Whether this pass may go here: all layers train, and no part must be called, as an adapter must."""
    return (
        torch.is_grad_enabled()
        and int16.is_on()
        and cpu.is_usable()
        and is_plain(body)
        and not _is_altered(body)
        and not any(map(_is_altered, body.layers.modules()))
        and all(type(each) is layers.Linear for each in _linear_layers(body))
        and all(_is_trained_in_place(each) for each in body.layers.parameters())
    )


def states(body: Any, tree: Tree, replay: Replay | None, budget: float) -> Tensor:
    """What the body puts out for each of the tree's tokens: [tokens, features]."""
    ids, positions = torch.tensor([tree.ids, tree.positions], device="cpu")
    x = body.embed_tokens(ids)
    cos, sin = (each[0].contiguous() for each in body.rotary_emb(x[None], positions[None]))
    found = replay.found(tree, _linear_layers(body)) if replay else None
    passage = Passage(cos, sin, spans_of(tree.parents()), found)
    twice = run_again(list(body.layers), len(ids), budget)
    for layer, window in zip(body.layers, family.layer_windows(body.config), strict=True):
        run = partial(through, layer, passage, window)
        x = checkpoint(run, x, use_reentrant=False) if layer in twice else run(x)
    return body.norm(x)


def _linear_layers(body: Any) -> list[Any]:
    parts = (part for layer in body.layers for part in (layer.self_attn, layer.mlp))
    return [each for part in parts for name, each in part.named_children() if name.endswith("_proj")]


def _is_altered(module: nn.Module) -> bool:
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    return any(hooks) or "forward" in vars(module)


def _is_trained_in_place(weight: Tensor) -> bool:
    return weight.requires_grad and cpu.is_plain(weight) and weight.is_contiguous()
