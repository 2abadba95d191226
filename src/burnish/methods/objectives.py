"""The terms that the online methods' losses are made of. Each returns one value a token."""

import math

import torch
from torch import Tensor

from burnish.model.kernel import softmax_kl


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


def divergence(
    student: Tensor, teacher: Tensor, temperature: float, kind: str, teacher_share: float
) -> Tensor:
    """Between two [tokens, vocabulary] arrays of logits: `reverse` KL, `forward` KL or generalised `jsd`."""
    if kind != "jsd":
        return softmax_kl(student, teacher, temperature, is_reverse=kind == "reverse")
    student, teacher = ((each / temperature).log_softmax(-1) for each in (student, teacher))
    mixture = torch.logaddexp(student + math.log(1 - teacher_share), teacher + math.log(teacher_share))
    return teacher_share * _kl(teacher, mixture) + (1 - teacher_share) * _kl(student, mixture)


def _kl(logp: Tensor, logq: Tensor) -> Tensor:
    return (logp.exp() * (logp - logq)).sum(-1)
