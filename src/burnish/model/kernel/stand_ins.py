"""Gives a model's norms, gated MLPs, rotary embeddings and LoRA layers a fused forward.

A layer of transformers is recognised by what it computes on a probe, so that one which only looks alike
keeps its own code. The probe is in float32 on the CPU and reads none of the layer's weights, so it does not
matter how those are stored. Each call then goes to the C kernel, to a GPU's piece, or to the layer's code.
"""

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.kernel import cpu, fused
from burnish.model.kernel.cuda import lora, norm, rotation, swiglu

Forward = Callable[..., Any]
ROTATE = "apply_rotary_pos_emb"
PROBE_SIZE = 32
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@torch.no_grad()
def fuse(layer: nn.Module, is_in_block: bool) -> None:
    """Only a norm in one of the model's blocks may narrow its result. The last one's is read in float32."""
    stock = type(layer)
    if stock.__module__.startswith("transformers.models.") and "forward" not in vars(layer):
        with contextlib.suppress(Exception):  # A layer that cannot take the probe is of another kind.
            layer.__class__ = next(_recognise(layer, is_in_block), stock)


def fuse_adapter(layer: nn.Module) -> None:
    stock: Any = type(layer)
    if (stock.__module__, stock.__name__) == ("peft.tuners.lora.layer", "Linear"):
        layer.__class__ = _adapter_class(stock)
    elif (stock.__module__, stock.__name__) == ("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer"):
        layer.__class__ = _token_rows_class(stock)


def is_stand_in(layer: nn.Module) -> bool:
    return type(layer).__module__ == __name__


def _recognise(layer: Any, is_in_block: bool) -> Iterator[type]:
    stock: Any = type(layer)
    parts = dict(layer.named_children())
    if isinstance(getattr(layer, "weight", None), Tensor) and layer.weight.ndim == 1 and _is_unary(stock):
        epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
        x, weight = _probe(4, len(layer.weight)), _probe(2, len(layer.weight))[1]
        if isinstance(epsilon, float) and len(list(layer.parameters())) <= 1:
            expected = torch.func.functional_call(layer, {"weight": weight}, x)
            unit = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
            for offset in (0, 1):
                if _same(unit * (offset + weight), expected):
                    yield _norm_class(stock, offset, epsilon, is_in_block)
    elif parts.keys() == {*_PROJECTIONS, "act_fn"} and _is_unary(stock):
        small, x = _with_small_projections(layer), _probe(4, PROBE_SIZE)
        expected = small.down_proj(nn.functional.silu(small.gate_proj(x)) * small.up_proj(x))
        # A gain of its own that is still 1 would pass the probe, and then never be trained.
        if not list(layer.parameters(recurse=False)) and _same(expected, small(x)):
            yield _named_as(stock, _gated_forward)
    elif rotating := _rotating_class(stock):
        yield rotating


def _with_small_projections(layer: nn.Module) -> Any:
    """A copy of a gated MLP. Its own weights might be zeros, which would hide what it does with them."""
    small, generator = copy.copy(layer), torch.Generator().manual_seed(1)
    small._modules = dict(layer._modules)
    for name in _PROJECTIONS:
        projection = nn.Linear(PROBE_SIZE, PROBE_SIZE, bias=False, device="meta")
        weight = torch.randn(PROBE_SIZE, PROBE_SIZE, generator=generator, dtype=torch.float32, device="cpu")
        projection.weight = nn.Parameter(weight * PROBE_SIZE**-0.5)
        setattr(small, name, projection)
    return small


@functools.cache
def _named_as(stock: type, forward: Forward) -> type:
    """A subclass under its parent's name, which libraries match on and a printed model shows."""
    return type(stock.__name__, (stock,), {"forward": forward, "__module__": __name__})


@functools.cache
def _norm_class(stock: Any, offset: float, epsilon: float, feeds_products: bool) -> type:
    def forward(self: Any, x: Tensor) -> Tensor:
        weight = self.weight
        if fused.takes_norm(x, weight):
            return fused.rms_norm(x, weight, offset, epsilon)
        if norm.takes_norm(x, weight, feeds_products):
            return norm.rms_norm(x, weight, offset, epsilon, feeds_products)
        return stock.forward(self, x)

    return _named_as(stock, forward)


@functools.cache
def _adapter_class(stock: Any) -> type:
    """Plain LoRA, added in place. peft's three temporaries a layer leave as many holes in the heap."""

    def forward(self: Any, x: Tensor, *more: Any, **options: Any) -> Tensor:
        names = self.active_adapters
        is_special = more or options or self.training or self.merged
        if is_special or self.lora_variant or len(names) != 1 or names[0] not in self.lora_A:
            return stock.forward(self, x, *more, **options)
        down, up, scale = self.lora_A[names[0]], self.lora_B[names[0]], self.scaling[names[0]]
        base, is_on = self.base_layer, not self.disable_adapters
        if is_on and cpu.takes(x, down.weight, multiple=1):
            return base(x).add_(up(down(x)), alpha=scale)
        is_bare = up.bias is None and all(map(_is_bare_linear, (base, down, up)))
        if is_bare and lora.takes_adapter(x, base.weight, down.weight, up.weight):
            return lora.adapted(x, base.weight, base.bias, (down.weight, up.weight) if is_on else None, scale)
        return stock.forward(self, x)

    return _named_as(stock, forward)


def _is_bare_linear(layer: nn.Module) -> bool:
    """Whether its weights may be used without calling it. A hook or a quantised kind needs the call."""
    is_known = type(layer) is nn.Linear or type(layer).__module__ == f"{__package__}.layers"
    return (
        is_known and isinstance(layer, nn.Linear) and not (layer._forward_pre_hooks or layer._forward_hooks)
    )


@functools.cache
def _token_rows_class(stock: Any) -> type:
    """Trained rows of the embeddings or the head, put in the result. peft copies the matrix in each call."""

    def forward(self: Any, x: Tensor) -> Tensor:
        names, base = self.active_adapters, self.base_layer
        if self.merged or self.disable_adapters or len(names) != 1:
            return stock.forward(self, x)
        rows = self.trainable_tokens_delta[names[0]]
        ids, result = _uploaded_once(tuple(self.token_indices[names[0]]), x.device), base(x)
        if isinstance(base, nn.Linear):
            bias = None if base.bias is None else base.bias.index_select(0, ids)
            logits = nn.functional.linear(x, rows.to(x.dtype), bias)
            return result.index_copy_(-1, ids, logits.to(result.dtype))
        matches = x[..., None] == ids
        trained = nn.functional.embedding(matches.byte().argmax(-1), rows).to(result.dtype)
        scale = getattr(base, "embed_scale", 1.0)
        trained = trained * (scale.to(result.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where(matches.any(-1, keepdim=True), trained, result)

    return _named_as(stock, forward)


@functools.cache
def _uploaded_once(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """An upload in every call would keep the layer out of a CUDA graph."""
    with torch.inference_mode(False):
        return torch.tensor(ids, device=device)


def _gated_forward(self: Any, x: Tensor) -> Tensor:
    gate, up = self.gate_proj(x), self.up_proj(x)
    if fused.takes_gate(gate, up):
        return self.down_proj(fused.swiglu(gate, up))
    if swiglu.takes_gate(gate, up):
        return self.down_proj(swiglu.swiglu(gate, up))
    return self.down_proj(self.act_fn(gate) * up)


@functools.cache
def _rotating_class(stock: Any) -> type | None:
    """The attention layer's own code, run against a fused rotation. Its module's globals stay as they are."""
    code = inspect.unwrap(stock.forward)
    if not isinstance(code, types.FunctionType) or ROTATE not in code.__code__.co_names:
        return None
    own = code.__globals__[ROTATE]

    def rotate(*given: Tensor, **options: Any) -> Any:
        if len(given) == 4 and not options:
            query, key, cos, sin = given
            if fused.takes_rotation(query, cos, sin) and fused.takes_rotation(key, cos, sin):
                return fused.rotate(query, cos, sin), fused.rotate(key, cos, sin)
            if rotation.takes_rotation(query, key, cos, sin):
                return rotation.rotate(query, key, cos, sin)
        return own(*given, **options)

    query, key, cos, sin = _probe(4, 96).view(4, 1, 2, 3, 16)
    given = (query, key, cos[:, 0], sin[:, 0])
    if not all(map(_same, rotation.plain_rotation(*given), own(*given))):
        return None
    scope = code.__globals__ | {ROTATE: rotate}
    forward = types.FunctionType(code.__code__, scope, code.__name__, code.__defaults__, code.__closure__)
    forward.__kwdefaults__ = code.__kwdefaults__
    return _named_as(stock, forward)


def _is_unary(stock: Any) -> bool:
    return len(inspect.signature(stock.forward).parameters) == 2


def _probe(rows: int, size: int) -> Tensor:
    """Rows from tiny to large, so that a misplaced epsilon or a clamp shows."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(rows, size, generator=generator, dtype=torch.float32, device="cpu")
    return values * torch.logspace(-3, 2, rows, dtype=torch.float32, device="cpu")[:, None]


def _same(actual: Tensor, expected: Any) -> bool:
    return (
        isinstance(expected, Tensor)
        and actual.shape == expected.shape
        and bool(((actual - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
    )
