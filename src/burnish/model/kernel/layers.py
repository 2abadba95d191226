"""Routes a model's layers through the kernel."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import pytorch_utils

from burnish.model.family import blocks_of
from burnish.model.kernel import cpu
from burnish.model.kernel.accumulation import gradient_so_far, has_gradient
from burnish.model.kernel.products import linear
from burnish.model.kernel.stand_ins import fuse, fuse_adapter, is_stand_in


# These keep their parents' names, which libraries match on and a printed model shows.
class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Conv1D(pytorch_utils.Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        # A sparse gradient adds only its own rows to the one so far, which stays dense.
        self.sparse = self.weight.is_cpu and has_gradient(self.weight)
        rows = nn.Embedding.forward(self, input)
        if self.sparse and rows.requires_grad:
            rows.register_hook(partial(_fill_if_blank, self.weight))
        return rows


def _fill_if_blank(weight: Tensor, _: Tensor) -> None:
    """A head that is tied to the embeddings has written their gradient by now. Nothing else has."""
    gradient_so_far(weight)


class CompactLinear(nn.Linear):
    """A frozen layer whose weight is stored in bfloat16, and widened for each product."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight.float(), self.bias)


# Models read the weight of some other layers, or cast their input to its type.
_ONLY_CALLED = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def compact(module: nn.Module) -> None:
    """Halves the frozen weights that bfloat16 holds exactly, as with most published models."""
    parents = filter(is_stand_in, module.modules() if cpu.is_usable() else ())
    for layer in (getattr(parent, name, None) for parent in parents for name in _ONLY_CALLED):
        if type(layer) is Linear and not layer.weight.requires_grad and layer.weight.dtype == torch.float32:
            narrow = layer.weight.bfloat16()
            if torch.equal(narrow.float(), layer.weight):
                layer.weight = nn.Parameter(narrow, requires_grad=False)
                layer.__class__ = CompactLinear  # type: ignore[assignment]


_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Embedding: Embedding,
    nn.Linear: Linear,
    pytorch_utils.Conv1D: Conv1D,
}


def accelerate(module: nn.Module) -> None:
    """Makes each layer under `module` that the kernel knows call it, unless it has its own forward."""
    blocks = blocks_of(module)
    in_blocks = {layer for block in blocks for layer in block.modules()}
    for layer in module.modules():
        fuse(layer, layer in in_blocks)
        fuse_adapter(layer)
        for stock, replacement in _REPLACEMENTS.items():
            if type(layer).forward is not stock.forward or "forward" in vars(layer):
                continue
            if type(layer) is stock:
                # Unlike a forward bound to the layer, this makes no cycle to delay freeing the weights.
                layer.__class__ = replacement
            else:
                layer.forward = partial(replacement.forward, layer)
