"""The one attention function that transformers' model classes call on the fast path.

A forward pass is a single row of tokens with explicit positions. What each token may attend to is
decided by a `Plan`, which travels to every layer as a keyword argument.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from burnish.model.mixers import Mixer

HOOK = "burnish"


@dataclass(slots=True)
class Scoring:
    """How one layer turns queries and keys into attention weights."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    @property
    def is_plain(self) -> bool:
        """Whether a fused kernel, given a mask, can do it."""
        return self.softcap is None and self.sinks is None

    def weights(self, products: Tensor, mask: Tensor) -> Tensor:
        """Softmax of `products` [..., heads, queries, keys] under an additive mask."""
        if self.softcap is None:
            scores = torch.add(mask, products, alpha=self.scale)
        else:
            scores = torch.tanh(products.float() * (self.scale / self.softcap)) * self.softcap + mask
        if self.sinks is None:
            return scores.softmax(-1).to(products.dtype)
        sinks = self.sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].to(products.dtype)


class Plan(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attention for one layer. All four tensors are [tokens, heads, head size]."""

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        """Runs a layer that carries a state. Both tensors are [tokens, features]."""


def additive_mask(visible: Tensor) -> Tensor:
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, -torch.inf)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    plan: Plan,
    windows: list[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, windows[layer], softcap, s_aux)
    # Under autocast, rotary embeddings promote queries and keys to fp32 while values stay low.
    query, key, value = (part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return plan.attend(query, key, value, scoring).unsqueeze(0), None


AttentionInterface.register(HOOK, _attend)
