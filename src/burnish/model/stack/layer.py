"""One layer of a plain stack, as one node for autograd.

The forward pass gives the bits that the layer's own code does. It keeps SwiGLU's inputs rounded, and the
backward pass makes the inputs of the products again. Of tokens that sampling has kept, the forward pass only
sums the residual stream. The backward pass recalls the rest as it needs it, and they attend there alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from burnish.model.kernel import blank_gradient, fused, gradient_so_far, kept, project
from burnish.model.kernel.products import multiply, multiply_each
from burnish.model.kernel.tree import Attention
from burnish.model.replay import Found
from burnish.model.stack.parts import Linear, Norm, Parts


@dataclass
class Passage:
    """What the layers of one pass share. A token is fresh if nothing of it is kept."""

    cos: Tensor
    sin: Tensor
    spans: Tensor
    found: Found | None

    def fresh(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.found.missing) if self.found else rows

    def whole(self, layers: Sequence[Linear], fresh: Tensor, onto: Tensor | None = None) -> Tensor:
        """A row for every token: its `fresh` one, or the sum of `onto` and these layers' kept outputs."""
        if not (found := self.found):
            return fresh
        return kept.among([found.products[each.weight] for each in layers], fresh, self._slots, onto)

    def each_whole(self, layers: Sequence[Linear], fresh: Sequence[Tensor]) -> list[Tensor]:
        return [self.whole([layer], rows) for layer, rows in zip(layers, fresh, strict=True)]

    def gate_gradients(
        self, layers: Sequence[Linear], fresh: Sequence[Tensor], grad: Tensor
    ) -> tuple[Tensor, ...]:
        """`fresh` has these two layers' rounded outputs, if any token is."""
        recalled = [self.found.products[each.weight].memory for each in layers] if self.found else fresh
        return fused.kept_gate_gradients(recalled, fresh or recalled, self._slots, grad)

    @cached_property
    def places(self) -> Tensor:
        return torch.arange(len(self.spans), dtype=torch.int32, device="cpu")

    @cached_property
    def seen(self) -> "Passage":
        """Of the tokens that the fresh ones see, themselves among them."""
        if not (found := self.found):
            return self
        entries = self.fresh(self.spans)[:, 0].sort().values
        before, until = (torch.searchsorted(entries, self.spans[:, side].contiguous()) for side in (0, 1))
        places = (before < until).nonzero()[:, 0]
        missing = torch.searchsorted(places, found.missing).int()
        found = Found(found.products, found.slots[places.numpy()], missing)
        return Passage(self.cos[places], self.sin[places], self.spans[places], found)

    @cached_property
    def fresh_places(self) -> Tensor:
        return self.fresh(self.places)

    @cached_property
    def fresh_angles(self) -> tuple[Tensor, Tensor]:
        return self.fresh(self.cos), self.fresh(self.sin)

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
        computes = passage.fresh_places.numel() > 0
        middle, out, saved = _compute(layer, passage, x) if computes else (x[:0], x[:0], [x[:0]] * 6)
        ctx.save_for_backward(x, middle, *saved)
        ctx.layer, ctx.passage = layer, passage
        return passage.whole([layer.mixing, layer.down], out, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, middle, raw_query, raw_key, value, query, key, attended, *gates = ctx.saved_tensors
        layer, passage, back, grad = ctx.layer, ctx.passage, _Backward(), grad.contiguous()
        angles, is_replayed = (passage.cos, passage.sin), bool(passage.found)

        inner, *grads = passage.gate_gradients(layer.feeding, gates, multiply(grad, layer.down.weight))
        back.add_to([layer.down], inner, [grad])
        middle = passage.whole([layer.mixing], middle, x)
        back.through_branch(layer.feeding_norm, layer.feeding, middle, grads, grad)

        grad_attended = multiply(grad, layer.mixing.weight)
        *raws, value = passage.each_whole(layer.aiming, (raw_query, raw_key, value))
        if is_replayed:
            query, key = (_turned(layer, *each, *angles) for each in zip(layer.head_norms, raws, strict=True))
        attention = _attention(layer, passage, query, key, value, passage.places)
        grads = attention.gradients(grad_attended, with_result=is_replayed)
        back.add_to([layer.mixing], (grads.pop() if is_replayed else attended).flatten(1), [grad])
        for place, (norm, raw) in enumerate(zip(layer.head_norms, raws, strict=True)):
            turned = fused.rotate_rows(grads[place], *angles, transposed=True)
            grads[place] = back.through_norm(norm, raw, turned) if norm else turned
        back.through_branch(layer.aiming_norm, layer.aiming, x, [each.flatten(1) for each in grads], grad)
        return None, None, grad, *map(back.for_autograd.get, layer.weights)


def _compute(layer: Parts, passage: Passage, x: Tensor) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
    """Of the fresh tokens: the stream after each branch, and what else the backward pass needs."""
    rows, (query_norm, key_norm), passage = passage.fresh(x), layer.head_norms, passage.seen
    raws = _products(layer.aiming, fused.rms_norm(rows, *layer.aiming_norm))
    raw_key, value = passage.each_whole(layer.aiming[1:], raws[1:])
    # Among recalled queries, the backward pass turns the fresh ones too.
    query = _turned(layer, query_norm, raws[0].clone() if passage.found else raws[0], *passage.fresh_angles)
    key = _turned(layer, key_norm, raw_key, passage.cos, passage.sin)
    attended = _attention(layer, passage, query, key, value, passage.fresh_places).result()
    middle = project(attended.flatten(1), *layer.mixing).add_(rows)
    gates = _products(layer.feeding, fused.rms_norm(middle, *layer.feeding_norm))
    rounded = list(map(kept.rounded, gates))
    of_attention = [None] * 3 if passage.found else [query, key, attended]
    return middle, project(fused.swiglu(*gates), *layer.down).add_(middle), [*raws, *of_attention, *rounded]


def _heads(layer: Parts, rows: Tensor) -> Tensor:
    return rows.view(rows.shape[0], -1, layer.head_size)


def _turned(layer: Parts, norm: Norm | None, raw: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Queries or keys. Without a norm, `raw` is turned in place."""
    heads = _heads(layer, raw)
    return fused.rotate_rows(fused.rms_norm(heads, *norm) if norm else heads, cos, sin)


def _attention(
    layer: Parts, passage: Passage, query: Tensor, key: Tensor, value: Tensor, places: Tensor
) -> Attention:
    return Attention(query, key, _heads(layer, value), passage.spans, places, layer.scale, layer.window)


class _Backward:
    """Sums the gradients of a layer's weights."""

    def __init__(self) -> None:
        self.for_autograd: dict[Tensor, Tensor] = {}
        """Those that cannot go straight into `.grad`."""

    def add_to(self, layers: Sequence[Linear], x: Tensor, grads: Sequence[Tensor]) -> None:
        """Of layers that all read `x`."""
        products = []
        for (weight, bias), grad in zip(layers, grads, strict=True):
            blank = blank_gradient(weight)
            products.append((grad.T, self._total(weight) if blank is None else blank, blank is None))
            if bias is not None:
                self._total(bias).add_(grad.sum(0))
        multiply_each(products, x)

    def through_norm(self, norm: Norm, x: Tensor, grad: Tensor, onto: Tensor | None = None) -> Tensor:
        return fused.norm_gradients(x, *norm, grad, self._total(norm.weight), onto)

    def through_branch(
        self, norm: Norm, layers: Sequence[Linear], x: Tensor, grads: Sequence[Tensor], onto: Tensor
    ) -> None:
        """From the outputs of layers that all read the norm of `x`, onto the gradient of `x`."""
        grad_normed = None
        for layer, grad in zip(layers, grads, strict=True):
            grad_normed = multiply(grad, layer.weight, out=grad_normed)
        assert grad_normed is not None
        self.through_norm(norm, x, grad_normed, onto)
        self.add_to(layers, grad_normed, grads)  # It holds the norm of `x` by now.

    def _total(self, weight: Tensor) -> Tensor:
        total = gradient_so_far(weight)
        if total is None or not total.is_contiguous():
            total = self.for_autograd[weight] = torch.zeros_like(weight)
        return total


def _products(layers: Sequence[Linear], x: Tensor) -> list[Tensor]:
    return [project(x, *layer) for layer in layers]
