"""The terms that policy-gradient losses are made of. Each takes and returns one value a token."""

import torch
from torch import Tensor


def clipped_surrogate(ratio: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    """PPO's loss: no gradient once the ratio has left [1 - low, 1 + high] in the advantage's direction."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def clipped_weight(ratio: Tensor, advantage: Tensor, logp: Tensor, low: float, high: float) -> Tensor:
    """CISPO's loss: every token keeps its gradient, and only the importance weight is clipped."""
    return -ratio.detach().clamp(1 - low, 1 + high) * advantage * logp


def kl_estimate(logp: Tensor, reference_logp: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = reference - policy: never negative, and the KL in expectation."""
    difference = reference_logp - logp
    return torch.expm1(difference) - difference
