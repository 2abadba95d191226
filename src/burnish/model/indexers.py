"""Makes sparse attention pick the same keys in sampling and in training.

An indexer scores keys through a ReLU, so many can tie at zero. `topk` breaks ties by the length of the row,
which differs between a decoding step and a padded batch. Here the earlier key always wins.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from burnish.model.family import indexers_of


def break_ties_by_place(body: nn.Module) -> None:
    for indexer in indexers_of(body):
        if type(indexer).__module__ != __name__:
            indexer.__class__ = _stable_class(indexer.__class__)


class _StableTopk(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_topk if func in (torch.topk, Tensor.topk) else func)(*args, **(kwargs or {}))


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


@functools.cache
def _stable_class(stock: Any) -> type:
    def forward(self: Any, *given: Any, **options: Any) -> Any:
        with _StableTopk():
            return stock.forward(self, *given, **options)

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": __name__})
