"""Estimates a run's memory from its models' shapes, and sets the default budgets by it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from burnish import launcher
from burnish.config.online import OnlineSettings
from burnish.config.settings import Settings
from burnish.model import chunked, quantised
from burnish.model.device import tensor_dtype, total_memory
from burnish.model.kernel import int16, kernel_name, pieces
from burnish.model.size import Size
from burnish.rewards import Rewards
from burnish.rollout.engine import LASTING_BYTES

GB = 1e9
# Python, torch and the tokenizer on a CPU; the driver's context and workspaces elsewhere.
RUNTIME = 0.6 * GB
USABLE_SHARE = 0.85
# Larger micro-batches are little faster a token, and take more memory.
CPU_TOKENS, DEVICE_TOKENS, FEWEST_TOKENS = 512, 8192, 128
# A plain stack keeps far less of a token, and gains by rounding its weights for fewer passes.
STACK_TOKENS = 1536
CPU_CACHE_GB, LEAST_CACHE_GB = 1.0, 0.1
# Sampling's products, with int16's copy of the weights, get at most this many times the weights' memory.
# That is about 1,600 tokens of a 135M model, and 2,600 in int16.
REPLAY_WEIGHTS = 2.5
# How much more transformers' own norms and activations keep, by the bytes of a number, as counted on Qwen3.
UNFUSED_FACTORS = {2: 1.6, 4: 1.25}
# Without the C kernel, float32 attends in masked calls, which keep about this many more copies
# of each key and value.
MASKED_COPIES = 3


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
    total: float
    """The bytes that the device has."""
    quantize: str | None = None
    is_fused: bool = True
    in_int16: bool = False
    has_reference: bool = False
    moves_reference: bool = False
    is_trained: bool = True
    samples: bool = False
    token_budget: int = 0
    cache_gb: float = 0.0
    replay_gb: float = 0.0
    step_tokens: float = math.inf
    """Those that one process trains on in a step."""
    longest: float = 0
    """The tokens that cannot be split among micro-batches."""
    sampled_tokens: float = math.inf
    """Those that it would cache at once, were there no budget."""

    @classmethod
    def of(
        cls,
        settings: Settings,
        rewards: Rewards | None,
        scorers: Iterable[str] = (),
        frozen: Iterable[str] = (),
        dtype_is_open: bool = False,
        **use: Any,
    ) -> Self:
        """With the budgets that suit the device, and in int16 if that does, where the settings are open."""

        def sizes(*names: str) -> list[Size]:
            return [Size.of(name, settings.trust_remote_code) for name in names]

        device = torch.device(settings.device)
        has_c_kernel = device.type == "cpu" and settings.dtype != "bfloat16" and kernel_name() != "torch"
        footprint = cls(
            trained=sizes(settings.model, *scorers),
            frozen=sizes(*frozen),
            rewards=sizes(*rewards.models.values()) if rewards else [],
            lora_rank=settings.lora_rank or 0,
            quantize=settings.quantize,
            shards=launcher.count() if settings.shard else 1,
            on_cpu=device.type == "cpu",
            total=settings.device_gb * GB if settings.device_gb else total_memory(device),
            number_bytes=tensor_dtype(settings.dtype).itemsize,
            in_int16=settings.dtype == "int16",
            is_fused=has_c_kernel or pieces.is_offered(device),
            samples=isinstance(settings, OnlineSettings) or rewards is not None,
            moves_reference=settings.moves_reference,
            **use,
        ).with_budgets()
        footprint = replace(footprint, cache_gb=settings.cache_gb or footprint.cache_gb)
        is_plain = has_c_kernel and footprint.is_trained and not (settings.shard or settings.quantize)
        if is_plain and dtype_is_open and (rounded := replace(footprint, in_int16=True))._gains:
            footprint = replace(rounded, token_budget=rounded.with_budgets().token_budget)
        asked = replace(footprint, token_budget=settings.token_budget or footprint.token_budget)
        if not (is_plain and isinstance(settings, OnlineSettings)):
            return asked
        # In int16, what is replayed shows in the result, so it must not follow from a given token budget.
        suited = (footprint if footprint.in_int16 else asked)._suited_replay_gb
        return replace(asked, replay_gb=suited if settings.replay_gb is None else settings.replay_gb)

    def standing(self) -> dict[str, float]:
        has_copy = self.has_reference and not (self.lora_rank or self.moves_reference)
        frozen = [*self.frozen, self.trained[0]] if has_copy else self.frozen
        weights = 4.0 * (self._parameters + (self._trainable if self.lora_rank else 0))
        weights += sum(4 * each.in_towers for each in self.trained)
        if (self.lora_rank or not self.is_trained) and self.shards == 1:
            weights -= sum(each.in_layers + each.in_experts for each in self.trained) * (
                4 - self.number_bytes
            )
        if self.quantize:
            spared = self.number_bytes - quantised.BYTES[self.quantize]
            weights -= spared * sum(each.quantisable for each in self.trained)
        return {
            "weights": weights / self.shards,
            "optimiser": 8 * self._trainable / self.shards,
            "frozen models": sum(map(self._frozen_bytes, frozen))
            + sum(2 * each.vocabulary * each.width for each in self.frozen if self.in_int16)  # Rounded heads.
            + (4 * self._trainable if self.moves_reference else 0)
            + sum(4 * e.parameters - (4 - self.number_bytes) * e.in_layers for e in self.rewards),
            "rounded copy": self._rounded_copy,
            "kept from sampling": self._kept_from_sampling,
            "runtime": RUNTIME,
        }

    def training(self) -> dict[str, float]:
        policy = self.trained[0]
        tokens = min(self.token_budget, self.step_tokens, self.longest_pass if self.in_int16 else math.inf)
        chunk = chunked.CPU_CHUNK_LOGITS if self.on_cpu else chunked.DEVICE_CHUNK_LOGITS
        # In int16 the budget splits no pass, so it does not bound the logits.
        scored = max(tokens, min(self.step_tokens, self.cpu_tokens)) if self.in_int16 else tokens
        logits = min(scored * policy.vocabulary, chunked.KEPT_LOGITS) + min(scored * policy.vocabulary, chunk)
        if self.on_cpu:  # It reduces a chunk in place, a few tokens at a time.
            logits = min(logits, (scored + chunked.CPU_PIECE_TOKENS) * policy.vocabulary)
        # The embeddings, and two layers, are whole while they are used, as are their gradients and buffers.
        outside = policy.outside_layers + 2 * policy.largest_layer
        return {
            "gradients": 4 * self._trainable / self.shards,
            "activations": tokens * self.token_bytes + self._recomputing + 4 * logits,
            "layers in use": (3 * self.number_bytes + 8) * outside if self.shards > 1 else 0,
            "narrow copy": self._narrow_copy,
        }

    def sampling(self) -> dict[str, float]:
        wanted = self.sampled_tokens * self.cached_token_bytes
        if self.sampled_tokens and self.trained[0].is_hybrid:  # Its states may well take all of the budget.
            wanted = math.inf
        return {
            "gathered copy": self.number_bytes * self._parameters if self.shards > 1 else 0,
            "narrow copy": self._narrow_copy,
            "keys and values": min(self.cache_gb * GB, wanted),
        }

    def peak(self) -> float:
        phases = (sum(self.training().values()), sum(self.sampling().values()))
        return sum(self.standing().values()) + max(phases)

    def soon_needed(self) -> float:
        """What an ordinary step on a CPU adds to the loaded models. A high cap or budget may go unused."""
        ordinary = replace(self, token_budget=min(self.token_budget, self.cpu_tokens), longest=0)
        return self.standing()["optimiser"] + self._rounded_copy + sum(ordinary.training().values())

    def fits(self) -> bool:
        return self.peak() <= self.total

    def with_budgets(self) -> Self:
        """The token budget and the cache that suit the device."""
        spare = USABLE_SHARE * self.total - sum(self.standing().values())
        most = self.cpu_tokens if self.on_cpu else DEVICE_TOKENS
        needs = replace(self, token_budget=most, step_tokens=math.inf, cache_gb=0.0)
        spared = self.token_bytes - (self._recomputed_token_bytes if self.in_int16 else 0)
        tokens = most - max(sum(needs.training().values()) - spare, 0) / max(spared, 1)
        cache_gb = math.floor((spare - sum(needs.sampling().values())) / GB * 10) / 10
        cache_gb = min(cache_gb, CPU_CACHE_GB) if self.on_cpu else cache_gb
        tokens = max(int(tokens) // 64 * 64, FEWEST_TOKENS)
        return replace(self, token_budget=tokens, cache_gb=max(cache_gb, LEAST_CACHE_GB))

    @property
    def cpu_tokens(self) -> int:
        return STACK_TOKENS if self._is_stack else CPU_TOKENS

    @property
    def longest_pass(self) -> float:
        """Of those that the token budget cannot split. In int16 it splits none."""
        return max(self.longest, min(self.cpu_tokens, self.step_tokens)) if self.in_int16 else self.longest

    @property
    def cached_token_bytes(self) -> int:
        return self.number_bytes * self.trained[0].cached

    @property
    def _is_stack(self) -> bool:
        is_whole = self.is_trained and not self.lora_rank and self.shards == 1
        return self.in_int16 and is_whole and all(each.kept_in_stack for each in self.trained)

    @property
    def _gains(self) -> bool:
        """By int16, whose copy of the weights must not be what a run runs out of memory by."""
        is_wide = self.trained[0].width >= int16.NARROWEST
        return int16.is_faster() and is_wide and self.peak() <= USABLE_SHARE * self.total

    @property
    def _suited_replay_gb(self) -> float:
        most = REPLAY_WEIGHTS * 4 * self._parameters - self._rounded_copy
        spare = min(USABLE_SHARE * self.total - self.peak(), most)
        return float(f"{max(spare, 0) / GB:.3g}")

    @property
    def _rounded_copy(self) -> int:
        """Of the weights that sampling multiplies by."""
        policy = self.trained[0]
        is_made = self.in_int16 and self.samples
        return 2 * (policy.in_layers + policy.vocabulary * policy.width) if is_made else 0

    @property
    def _kept_from_sampling(self) -> float:
        """Its products, and the pages that last."""
        if not self.replay_gb:
            return 0
        policy, pages = self.trained[0], self.sampled_tokens * self.cached_token_bytes
        products = (
            (2 if self.in_int16 else 4) * self.sampled_tokens * (policy.layer_outputs + policy.vocabulary)
        )
        return min(self.replay_gb * GB, products) + (pages if pages <= LASTING_BYTES else 0)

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
        """Autocast's, of the weights that train and of a frozen head."""
        if self.number_bytes == 4 or self.shards > 1:
            return 0
        policy, is_frozen = self.trained[0], self.lora_rank or not self.is_trained
        return self.number_bytes * (self._trainable + (policy.vocabulary * policy.width if is_frozen else 0))

    @property
    def token_bytes(self) -> float:
        """What the backward pass keeps of a token. Each block keeps the residual stream twice, in float32."""
        if self._is_stack:
            return sum(4 * each.kept_in_stack + 8 * each.width * each.layers for each in self.trained)
        fused = sum(self.number_bytes * each.kept + 8 * each.width * each.layers for each in self.trained)
        if self.number_bytes == 4 and not (self.on_cpu and self.is_fused):
            fused += sum(4 * MASKED_COPIES * each.cached for each in self.trained)
        return fused if self.is_fused else fused * UNFUSED_FACTORS[self.number_bytes]

    @property
    def _recomputing(self) -> float:
        return max(self.longest_pass - self.token_budget, 0) * self._recomputed_token_bytes

    @property
    def _recomputed_token_bytes(self) -> float:
        """A token over the budget keeps the inputs of the layers that run again, and then all of one."""
        inputs = sum(4 * each.width * each.layers for each in self.trained)
        return inputs + self.token_bytes / self.trained[0].layers

    def _frozen_bytes(self, size: Size) -> int:
        is_compact = self.on_cpu and size.is_published_narrow and kernel_name() != "torch"
        halved = size.in_layers + size.in_experts if self.number_bytes < 4 else size.in_layers * is_compact
        return 4 * (size.parameters + size.in_towers) - 2 * halved
