"""Linear layers whose frozen weights are stored in 4 or 8 bits, in the formats of bitsandbytes.

Only its functions that pack and unpack are used, and each product is taken with the unpacked weight. Its own
layers would not do: on some CPUs the 4-bit one repacks its weight in a pass without gradients and gives wrong
ones afterwards, and the 8-bit one rounds a token's input by the other tokens of the batch.
"""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.extras import import_extra
from burnish.model.kernel import linear, matmul

BLOCK = 64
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
        weight = weight.detach().float().contiguous()
        if bits == "4bit":
            packed, state = functions.quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            packed, scales, _ = functions.int8_vectorwise_quant(weight)
        self.register_buffer("packed", packed, persistent=False)
        self.register_buffer("scales", scales, persistent=False)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads a layer's weight and never calls it."""
        return self.unpacked(torch.float32)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        kernels, shape = torch.ops.bitsandbytes, (self.out_features, self.in_features)
        if self.bits == "4bit":
            return kernels.dequantize_4bit(self.packed, self.scales, BLOCK, "nf4", shape, dtype)
        return (self.packed * (self.scales[:, None] / 127)).to(dtype)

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
        y = linear(x, layer.unpacked(x.dtype))
        return y.detach()  # torch's product is a view, which an adapter could not add to in place.

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None]:
        grad = matmul(grad_y.reshape(-1, grad_y.shape[-1]), ctx.layer.unpacked(grad_y.dtype))
        return grad.view(*grad_y.shape[:-1], -1), None


def layers_of(module: nn.Module) -> dict[str, QuantisedLinear]:
    return {name: each for name, each in module.named_modules() if isinstance(each, QuantisedLinear)}


@torch.no_grad()
def unpacks_alike(layer: QuantisedLinear, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device's kernel gives the CPU's weight. The layer is on the CPU, and is left there."""
    expected = layer.weight
    actual = layer.to(device).unpacked(dtype).float().cpu()
    layer.cpu()
    return bool((actual - expected).norm() <= 0.01 * expected.norm())
