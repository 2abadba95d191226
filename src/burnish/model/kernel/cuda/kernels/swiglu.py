"""`silu(gate) * up` and its gradients.

`count` is specialised, since wide loads need to know that 16 divides it. It does whenever it divides a row.
"""

import triton
import triton.language as tl


@triton.jit
def _block(Gate, Up, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(Gate + at, mask=at < count, other=0.0).to(tl.float32)
    up = tl.load(Up + at, mask=at < count, other=0.0).to(tl.float32)
    return at, gate, up, 1.0 / (1.0 + tl.exp(-gate))


@triton.jit
def gate_forward(Gate, Up, Y, count, BLOCK: tl.constexpr):
    at, gate, up, sigmoid = _block(Gate, Up, count, BLOCK)
    tl.store(Y + at, gate * sigmoid * up, mask=at < count)


@triton.jit
def gate_backward(Gate, Up, GradY, GradGate, GradUp, count, BLOCK: tl.constexpr):
    at, gate, up, sigmoid = _block(Gate, Up, count, BLOCK)
    grad = tl.load(GradY + at, mask=at < count, other=0.0).to(tl.float32)
    tl.store(GradGate + at, grad * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)), mask=at < count)
    tl.store(GradUp + at, grad * gate * sigmoid, mask=at < count)
