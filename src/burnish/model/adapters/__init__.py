"""LoRA, through peft. Adapters go into the model's own layers, so the fast path and the kernel serve them."""

from burnish.model.adapters.loading import load_adapted, load_as_base, load_merged
from burnish.model.adapters.reference import starting_point
from burnish.model.adapters.shape import add_adapter
from burnish.model.adapters.tensors import own_state, save_adapter

__all__ = [
    "add_adapter",
    "load_adapted",
    "load_as_base",
    "load_merged",
    "own_state",
    "save_adapter",
    "starting_point",
]
