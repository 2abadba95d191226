"""The policy as it was at the start, without a second copy of its base."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model import hub
from burnish.model.adapters.tensors import fill, untouched_rows


def starting_point(
    wrapped: Any, start: str | None, device: torch.device, dtype: torch.dtype
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context in which the model is the base, or the base with the adapter `start`.

    `device` and `dtype` are those of the trained weights while they are used.
    """
    frozen = _frozen_weights(wrapped, start, device, dtype) if start else []

    @contextlib.contextmanager
    def as_at_start() -> Iterator[None]:
        with torch.no_grad(), _shadowing(frozen) if start else wrapped.disable_adapter():
            yield

    return as_at_start


@torch.no_grad()
def _frozen_weights(
    wrapped: Any, start: str, device: torch.device, dtype: torch.dtype
) -> list[tuple[nn.Module, str, Tensor]]:
    """Each trained weight's layer and name, and its value in `start`.

    A second adapter in peft would share the trained biases, and PiSSA would change the base again.
    """
    now = {each: each.clone() for each in wrapped.parameters() if each.requires_grad}
    fill(wrapped, start, untouched_rows(wrapped) | hub.load_adapter_tensors(start))
    then = {each: each.to(device, dtype, copy=True) for each in now}
    for each, value in now.items():
        each.copy_(value)
    return [
        (layer, name, then[each])
        for layer in wrapped.modules()
        for name, each in layer.named_parameters(recurse=False)
        if each in then
    ]


@contextlib.contextmanager
def _shadowing(frozen: list[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """An attribute hides the parameter of its name, even while FSDP exchanges that for a gathered one."""
    for layer, name, value in frozen:
        vars(layer)[name] = value
    try:
        yield
    finally:
        for layer, name, _ in frozen:
            del vars(layer)[name]
