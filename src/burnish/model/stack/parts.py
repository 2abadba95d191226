"""Which models are plain stacks, and the tensors of their layers."""

from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from burnish.model.kernel import cpu, layers

# By name, since no probe would show all that a look-alike may do, such as clip values or scale far positions.
BODIES = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}Model"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}


def is_plain(body: Any) -> bool:
    """Whether the model is of the kind, in sizes that the kernel takes. It need not have weights."""
    if f"{type(body).__module__}.{type(body).__name__}" not in BODIES:
        return False
    config, head_size = body.config, body.layers[0].self_attn.head_dim
    sizes = (config.hidden_size, config.intermediate_size, head_size)
    return config.hidden_act == "silu" and all(size % 16 == 0 for size in sizes)


def is_bare(body: Any) -> bool:
    """Whether all of a plain body's layers train, and no part of them must be called, as an adapter must."""
    for name, module in body.layers.named_modules():
        if _is_altered(module) or (name.endswith("_proj") and type(module) is not layers.Linear):
            return False
        for weight in module._parameters.values():
            if weight is not None and not (
                weight.requires_grad and cpu.is_plain(weight) and weight.is_contiguous()
            ):
                return False
    return not _is_altered(body)


def _is_altered(module: nn.Module) -> bool:
    has_hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks
    return bool(has_hooks) or "forward" in vars(module)


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    offset: float
    epsilon: float


class Parts(NamedTuple):
    """One layer's. They are looked up before a pass, since Python runs cold between two products."""

    aiming_norm: Norm
    aiming: list[Linear]
    """To the query, the key and the value."""
    head_norms: list[Norm | None]
    """Of the query and of the key."""
    mixing: Linear
    feeding_norm: Norm
    feeding: list[Linear]
    """To SwiGLU's gate, and to its other input."""
    down: Linear
    head_size: int
    scale: float
    window: int | None

    @classmethod
    def of(cls, layer: Any, window: int | None) -> Self:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        return cls(
            aiming_norm=_norm(layer.input_layernorm),
            aiming=[_linear(each) for each in (attention.q_proj, attention.k_proj, attention.v_proj)],
            head_norms=[each and _norm(each) for each in head_norms],
            mixing=_linear(attention.o_proj),
            feeding_norm=_norm(layer.post_attention_layernorm),
            feeding=[_linear(mlp.gate_proj), _linear(mlp.up_proj)],
            down=_linear(mlp.down_proj),
            head_size=attention.head_dim,
            scale=attention.scaling,
            window=window,
        )

    @property
    def linear(self) -> list[Linear]:
        return [*self.aiming, self.mixing, *self.feeding, self.down]

    @property
    def weights(self) -> list[Tensor]:
        norms = [each.weight for each in (self.aiming_norm, self.feeding_norm, *self.head_norms) if each]
        return [*norms, *(each for layer in self.linear for each in layer if each is not None)]


def _linear(layer: nn.Linear) -> Linear:
    return Linear(layer.weight, layer.bias)


def _norm(layer: Any) -> Norm:
    return Norm(layer.weight, 0, layer.variance_epsilon)
