"""`silu(gate) * up` in one launch each way. The backward pass keeps only the two inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.model.kernel import pieces
from burnish.model.kernel.cuda.launching import blocks, launch, takes
from burnish.model.kernel.cuda.twins import Draws, require_twins

PIECE = "SwiGLU"

# Read at each launch, so that a sweep can set them.
BLOCK = 2048
WARPS = 8


def takes_gate(gate: Tensor, up: Tensor) -> bool:
    if not (takes(gate, up) and gate.shape == up.shape and gate.dtype == up.dtype):
        return False
    case = (gate.device, gate.dtype, gate.shape[-1])
    return pieces.passes(PIECE, case, partial(_check, *case))


@torch.library.custom_op("burnish::swiglu", mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    from burnish.model.kernel.cuda.kernels.swiglu import gate_forward

    y = _result(gate, up)
    _launch(gate_forward, gate.contiguous(), up.contiguous(), y)
    return y


@swiglu.register_fake
def _result(gate: Tensor, up: Tensor) -> Tensor:
    return gate.new_empty(gate.shape)


@torch.library.custom_op("burnish::swiglu_backward", mutates_args=())
def swiglu_backward(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    from burnish.model.kernel.cuda.kernels.swiglu import gate_backward

    grads = _gradients(gate, up, grad)
    _launch(gate_backward, gate.contiguous(), up.contiguous(), grad.contiguous(), *grads)
    return grads


@swiglu_backward.register_fake
def _gradients(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), up.new_empty(up.shape)


def _launch(kernel: Any, *tensors: Tensor) -> None:
    count = tensors[0].numel()
    launch(kernel, (blocks(count, BLOCK),), *tensors, count, BLOCK=BLOCK, num_warps=WARPS)


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return swiglu_backward(*ctx.saved_tensors, grad)


swiglu.register_autograd(_backward, setup_context=_keep)


def _check(device: torch.device, dtype: torch.dtype, size: int) -> None:
    draws, rows = Draws(), blocks(BLOCK, size) + 2
    gate, up = draws.normal(rows, size, dtype=dtype, scale=3), draws.normal(rows, size, dtype=dtype)
    # Its exponential overflows.
    gate[0, 0] = -200
    require_twins(swiglu, lambda gate, up: gate * gate.sigmoid() * up, device, {"gate": gate, "input": up})
