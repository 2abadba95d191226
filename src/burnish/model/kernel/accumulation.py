"""A backward pass that adds products straight into `.grad`, sparing a copy of the model a micro-batch."""

from contextvars import ContextVar

from torch import Tensor

# On a CPU, the backward pass runs on the thread that asks for it.
_accumulating = ContextVar("accumulating", default=False)


def backward(loss: Tensor) -> None:
    """`loss.backward()`, except that hooks on a weight that has a gradient already may not be called."""
    token = _accumulating.set(True)
    try:
        loss.backward()
    finally:
        _accumulating.reset(token)


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """Where to add the weight's gradient, instead of returning it to autograd."""
    return weight.grad if _accumulating.get() and weight.is_leaf else None
