"""A backward pass that adds products straight into `.grad`, sparing a copy of the model a micro-batch."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

# On a CPU, the backward pass runs on the thread that asks for it.
_accumulating = ContextVar("accumulating", default=False)
_blanks: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("blanks", default=None)
"""By weight, memory that nothing has written. It becomes `.grad` only when something is about to."""


def backward(loss: Tensor) -> None:
    """`loss.backward()`, except that hooks on a weight that has a gradient already may not be called."""
    token = _accumulating.set(True)
    try:
        loss.backward()
    finally:
        _accumulating.reset(token)


@contextlib.contextmanager
def new_gradients(weights: Iterable[Tensor], overwritten: Iterable[Tensor]) -> Iterator[None]:
    """Around an update's backward passes. Those weights that are not `overwritten` start from zeros.

    On a CPU, gradients get their memory now. Made amid a backward pass, they would fragment the heap.
    """
    blanks = {weight: torch.empty_like(weight) for weight in overwritten}
    for weight in weights:
        if weight.is_cpu and weight not in blanks:
            weight.grad = torch.zeros_like(weight)
    token = _blanks.set(blanks)
    try:
        yield
    finally:
        _blanks.reset(token)


def has_gradient(weight: Tensor) -> bool:
    """Whether `gradient_so_far` will find one."""
    return weight.grad is not None or weight in (_blanks.get() or ())


def blank_gradient(weight: Tensor) -> Tensor | None:
    """The weight's `.grad`, if it had none until now. The caller must write all of it."""
    blank = (_blanks.get() or {}).pop(weight, None) if _accumulating.get() else None
    if blank is None or weight.grad is not None:
        return None
    weight.grad = blank
    return blank


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """Where to add the weight's gradient, instead of returning it to autograd."""
    if (blank := blank_gradient(weight)) is not None:
        return blank.zero_()
    return weight.grad if _accumulating.get() and weight.is_leaf else None
