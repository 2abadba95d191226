"""The gated delta rule's decoding step, which updates each state in place and makes no copy of it."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.model.kernel import cpu

NAME = "torch_recurrent_gated_delta_rule"
_PLAIN = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def stand_in(layer_class: type, may_overwrite: Callable[[], bool]) -> None:
    """For the function that such layers call, if they have it and both agree on a probe.

    transformers finds it by its name in the layer's module, so every other call is passed on as it is.
    """
    home = sys.modules[layer_class.__module__]
    stock = getattr(home, NAME, None)
    if stock is None or stock.__module__ == __name__ or not _agrees(stock):
        return

    def step(*given: Tensor, **options: Any) -> Any:
        tensors = [*given, *(options.get(name) for name in ("g", "beta", "initial_state"))]
        is_plain = len(given) == 3 and all(options.get(name) for name in _PLAIN)
        if may_overwrite() and is_plain and not torch.is_grad_enabled() and _takes(*tensors):
            return _step(*tensors)
        return stock(*given, **options)

    setattr(home, NAME, step)


def _takes(*tensors: Any) -> bool:
    query, key, value, decay, beta, state = tensors
    if state is None or not cpu.takes(state, *tensors[:-1]) or not state.is_contiguous():
        return False
    rows, heads, key_size, value_size = state.shape
    return (
        query.shape == key.shape == (rows, 1, key.shape[2], key_size)
        and heads % key.shape[2] == 0
        and value.shape == (rows, 1, heads, value_size)
        and decay.shape == beta.shape == (rows, 1, heads)
    )


def _step(*tensors: Any) -> tuple[Tensor, Tensor]:
    """The state is overwritten."""
    *inputs, state = (each.contiguous() for each in tensors)
    out = torch.empty_like(inputs[2])
    rows, heads, key_size, value_size = state.shape
    sizes = (rows * heads, heads // inputs[1].shape[2], key_size, value_size)
    cpu.call(cpu.native.step_delta_rule, sizes, *inputs, state, out)
    return out, state


@torch.no_grad()
def _agrees(stock: Callable[..., Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 1, 2, 8), (2, 1, 2, 8), (2, 1, 2, 16), (2, 1, 2), (2, 1, 2), (2, 2, 8, 16)]
    tensors = [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
    *given, decay, beta, state = tensors
    with contextlib.suppress(Exception):  # It may be a GPU's kernel.
        expected = stock(*given, g=decay, beta=beta, initial_state=state.clone(), **_PLAIN)
        pairs = zip(_step(*tensors), expected, strict=True) if _takes(*tensors) else ()
        return bool(pairs) and all(torch.allclose(ours, plain, atol=1e-4) for ours, plain in pairs)
    return False
