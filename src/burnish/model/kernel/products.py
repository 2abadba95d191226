"""`matmul` and `linear`. The C code trusts its arguments, so whatever it cannot take goes to torch."""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from burnish.errors import InputError
from burnish.model.kernel import cpu, int16
from burnish.model.kernel.accumulation import gradient_so_far

Projection = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_projection: ContextVar[Projection | None] = ContextVar("projection", default=None)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None, *, adds: bool = True) -> Tensor:
    """`a @ b` for two matrices, outside autograd. It `adds` to `out`, or else overwrites it.

    Transposed views cost no copy.
    """
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise InputError(f"Cannot multiply {list(a.shape)} by {list(b.shape)}: give [m, k] and [k, n].")
    rows, columns = a.shape[0], b.shape[1]
    if out is not None and out.shape != (rows, columns):
        raise InputError(f"Cannot add the product to {list(out.shape)}: give out as [{rows}, {columns}].")
    takes = (
        cpu.is_usable() and _is_operand(a) and _is_operand(b) and (out is None or _is_accumulator(out, a, b))
    )
    return multiply(a, b, out, adds=adds) if takes else _torch_matmul(a, b, out, adds)


def multiply(a: Tensor, b: Tensor, out: Tensor | None = None, *, adds: bool = True) -> Tensor:
    """`matmul`, for a caller that knows that the kernel can read its tensors."""
    (rows, depth), columns = a.shape, b.shape[1]
    in_int16 = rows >= int16.FEWEST_ROWS and int16.takes(columns, depth)
    if not in_int16 and rows > cpu.max_rows:
        return _torch_matmul(a, b, out, adds)
    c, adds = (a.new_empty(rows, columns), False) if out is None else (out, adds)
    gemm = partial(cpu.native.gemm_int16, int16.by_winograd, 0) if in_int16 else cpu.native.gemm
    cpu.run(gemm, *_arguments(a, b, c, adds))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return c


def multiply_each(products: Sequence[tuple[Tensor, Tensor, bool]], b: Tensor) -> None:
    """`multiply` for up to three of `(a, out, adds)`. In int16, it rounds `b` once for all."""
    if not (int16.takes(*b.shape) and all(a.shape[0] >= int16.FEWEST_ROWS for a, _, _ in products)):
        for a, out, adds in products:
            multiply(a, b, out, adds=adds)
        return
    arguments = [each for a, out, adds in products for each in _arguments(a, b, out, adds)]
    cpu.run(cpu.native.gemm_stacked, int16.by_winograd, *arguments)
    torch.autograd.graph.increment_version([out for _, out, _ in products])


def _arguments(a: Tensor, b: Tensor, c: Tensor, adds: bool) -> tuple[int, ...]:
    return (
        cpu.lanes, torch.get_num_threads(), *c.shape, b.shape[0],
        a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride(), c.data_ptr(), c.stride(0), adds,
    )  # fmt: skip


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with its products on the kernel and its gradient added in place."""
    if not (cpu.is_usable() and cpu.is_plain(x) and _is_operand(weight)):
        return functional.linear(x, weight, bias)
    columns, depth = weight.shape
    if not (
        x.ndim > 0
        and x.shape[-1] == depth
        and x.numel() > 0
        and (bias is None or (cpu.is_plain(bias) and bias.shape == (columns,)))
    ):
        return functional.linear(x, weight, bias)
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Linear.apply(x.contiguous(), weight, bias)  # type: ignore[no-untyped-call]
    return (_projection.get() or project)(x.contiguous(), weight, bias)


class Projecting:
    """Meanwhile, where `linear` would call `project`, it calls a fresh copy of `projection`."""

    def __init__(self, projection: Projection | None) -> None:
        self._projection = projection

    @classmethod
    def as_now(cls) -> Self:
        """For a layer that is about to run, and must run just so again in the backward pass."""
        return cls(copy.copy(_projection.get()))

    def __enter__(self) -> None:
        self._token = _projection.set(copy.copy(self._projection))

    def __exit__(self, *_: object) -> None:
        _projection.reset(self._token)


def _is_operand(matrix: Tensor) -> bool:
    return cpu.is_plain(matrix) and matrix.ndim == 2 and matrix.numel() > 0 and 1 in matrix.stride()


def _is_accumulator(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether `out` has contiguous rows that overlap neither each other nor an operand."""
    return cpu.is_plain(out) and out.stride(1) == 1 and out.stride(0) >= out.shape[1] and _is_apart(out, a, b)


def _is_apart(out: Tensor, a: Tensor, b: Tensor) -> bool:
    start, end = _extent(out)
    return all(last <= start or end <= first for first, last in (_extent(a), _extent(b)))


def _extent(matrix: Tensor) -> tuple[int, int]:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    start = matrix.data_ptr()
    return start, start + matrix.itemsize * ((rows - 1) * row_stride + (columns - 1) * column_stride + 1)


@torch.no_grad()
def _torch_matmul(a: Tensor, b: Tensor, out: Tensor | None, adds: bool) -> Tensor:
    if out is None:
        return a @ b
    # `addmm_` saves a temporary, but ignores autocast and may overwrite an operand it has yet to read.
    in_place = (
        out.dtype == a.dtype == b.dtype
        and not torch.is_autocast_enabled(a.device.type)
        and _is_apart(out, a, b)
    )
    if in_place:
        return out.addmm_(a, b, beta=int(adds))
    return out.add_(a @ b) if adds else out.copy_(a @ b)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The forward product of a contiguous `x`. The result is no view, so callers may change it in place."""
    columns, depth = weight.shape
    gemm: Callable[..., bytes | None]
    if int16.takes(columns, depth):
        gemm = partial(cpu.native.gemm_int16, int16.by_winograd, int16.address_of_rounded(weight))
    elif x.numel() // depth <= cpu.max_rows or _beats_blas(weight):
        gemm = cpu.native.gemm
    else:
        y = x.new_empty(*x.shape[:-1], columns)
        torch.mm(x.view(-1, depth), weight.T, out=y.view(-1, columns))
        return y if bias is None else y.add_(bias)
    column_stride, depth_stride = weight.stride()
    *leading, _ = x.shape
    y = x.new_empty(*leading, columns)
    cpu.run(
        gemm, cpu.lanes, torch.get_num_threads(), x.numel() // depth, columns, depth,
        x.data_ptr(), depth, 1, weight.data_ptr(), depth_stride, column_stride, y.data_ptr(), columns, False,
    )  # fmt: skip
    return y if bias is None else y.add_(bias)


def _beats_blas(weight: Tensor) -> bool:
    """Whether gemm_tall.h takes the forward product, with a whole block of columns for each thread."""
    columns = len(weight)
    is_wide = columns % 16 == 0 and columns >= 96 * torch.get_num_threads()
    return cpu.lanes == 16 and is_wide and weight.stride(1) == 1


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen weight, as under LoRA, keeps no activations alive.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        # A layer that runs again is handed an alias, which has no `.grad` to add to.
        ctx.trained = weight if weight.is_leaf and weight.requires_grad else None
        return (_projection.get() or project)(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        columns, depth = weight.shape
        grad = grad_y.reshape(-1, columns)
        # Gradients are on here only under `create_graph`, which needs products that autograd can follow.
        product = torch.mm if torch.is_grad_enabled() else matmul
        grad_x = product(grad, weight).view(*grad_y.shape[:-1], depth) if needs_x else None
        grad_weight = None
        if ctx.trained is not None and (so_far := gradient_so_far(ctx.trained)) is not None:
            matmul(grad.T, x.view(-1, depth), out=so_far)
        elif needs_weight:
            x = x.view(-1, depth)
            # A gradient laid out as its weight is becomes `.grad` without a copy.
            grad_weight = product(grad.T, x) if weight.stride(1) == 1 else product(x.T, grad).T
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None
