"""Counts what a model holds, from its config and without its weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification
from transformers.pytorch_utils import Conv1D

from burnish.model import family, frozen, hub, locating, stack
from burnish.model.published import AutoModelForText

# About how often transformers' own scans keep each channel of a token for the backward pass.
MIXER_COPIES = 10


@dataclass(frozen=True)
class Size:
    """A model's shape. Every figure counts numbers, not bytes."""

    parameters: int
    """Those that text passes through."""
    in_towers: int
    in_experts: int
    """The weights of a mixture's fused experts."""
    quantisable: int
    in_layers: int
    """The weights of the linear layers below the head."""
    layer_edges: int
    """The inputs and outputs of those layers. An adapter has its rank times as many weights."""
    layer_outputs: int
    expert_edges: int
    """The inputs and outputs of each of a mixture's fused experts, which an adapter has weights for too."""
    is_hybrid: bool
    cached: int
    """A token's keys and values."""
    kept: int
    """What the fused layers keep of a token for the backward pass, apart from the residual stream."""
    kept_in_stack: int
    """The same in a plain stack, were no product replayed. 0 for any other model."""
    vocabulary: int
    width: int
    layers: int
    outside_layers: int
    largest_layer: int
    is_published_narrow: bool

    @classmethod
    def of(cls, name: str, trust_remote_code: bool) -> Self:
        whole = hub.load_config(name, trust_remote_code=trust_remote_code)
        is_narrow, config = whole.dtype == torch.bfloat16, whole.get_text_config()
        auto_class: Any = AutoModelForText if family.is_causal(whole) else AutoModelForSequenceClassification
        with locating.reading(name, "config"), torch.device("meta"):
            model = auto_class.from_config(whole, trust_remote_code=trust_remote_code)
        body = family.text_body(model)
        modules = [each for each in body.modules() if isinstance(each, nn.Linear | Conv1D)]
        linear = [each.weight if isinstance(each, nn.Linear) else each.weight.T for each in modules]
        blocks, experts = family.blocks_of(body), family.fused_experts(body).values()
        is_stack = stack.is_plain(family.below_the_head(model))
        in_towers = sum(each.numel() for each in family.tower_parameters(model))
        parameters = _count(model) - in_towers
        vocabulary, width = model.get_input_embeddings().weight.shape
        layers = family.layer_configs(config)
        mixers = {each.layer_idx: each for each in family.mixers_of(body)}
        attending = [each for number, each in enumerate(layers) if number not in mixers]
        return cls(
            parameters=parameters,
            in_towers=in_towers,
            in_experts=sum(each.numel() for each in experts),
            quantisable=sum(each.weight.numel() for each in frozen.quantisable(model).values()),
            is_hybrid=bool(mixers),
            in_layers=sum(each.numel() for each in linear),
            layer_edges=sum(sum(each.shape) for each in linear),
            layer_outputs=sum(map(len, linear)),
            expert_edges=sum(len(each) * sum(each.shape[1:]) for each in experts),
            cached=sum(2 * family.attention_widths(each, width)[1] for each in attending),
            kept=sum(_kept_by(blocks[-1] if blocks else nn.Module(), each, width) for each in layers)
            + sum(map(_kept_by_mixer, mixers.values())),
            kept_in_stack=sum(map(_kept_in_stack, blocks)) if is_stack else 0,
            vocabulary=vocabulary,
            width=width,
            layers=len(layers),
            outside_layers=parameters - sum(map(_count, blocks)),
            largest_layer=max(map(_count, blocks), default=0),
            is_published_narrow=is_narrow,
        )


def _kept_by(block: nn.Module, config: Any, width: int) -> int:
    (queries, keys), inner = family.attention_widths(config, width), family.inner_width(config, width)
    parts = dict(block.named_modules())
    norms = [len(each) for name, each in block.named_parameters() if name.endswith("norm.weight")]
    # Two norms read the residual stream. Any others read the heads, or what a layer has put out.
    others = sum(width if size == width else (queries + keys) // 2 for size in norms) - 2 * width
    is_swiglu = any(name.endswith("gate_proj") for name in parts) and any(
        "SiLU" in type(each).__name__ for each in parts.values()
    )
    # Unless it is fused, the activation keeps its result too.
    return 2 * width + max(others, 0) + 2 * (queries + keys) + (3 if is_swiglu else 4) * inner


def _kept_in_stack(block: Any) -> int:
    attention = block.self_attn
    heads = attention.q_proj.out_features + attention.k_proj.out_features
    # SwiGLU's two inputs take half a number each.
    return (3 if hasattr(attention, "q_norm") else 2) * heads + block.mlp.up_proj.out_features


def _kept_by_mixer(mixer: nn.Module) -> int:
    channels = sum(each.in_channels for each in mixer.children() if isinstance(each, nn.Conv1d))
    return MIXER_COPIES * channels


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
