"""Counts what a model holds, from its config and without its weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from burnish.model import adapters, family, hub


@dataclass(frozen=True)
class Size:
    """A model's shape. Every figure counts numbers, not bytes."""

    parameters: int
    in_layers: int
    """The weights of the linear layers below the head."""
    layer_edges: int
    """The inputs and outputs of those layers. An adapter has its rank times as many weights, and the
    backward pass keeps about as many numbers of each token."""
    expert_edges: int
    """The same of each of a mixture's fused experts, which an adapter has weights for too."""
    cached: int
    """A token's keys and values."""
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
        auto_class: Any = (
            AutoModelForCausalLM if family.is_causal(whole) else AutoModelForSequenceClassification
        )
        with hub.reading(name, "config"), torch.device("meta"):
            model = auto_class.from_config(whole, trust_remote_code=trust_remote_code)
        linear = [each.weight for each in model.base_model.modules() if isinstance(each, nn.Linear | Conv1D)]
        blocks = [_count(each) for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        parameters = _count(model)
        vocabulary, width = model.get_input_embeddings().weight.shape
        return cls(
            parameters=parameters,
            in_layers=sum(each.numel() for each in linear),
            layer_edges=sum(sum(each.shape) for each in linear),
            expert_edges=sum(
                len(each) * sum(each.shape[1:]) for each in adapters.fused_experts(model).values()
            ),
            cached=family.cached_numbers(config, width),
            vocabulary=vocabulary,
            width=width,
            layers=max(len(blocks), 1),
            outside_layers=parameters - sum(blocks),
            largest_layer=max(blocks, default=0),
            is_published_narrow=is_narrow,
        )


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
