"""Checks a differentiable piece on its device against a plain twin, in float64 on the CPU."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from burnish.model.kernel import pieces

Function = Callable[..., Tensor | Sequence[Tensor]]


class Draws:
    """Seeded inputs on the CPU. The run's own generators are left as they were."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype, scale: float | Tensor = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return (values * scale).to(dtype)


def require_twins(
    fast: Function,
    plain: Function,
    device: torch.device,
    trained: Mapping[str, Tensor],
    fixed: Sequence[Tensor] = (),
    tolerance: float | None = None,
) -> None:
    """Both take `trained` and then `fixed`. Their results must agree, and their gradients for `trained`."""
    ours = [each.to(device, copy=True).requires_grad_() for each in trained.values()]
    exact = [each.double().requires_grad_() for each in trained.values()]
    results = _several(fast(*ours, *(each.to(device) for each in fixed)))
    expected = _several(plain(*exact, *(each.double() for each in fixed)))
    for result, wanted in zip(results, expected, strict=True):
        pieces.require_close(result, wanted, "result", tolerance)
    # With the inputs' seed, a gradient might lie along one of them, and a norm's would then vanish.
    draws = Draws(seed=1)
    seeds = [draws.normal(*each.shape, dtype=each.dtype) for each in results]
    grads = torch.autograd.grad(results, ours, [each.to(device) for each in seeds])
    expected = torch.autograd.grad(expected, exact, [each.double() for each in seeds])
    for name, grad, wanted in zip(trained, grads, expected, strict=True):
        pieces.require_close(grad, wanted, f"gradient for the {name}", tolerance)


def _several(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results
