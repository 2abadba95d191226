"""Linear layers whose frozen weights are stored in 4 or 8 bits, in the formats of bitsandbytes.

It packs them, and each product is taken with the unpacked weight. Its own layers would not do: on some CPUs
the 4-bit one repacks its weight in a pass without gradients and gives wrong ones afterwards, and the 8-bit
one rounds a token's input by the other tokens of the batch.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from burnish.extras import import_extra
from burnish.model.heap import empty_outside
from burnish.model.kernel import cpu, linear, matmul

BLOCK = 64
ROWS_AT_ONCE = BLOCK
"""On a CPU. They are whole blocks, and their temporaries are small."""
PART = 2**20
"""Weights that a CPU unpacks for one product, so that they stay in its cache."""
BYTES = {"4bit": 0.5 + 4 / BLOCK, "8bit": 1.0}
"""Of a weight, with its share of the scales."""


class QuantisedLinear(nn.Linear):
    """Packed on the CPU, so that every device trains on the same numbers and an export finds them again."""

    packed: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, bits: str) -> None:
        """`weight` is [outputs, inputs]."""
        nn.Module.__init__(self)
        self.bits, (self.out_features, self.in_features) = bits, weight.shape
        functions = import_extra("bitsandbytes", "quantize", "--quantize").functional

        def pack(rows: Tensor) -> tuple[Tensor, Tensor]:
            if bits == "8bit":
                return functions.int8_vectorwise_quant(rows)[:2]
            packed, state = functions.quantize_4bit(rows, blocksize=BLOCK, quant_type="nf4")
            return packed, state.absmax

        parts = [pack(rows.float().contiguous()) for rows in weight.detach().split(ROWS_AT_ONCE)]
        packed, scales = map(torch.cat, zip(*parts, strict=True))
        self.register_buffer("packed", packed, persistent=False)
        self.register_buffer("scales", scales, persistent=False)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads a layer's weight and never calls it."""
        return self.unpacked(torch.float32)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        if self.packed.device.type != "cpu":
            return self._rows(0, self.out_features, dtype)
        return self._unpack_into(empty_outside(self.out_features, self.in_features, dtype), 0)

    def parts(self) -> Iterator[tuple[slice, Tensor]]:
        """On a CPU, the weight's rows in float32, a few at a time. Each part overwrites the last."""
        count = max(1, PART // self.in_features // ROWS_AT_ONCE) * ROWS_AT_ONCE
        for start in range(0, self.out_features, count):
            rows = min(count, self.out_features - start)
            size = rows * self.in_features
            out = _scratch(max(size, PART))[:size].view(rows, -1)
            yield slice(start, start + rows), self._unpack_into(out, start)

    def _unpack_into(self, out: Tensor, start: int) -> Tensor:
        if self.bits == "4bit" and cpu.takes(out, self.scales, multiple=BLOCK):
            first = start * self.in_features
            given = self.packed[first // 2 :], self.scales[first // BLOCK :], _levels()
            cpu.call(cpu.native.unpack_blocks, (out.numel() // BLOCK,), *given, out)
            return out
        for rows in out.split(ROWS_AT_ONCE):
            rows.copy_(self._rows(start, start + len(rows), out.dtype))
            start += len(rows)
        return out

    def _rows(self, start: int, end: int, dtype: torch.dtype) -> Tensor:
        if self.bits == "8bit":
            return (self.packed[start:end] * (self.scales[start:end, None] / 127)).to(dtype)
        first, last, shape = start * self.in_features, end * self.in_features, (end - start, self.in_features)
        packed, scales = (
            self.packed[first // 2 : -(-last // 2)],
            self.scales[first // BLOCK : -(-last // BLOCK)],
        )
        return torch.ops.bitsandbytes.dequantize_4bit(packed, scales, BLOCK, "nf4", shape, dtype)

    def forward(self, input: Tensor) -> Tensor:
        device = input.device.type
        x = input.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else input
        y = _Product.apply(x, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def restored(self) -> nn.Linear:
        """A plain layer that computes the same."""
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = nn.Parameter(self.weight, requires_grad=False), self.bias
        return layer


class _Product(torch.autograd.Function):
    """Autograd would keep every layer's unpacked weight until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantisedLinear) -> Tensor:
        ctx.layer = layer
        if cpu.is_plain(x):
            return torch.cat([linear(x, part) for _, part in layer.parts()], -1)
        y = linear(x, layer.unpacked(x.dtype))
        return y.detach()  # torch's product is a view, which an adapter could not add to in place.

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None]:
        layer, flat = ctx.layer, grad_y.reshape(-1, grad_y.shape[-1])
        if cpu.is_plain(flat):
            grad = flat.new_zeros(len(flat), layer.in_features)
            for rows, part in layer.parts():
                matmul(flat[:, rows], part, out=grad)
        else:
            grad = matmul(flat, layer.unpacked(flat.dtype))
        return grad.view(*grad_y.shape[:-1], -1), None


@functools.cache
def _scratch(size: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.float32, device="cpu")


@functools.cache
def _levels() -> Tensor:
    functions = import_extra("bitsandbytes", "quantize", "--quantize").functional
    return functions.get_4bit_type("nf4", device="cpu")


def layers_of(module: nn.Module) -> dict[str, QuantisedLinear]:
    return {name: each for name, each in module.named_modules() if isinstance(each, QuantisedLinear)}


@torch.no_grad()
def unpacks_alike(layer: QuantisedLinear, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device's kernel gives the CPU's weight. The layer is on the CPU, and is left there."""
    expected = layer.weight
    actual = layer.to(device).unpacked(dtype).float().cpu()
    layer.cpu()
    return bool((actual - expected).norm() <= 0.01 * expected.norm())
