"""One layer of a plain stack, as one node for autograd.

The forward pass gives the bits that the layer's own code does. It keeps SwiGLU's inputs rounded, or leaves
them where sampling has put them, and the backward pass makes the inputs of the products again. Tokens that
sampling has kept attend in the backward pass alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from burnish.model.kernel import blank_gradient, fused, gradient_so_far, kept, project
from burnish.model.kernel.products import multiply
from burnish.model.kernel.tree import Attention
from burnish.model.replay import Found
from burnish.model.stack.parts import Linear, Norm, Parts


@dataclass
class Passage:
    """What the layers of one pass share."""

    cos: Tensor
    sin: Tensor
    spans: Tensor
    found: Found | None

    def outputs(
        self, layers: Sequence[Linear], x: Tensor, compute: Callable[[Tensor], list[Tensor]]
    ) -> list[Tensor]:
        """Of these layers, for every token. `compute` gets the rows of `x` for which none are kept."""
        if not (found := self.found):
            return compute(x)
        outputs = [x.new_empty(x.shape[0], layer.weight.shape[0]) for layer in layers]
        for layer, output in zip(layers, outputs, strict=True):
            found.products[layer.weight].copy(output, found.slots, scatter=False)
        if found.missing.numel():
            for output, fresh in zip(outputs, compute(x.index_select(0, found.missing)), strict=True):
                output.index_copy_(0, found.missing, fresh)
        return outputs

    def gate_gradients(
        self, layers: Sequence[Linear], fresh: Sequence[Tensor], grad: Tensor
    ) -> tuple[Tensor, ...]:
        """`fresh` has these two layers' rounded outputs for the tokens that were computed, if any were."""
        recalled = [self.found.products[each.weight].memory for each in layers] if self.found else fresh
        return fused.kept_gate_gradients(recalled, fresh or recalled, self._slots, grad)

    def attention(self, layer: Parts, query: Tensor, key: Tensor, value: Tensor) -> Attention:
        """The queries are those of all tokens, or of those for which nothing is kept."""
        places = self._places if len(query) == len(key) else self._missing
        return Attention(query, key, value, self.spans, places, layer.scale, layer.window)

    @cached_property
    def _places(self) -> Tensor:
        return torch.arange(len(self.spans), dtype=torch.int32, device="cpu")

    @cached_property
    def _missing(self) -> Tensor:
        return self._places[self._slots < 0]

    @cached_property
    def _slots(self) -> Tensor:
        slots = torch.tensor(self.found.slots if self.found else [-1] * len(self.spans), device="cpu")
        return slots.where(slots >= 0, -(slots < 0).cumsum(0)).int()


def through(layer: Parts, passage: Passage, x: Tensor) -> Tensor:
    """Only the next layer or the last norm may read the result, since its gradient is changed in place."""
    return _Layer.apply(layer, passage, x, *layer.weights)  # type: ignore[no-untyped-call]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Parts, passage: Passage, x: Tensor, *_: Tensor) -> Tensor:
        attended: Tensor | None = None
        fresh: list[Tensor] = []

        def aim(rows: Tensor) -> list[Tensor]:
            return _products(layer.aiming, fused.rms_norm(rows, *layer.aiming_norm))

        def mix(rows: Tensor) -> list[Tensor]:
            nonlocal attended
            attended = passage.attention(layer, rows, key, value).result()
            return _products([layer.mixing], attended.flatten(1))

        def feed_forward(rows: Tensor) -> list[Tensor]:
            inputs = _products(layer.feeding, fused.rms_norm(rows, *layer.feeding_norm))
            fresh.extend(map(kept.rounded, inputs))
            return _products([layer.down], fused.swiglu(*inputs))

        *raw, value = (
            each.unflatten(1, (-1, layer.head_size)) for each in passage.outputs(layer.aiming, x, aim)
        )
        query, key = (
            fused.rotate_rows(fused.rms_norm(each, *norm) if norm else each, passage.cos, passage.sin)
            for norm, each in zip(layer.head_norms, raw, strict=True)
        )
        (mixed,) = passage.outputs([layer.mixing], query, mix)
        middle = mixed.add_(x)
        (fed,) = passage.outputs([layer.down], middle, feed_forward)
        ctx.save_for_backward(x, middle, *raw, query, key, value, None if passage.found else attended, *fresh)
        ctx.layer, ctx.passage = layer, passage
        return fed.add_(middle)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, middle, raw_query, raw_key, query, key, value, attended, *fresh = ctx.saved_tensors
        layer, passage, back, grad = ctx.layer, ctx.passage, _Backward(), grad.contiguous()

        inner, *grads = passage.gate_gradients(layer.feeding, fresh, multiply(grad, layer.down.weight))
        back.add_to(layer.down, inner, grad)
        back.through_branch(layer.feeding_norm, layer.feeding, middle, grads, grad)

        attention = passage.attention(layer, query, key, value)
        grads = attention.gradients(multiply(grad, layer.mixing.weight), with_result=attended is None)
        back.add_to(layer.mixing, (grads.pop() if attended is None else attended).flatten(1), grad)
        for place, (norm, raw) in enumerate(zip(layer.head_norms, (raw_query, raw_key), strict=True)):
            turned = fused.rotate_rows(grads[place], passage.cos, passage.sin, transposed=True)
            grads[place] = back.through_norm(norm, raw, turned) if norm else turned
        back.through_branch(layer.aiming_norm, layer.aiming, x, [each.flatten(1) for each in grads], grad)
        return None, None, grad, *map(back.for_autograd.get, layer.weights)


class _Backward:
    """Sums the gradients of a layer's weights."""

    def __init__(self) -> None:
        self.for_autograd: dict[Tensor, Tensor] = {}
        """Those that cannot go straight into `.grad`."""

    def add_to(self, layer: Linear, x: Tensor, grad: Tensor) -> None:
        blank = blank_gradient(layer.weight)
        multiply(grad.T, x, out=self._total(layer.weight) if blank is None else blank, adds=blank is None)
        if layer.bias is not None:
            self._total(layer.bias).add_(grad.sum(0))

    def through_norm(self, norm: Norm, x: Tensor, grad: Tensor, onto: Tensor | None = None) -> Tensor:
        grad_x, grad_weight = fused.norm_gradients(x, *norm, grad, onto)
        self._total(norm.weight).add_(grad_weight)
        return grad_x

    def through_branch(
        self, norm: Norm, layers: Sequence[Linear], x: Tensor, grads: Sequence[Tensor], onto: Tensor
    ) -> None:
        """From the outputs of layers that all read the norm of `x`, onto the gradient of `x`."""
        normed, grad_normed = fused.rms_norm(x, *norm), None
        for layer, grad in zip(layers, grads, strict=True):
            self.add_to(layer, normed, grad)
            grad_normed = multiply(grad, layer.weight, out=grad_normed)
        assert grad_normed is not None
        self.through_norm(norm, x, grad_normed, onto)

    def _total(self, weight: Tensor) -> Tensor:
        total = gradient_so_far(weight)
        if total is None or not total.is_contiguous():
            total = self.for_autograd[weight] = torch.zeros_like(weight)
        return total


def _products(layers: Sequence[Linear], x: Tensor) -> list[Tensor]:
    return [project(x, *layer) for layer in layers]
