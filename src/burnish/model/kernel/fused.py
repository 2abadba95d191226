"""RMSNorm, SwiGLU and rotary embedding, each in one pass. Callers first ask whether the kernel `takes` it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from burnish.model.kernel import cpu


def takes_norm(x: Tensor, weight: Tensor) -> bool:
    return cpu.takes(x, weight) and x.shape[-1:] == weight.shape and weight.is_contiguous()


def takes_gate(gate: Tensor, up: Tensor) -> bool:
    return cpu.takes(gate, up) and gate.shape == up.shape


def takes_rotation(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        cpu.takes(x, cos, sin, multiple=16)
        and x.ndim == 4
        and cos.shape == sin.shape == (x.shape[0], *x.shape[2:])
        and x.shape[0] == 1
        and not (cos.requires_grad or sin.requires_grad)
    )


def rms_norm(x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
    """`x / sqrt(mean(x^2) + epsilon) * (offset + weight)`."""
    return cpu.apply(_Norm, x.contiguous(), weight, offset, epsilon)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return cpu.apply(_Gate, gate.contiguous(), up.contiguous())


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the halves of `x` [1, heads, tokens, size] by angles [1, tokens, size]."""
    return cpu.apply(_Rotation, x, cos.contiguous(), sin.contiguous(), False)


def rotate_rows(x: Tensor, cos: Tensor, sin: Tensor, *, transposed: bool = False) -> Tensor:
    """In place, outside autograd. All are contiguous: `x` is [tokens, heads, size], angles [tokens, size]."""
    cpu.call(cpu.native.rotate, (*x.shape, x.stride(0), x.stride(1), transposed), x, cos, sin, x)
    return x


def norm_gradients(
    x: Tensor, weight: Tensor, offset: float, epsilon: float, grad: Tensor, total: Tensor, onto: Tensor | None
) -> Tensor:
    """That of `x`. The weight's is added to `total`. All are contiguous.

    In a residual branch, the result is added `onto` the stream's, and `grad` leaves as the norm's own result.
    """
    rows, size = x.numel() // len(weight), len(weight)
    grad_x = torch.empty_like(x) if onto is None else onto
    scalars = (rows, size, offset, epsilon, onto is not None)
    cpu.call(cpu.native.normalise_backward, scalars, x, weight, grad, grad_x, total)
    return grad_x


def kept_gate_gradients(
    kept: Sequence[Tensor], fresh: Sequence[Tensor], slots: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    """SwiGLU's result, which overwrites `grad` [rows, size], and the gradients of its inputs.

    The rows of the gate and of the other input are rounded as in kept.py. Each is in its slot of `kept`, or
    if that is negative, in `fresh[~slot]`.
    """
    grads = torch.empty_like(grad), torch.empty_like(grad)
    cpu.call(cpu.native.kept_gate_backward, (cpu.lanes, *grad.shape), *kept, *fresh, slots, grad, *grads)
    return grad, *grads


class _Norm(torch.autograd.Function):
    @staticmethod
    def compute(x: Tensor, weight: Tensor, offset: float, epsilon: float) -> Tensor:
        y, size = torch.empty_like(x), x.shape[-1]
        cpu.call(cpu.native.normalise, (x.numel() // size, size, offset, epsilon), x, weight, y)
        return y

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:2])
        ctx.scalars = inputs[2:]
        return _Norm.compute(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        (offset, epsilon), total = ctx.scalars, torch.zeros_like(weight)
        return norm_gradients(x, weight, offset, epsilon, grad.contiguous(), total, None), total, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def compute(gate: Tensor, up: Tensor) -> Tensor:
        y = torch.empty_like(gate)
        cpu.call(cpu.native.gate, (cpu.lanes, y.numel()), gate, up, y)
        return y

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _Gate.compute(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        cpu.call(cpu.native.gate_backward, (cpu.lanes, grad.numel()), gate, up, grad.contiguous(), *grads)
        return grads


class _Rotation(torch.autograd.Function):
    @staticmethod
    def compute(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
        x = x if x.stride(3) == 1 else x.contiguous()
        _, heads, tokens, size = x.shape
        y = x.new_empty_strided(x.shape, (x.numel(), size, heads * size, 1))
        scalars = (tokens, heads, size, x.stride(2), x.stride(1), transposed)
        cpu.call(cpu.native.rotate, scalars, x, cos, sin, y)
        return y

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[1:3])
        return _Rotation.compute(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _Rotation.compute(grad, cos, sin, True), None, None, None
