"""Estimates a run's memory from its models' shapes, sets the default budgets, and says what would fit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from burnish import launcher
from burnish.config.settings import Settings
from burnish.model import adapters, family, head, hub
from burnish.model.device import total_memory
from burnish.model.kernel import kernel_name
from burnish.rewards import Rewards

GB = 1e9
# Python, torch and the tokenizer on a CPU; the driver's context and workspaces elsewhere.
RUNTIME = 0.6 * GB
USABLE_SHARE = 0.85
# Larger micro-batches are no faster a token.
CPU_TOKENS, DEVICE_TOKENS, FEWEST_TOKENS = 512, 8192, 128
CPU_CACHE_GB, LEAST_CACHE_GB = 1.0, 0.1
SUGGESTED_RANK = 16
MOST_SHARDS = 1024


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
    lora_rank: int
    shards: int
    on_cpu: bool
    number_bytes: int
    """Of the arithmetic."""
    has_reference: bool = False
    is_trained: bool = True
    token_budget: int = 0
    cache_gb: float = 0.0
    step_tokens: float = math.inf
    """Those that one process trains on in a step."""
    sampled_tokens: float = math.inf
    """Those that it would cache at once, were there no budget."""

    @classmethod
    def of(
        cls,
        settings: Settings,
        rewards: Rewards | None,
        scorers: Iterable[str] = (),
        frozen: Iterable[str] = (),
        **use: Any,
    ) -> Self:
        """With the budgets that suit the device, where the settings leave them open."""

        def sizes(*names: str) -> list[Size]:
            return [Size.of(name, settings.trust_remote_code) for name in names]

        device = torch.device(settings.device)
        footprint = cls(
            trained=sizes(settings.model, *scorers),
            frozen=sizes(*frozen),
            rewards=sizes(*rewards.models.values()) if rewards else [],
            lora_rank=settings.lora_rank or 0,
            shards=launcher.count() if settings.shard else 1,
            on_cpu=device.type == "cpu",
            number_bytes=getattr(torch, settings.dtype).itemsize,
            **use,
        )
        tokens, cache_gb = footprint.budgets(total_memory(device))
        return replace(
            footprint, token_budget=settings.token_budget or tokens, cache_gb=settings.cache_gb or cache_gb
        )

    def standing(self) -> dict[str, float]:
        has_copy = self.has_reference and not self.lora_rank
        frozen = [*self.frozen, self.trained[0]] if has_copy else self.frozen
        weights = 4 * (self._parameters + (self._trainable if self.lora_rank else 0))
        if (self.lora_rank or not self.is_trained) and self.shards == 1:
            weights -= sum(each.in_layers for each in self.trained) * (4 - self.number_bytes)
        return {
            "weights": weights / self.shards,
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
            "layers in use": (3 * self.number_bytes + 8) * outside if self.shards > 1 else 0,
            "narrow copy": self._narrow_copy,
        }

    def sampling(self) -> dict[str, float]:
        wanted = self.sampled_tokens * self.trained[0].cached * self.number_bytes
        return {
            "gathered copy": self.number_bytes * self._parameters if self.shards > 1 else 0,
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
        return self.number_bytes * self._trainable if self.number_bytes < 4 and self.shards == 1 else 0

    @property
    def _token_bytes(self) -> int:
        return self.number_bytes * sum(each.layer_edges for each in self.trained)

    def _frozen_bytes(self, size: Size) -> int:
        is_compact = self.on_cpu and size.is_published_narrow and kernel_name() != "torch"
        return 4 * size.parameters - (2 * size.in_layers if is_compact or self.number_bytes < 4 else 0)


def describe(footprint: Footprint, total: float) -> str:
    parts = {
        "throughout": footprint.standing(),
        "while training": footprint.training(),
        "while sampling": footprint.sampling(),
    }
    lines = [f"Memory, estimated: {footprint.peak() / GB:.1f} GB a process, of {total / GB:.1f} GB."]
    for when, sizes in parts.items():
        if listed := [f"{name} {size / GB:.2f}" for name, size in sizes.items() if size >= 0.005 * GB]:
            lines.append(f"  {when:<16}{', '.join(listed)}")
    return "\n".join(lines)


def shortfall(footprint: Footprint, total: float, processes: int) -> str | None:
    """None if the run fits. Otherwise the changes that would make it."""
    if footprint.peak() <= total:
        return None
    lean = replace(footprint, token_budget=FEWEST_TOKENS, cache_gb=LEAST_CACHE_GB)
    changes = {f"--token-budget {FEWEST_TOKENS} --cache-gb {LEAST_CACHE_GB}": lean}
    if not footprint.lora_rank:
        changes[f"--lora-rank {SUGGESTED_RANK}"] = replace(lean, lora_rank=SUGGESTED_RANK)
    counts = range(max(processes, 2), MOST_SHARDS)
    if count := next((each for each in counts if replace(lean, shards=each).peak() <= total), None):
        changes[f"--shard on {count} devices of this size"] = replace(lean, shards=count)
    fitting = [f"{way} ({each.peak() / GB:.1f} GB)" for way, each in changes.items() if each.peak() <= total]
    return (
        f"The run needs about {footprint.peak() / GB:.1f} GB a process, and there are {total / GB:.1f} GB. "
        + (f"It would fit with {', or with '.join(fitting)}." if fitting else "Take a smaller model.")
    )


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
