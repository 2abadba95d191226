"""Estimates a run's memory from its models' shapes, and sets the default budgets by it."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from burnish.model import adapters, head, hub
from burnish.model.kernel import kernel_name

GB = 1e9
# Python, torch and the tokenizer on a CPU; the driver's context and workspaces elsewhere.
RUNTIME = 0.6 * GB
USABLE_SHARE = 0.85
# Larger micro-batches are no faster a token.
CPU_TOKENS, DEVICE_TOKENS, FEWEST_TOKENS = 512, 8192, 128
CPU_CACHE_GB, LEAST_CACHE_GB = 1.0, 0.1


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
    outside_layers: int
    largest_layer: int
    is_published_narrow: bool

    @classmethod
    def of(cls, name: str, trust_remote_code: bool) -> Self:
        whole = hub.load_config(name, trust_remote_code=trust_remote_code)
        is_narrow, config = whole.dtype == torch.bfloat16, whole.get_text_config()
        auto_class: Any = AutoModelForCausalLM if hub.is_causal(whole) else AutoModelForSequenceClassification
        with hub.reading(name, "config"), torch.device("meta"):
            model = auto_class.from_config(whole, trust_remote_code=trust_remote_code)
        linear = [each.weight for each in model.base_model.modules() if isinstance(each, nn.Linear | Conv1D)]
        blocks = [_count(each) for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        parameters = _count(model)
        vocabulary, width = model.get_input_embeddings().weight.shape
        layers = getattr(config, "num_hidden_layers", 1)
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = getattr(config, "head_dim", None) or width // heads
        return cls(
            parameters=parameters,
            in_layers=sum(each.numel() for each in linear),
            layer_edges=sum(sum(each.shape) for each in linear),
            expert_edges=sum(
                len(each) * sum(each.shape[1:]) for each in adapters.fused_experts(model).values()
            ),
            cached=2 * layers * (getattr(config, "num_key_value_heads", None) or heads) * head_size,
            vocabulary=vocabulary,
            outside_layers=parameters - sum(blocks),
            largest_layer=max(blocks, default=0),
            is_published_narrow=is_narrow,
        )


@dataclass(frozen=True)
class Footprint:
    """What one process holds."""

    trained: list[Size]
    """The policy first."""
    frozen: list[Size]
    rewards: list[Size]
    has_reference: bool
    lora_rank: int
    shards: int
    on_cpu: bool
    number_bytes: int
    """Of the arithmetic."""
    is_trained: bool = True
    token_budget: int = 0
    cache_gb: float = 0.0
    step_tokens: float = math.inf
    """Those that one process trains on in a step."""
    sampled_tokens: float = math.inf
    """Those that it would cache at once, were there no budget."""

    def standing(self) -> dict[str, float]:
        frozen = self.frozen + self.trained[:1] * (self.has_reference and not self.lora_rank)
        narrowed = sum(each.in_layers for each in self.trained) * (4 - self.number_bytes)
        saved = narrowed if (self.lora_rank or not self.is_trained) and self.shards == 1 else 0
        return {
            "weights": (4 * (self._parameters + self._trainable * bool(self.lora_rank)) - saved)
            / self.shards,
            "optimiser": 8 * self._trainable / self.shards,
            "frozen models": sum(map(self._frozen_bytes, frozen))
            + sum(4 * e.parameters - (4 - self.number_bytes) * e.in_layers for e in self.rewards),
            "runtime": RUNTIME,
        }

    def training(self) -> dict[str, float]:
        policy, tokens = self.trained[0], min(self.token_budget, self.step_tokens)
        chunk = head.CPU_CHUNK_LOGITS if self.on_cpu else head.DEVICE_CHUNK_LOGITS
        logits = min(tokens * policy.vocabulary, head.KEPT_LOGITS) + min(tokens * policy.vocabulary, chunk)
        # The embeddings, and two layers, are whole while they are used, as are their gradients and buffers.
        outside = policy.outside_layers + 2 * policy.largest_layer
        return {
            "gradients": 4 * self._trainable / self.shards,
            "activations": tokens * self._token_bytes + 4 * logits,
            "layers in use": (3 * self.number_bytes + 8) * outside * (self.shards > 1),
            "narrow copy": self._narrow_copy,
        }

    def sampling(self) -> dict[str, float]:
        wanted = self.sampled_tokens * self.trained[0].cached * self.number_bytes
        return {
            "gathered copy": self.number_bytes * self._parameters * (self.shards > 1),
            "narrow copy": self._narrow_copy,
            "keys and values": min(self.cache_gb * GB, wanted),
        }

    def peak(self) -> float:
        phases = (sum(self.training().values()), sum(self.sampling().values()))
        return sum(self.standing().values()) + max(phases)

    def budgets(self, total: float) -> tuple[int, float]:
        """The token budget and the cache that suit a device with this much memory."""
        spare = USABLE_SHARE * total - sum(self.standing().values())
        most = CPU_TOKENS if self.on_cpu else DEVICE_TOKENS
        needs = replace(self, token_budget=most, step_tokens=math.inf, cache_gb=0.0)
        tokens = most - max(sum(needs.training().values()) - spare, 0) / max(self._token_bytes, 1)
        cache_gb = math.floor((spare - sum(needs.sampling().values())) / GB * 10) / 10
        cache_gb = min(cache_gb, CPU_CACHE_GB) if self.on_cpu else cache_gb
        return max(int(tokens) // 64 * 64, FEWEST_TOKENS), max(cache_gb, LEAST_CACHE_GB)

    @property
    def _parameters(self) -> int:
        return sum(each.parameters for each in self.trained)

    @property
    def _trainable(self) -> int:
        if not self.is_trained:
            return 0
        edges = sum(each.layer_edges + each.expert_edges for each in self.trained)
        return self.lora_rank * edges or self._parameters

    @property
    def _narrow_copy(self) -> int:
        """Autocast's, of the weights that train."""
        return self.number_bytes * self._trainable * (self.number_bytes < 4 and self.shards == 1)

    @property
    def _token_bytes(self) -> int:
        return self.number_bytes * sum(each.layer_edges for each in self.trained)

    def _frozen_bytes(self, size: Size) -> int:
        is_compact = self.on_cpu and size.is_published_narrow and kernel_name() != "torch"
        return 4 * size.parameters - 2 * size.in_layers * (is_compact or self.number_bytes < 4)


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
