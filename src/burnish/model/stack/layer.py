"""One layer of a plain stack, as one node for autograd.

The forward pass gives the bits that the layer's own code does. It keeps SwiGLU's inputs rounded, or leaves them
where sampling has put them, and the backward pass makes the inputs of the products again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from burnish.model.kernel import fused, gradient_so_far, kept, matmul, project
from burnish.model.kernel.tree import Attended
from burnish.model.replay import Found


@dataclass(frozen=True)
class Passage:
    """What the layers of one pass share."""

    cos: Tensor
    sin: Tensor
    spans: Tensor
    found: Found | None

    def outputs(
        self, layers: Sequence[nn.Linear], x: Tensor, compute: Callable[[Tensor], list[Tensor]]
    ) -> list[Tensor]:
        """Of these layers, for every token. `compute` gets the rows of `x` that sampling has left none for."""
        if not (found := self.found):
            return compute(x)
        outputs = [x.new_empty(len(x), layer.out_features) for layer in layers]
        for layer, output in zip(layers, outputs, strict=True):
            found.products[layer].copy(output, found.slots, scatter=False)
        if len(found.missing):
            for output, fresh in zip(outputs, compute(x.index_select(0, found.missing)), strict=True):
                output.index_copy_(0, found.missing, fresh)
        return outputs

    def addresses(self, layer: nn.Linear, fresh: Tensor | None) -> Tensor:
        """Of the layer's rounded output for each token. `fresh` holds those that were computed."""
        if not (found := self.found):
            assert fresh is not None
            return kept.addresses_in(fresh)
        addresses = found.products[layer].addresses(found.slots)
        return addresses if fresh is None else addresses.index_copy_(0, found.missing, kept.addresses_in(fresh))


def through(layer: Any, passage: Passage, window: int | None, x: Tensor) -> Tensor:
    """Only the next layer or the last norm may read the result, since its gradient is changed in place."""
    return _Layer.apply(layer, passage, window, x, *layer.parameters())  # type: ignore[no-untyped-call]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, passage: Passage, window: int | None, x: Tensor, *weights: Tensor) -> Tensor:
        attention, mlp = layer.self_attn, layer.mlp
        aiming = (attention.q_proj, attention.k_proj, attention.v_proj)
        gate_and_up: list[Tensor | None] = [None, None]

        def aim(rows: Tensor) -> list[Tensor]:
            return _products(aiming, _normed(layer.input_layernorm, rows))

        def feed_forward(rows: Tensor) -> list[Tensor]:
            both = _products((mlp.gate_proj, mlp.up_proj), _normed(layer.post_attention_layernorm, rows))
            gate_and_up[:] = map(kept.rounded, both)
            return _products([mlp.down_proj], fused.swiglu(*both))

        *raw, value = (each.view(len(x), -1, attention.head_dim) for each in passage.outputs(aiming, x, aim))
        query, key = (
            fused.rotate_rows(_normed(norm, each) if norm else each, passage.cos, passage.sin)
            for norm, each in zip(_head_norms(attention), raw, strict=True)
        )
        attended = Attended.of(query, key, value, passage.spans, attention.scaling, window)
        mixing = [attention.o_proj]
        (mixed,) = passage.outputs(mixing, attended.out.flatten(1), lambda rows: _products(mixing, rows))
        middle = mixed.add_(x)
        (fed,) = passage.outputs([mlp.down_proj], middle, feed_forward)
        ctx.save_for_backward(x, middle, *gate_and_up, *raw, *attended)
        ctx.layer, ctx.passage, ctx.window, ctx.weights = layer, passage, window, weights
        return fed.add_(middle)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, middle, gate, up, raw_query, raw_key, *rest = ctx.saved_tensors
        layer, passage, attended, back = ctx.layer, ctx.passage, Attended(*rest), _Backward()
        attention, mlp, grad = layer.self_attn, layer.mlp, grad.contiguous()

        inputs = passage.addresses(mlp.gate_proj, gate), passage.addresses(mlp.up_proj, up)
        inner, *grads = fused.kept_gate_gradients(*inputs, matmul(grad, mlp.down_proj.weight))
        back.add_to(mlp.down_proj, inner, grad)
        back.through_branch(layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj), middle, grads, grad)

        back.add_to(attention.o_proj, attended.out.flatten(1), grad)
        grads = attended.gradients(matmul(grad, attention.o_proj.weight), attention.scaling, ctx.window)
        for place, (norm, raw) in enumerate(zip(_head_norms(attention), (raw_query, raw_key), strict=True)):
            turned = fused.rotate_rows(grads[place], passage.cos, passage.sin, transposed=True)
            grads[place] = back.through_norm(norm, raw, turned) if norm else turned
        aiming = (attention.q_proj, attention.k_proj, attention.v_proj)
        back.through_branch(layer.input_layernorm, aiming, x, [each.flatten(1) for each in grads], grad)
        return None, None, None, grad, *map(back.for_autograd.get, ctx.weights)


class _Backward:
    """Sums the gradients of a layer's weights."""

    def __init__(self) -> None:
        self.for_autograd: dict[Tensor, Tensor] = {}
        """Those that cannot go straight into `.grad`."""

    def add_to(self, layer: nn.Linear, x: Tensor, grad: Tensor) -> None:
        matmul(grad.T, x, out=self._total(layer.weight))
        if layer.bias is not None:
            self._total(layer.bias).add_(grad.sum(0))

    def through_norm(self, norm: Any, x: Tensor, grad: Tensor, onto: Tensor | None = None) -> Tensor:
        grad_x, grad_weight = fused.norm_gradients(x, norm.weight, 0, norm.variance_epsilon, grad, onto)
        self._total(norm.weight).add_(grad_weight)
        return grad_x

    def through_branch(
        self, norm: Any, layers: Sequence[nn.Linear], x: Tensor, grads: Sequence[Tensor], onto: Tensor
    ) -> None:
        """From the outputs of layers that all read the norm of `x`, onto the gradient of `x`."""
        normed, grad_normed = _normed(norm, x), None
        for layer, grad in zip(layers, grads, strict=True):
            self.add_to(layer, normed, grad)
            grad_normed = matmul(grad, layer.weight, out=grad_normed)
        assert grad_normed is not None
        self.through_norm(norm, x, grad_normed, onto)

    def _total(self, weight: Tensor) -> Tensor:
        if (total := gradient_so_far(weight)) is None:
            total = self.for_autograd[weight] = torch.zeros_like(weight)
        return total


def _head_norms(attention: Any) -> tuple[Any, Any]:
    return getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)


def _normed(norm: Any, x: Tensor) -> Tensor:
    return fused.rms_norm(x, norm.weight, 0, norm.variance_epsilon)


def _products(layers: Sequence[nn.Linear], x: Tensor) -> list[Tensor]:
    return [project(x, layer.weight, layer.bias) for layer in layers]
