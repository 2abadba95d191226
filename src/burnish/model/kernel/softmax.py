"""What sampling and training need of a softmax over the vocabulary, without its log-probabilities' array."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from burnish.model.kernel import cpu


class Softmax:
    """The distribution of each row of `logits` [rows, vocabulary] at a temperature, outside autograd."""

    def __init__(self, logits: Tensor, temperature: float) -> None:
        self._logits, self._temperature = logits.detach().contiguous(), temperature
        self._native = cpu.takes(logits, multiple=1)
        if self._native:
            self._summary = logits.new_empty(len(logits), 3)
            self._scalars = (cpu.lanes, *logits.shape, temperature)
            cpu.call(cpu.native.summarise_softmax, self._scalars, self._logits, self._summary)
        else:
            self._logps = (self._logits if temperature == 1 else self._logits / temperature).log_softmax(-1)

    def logps(self, tokens: Tensor, rows: Tensor | None = None) -> Tensor:
        """Of `tokens` [n, 1]: one in each row, or in each of `rows` [n]."""
        values = self._logits if self._native else self._logps
        picked = values.gather(1, tokens) if rows is None else values[rows[:, None], tokens]
        if not self._native:
            return picked
        summary = self._summary if rows is None else self._summary[rows]
        return (picked - summary[:, :1]) / self._temperature - summary[:, 1:2]

    def probabilities(self, factors: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """[rows, vocabulary], with each row multiplied by its factor. `out` may be the logits themselves."""
        if not self._native:
            out = torch.exp(self._logps, out=out)
            return out if factors is None else out.mul_(factors[:, None])
        factors = self._logits.new_ones(len(self._logits)) if factors is None else factors.contiguous()
        out = torch.empty_like(self._logits) if out is None else out
        tensors = (self._logits, self._summary, factors, out)
        cpu.call(cpu.native.scale_softmax, self._scalars, *tensors)
        return out

    def entropies(self) -> Tensor:
        # Multiplying by a masked token's -inf gives NaN where the entropy's term is 0.
        return self._summary[:, 2] if self._native else -(self._logps.exp() * self._logps).nansum(-1)


def token_logps(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """The log-probability of one token a row, differentiable."""
    return _TokenLogps.apply(logits, tokens[:, None], temperature)  # type: ignore[no-untyped-call]


def logps_leaving_slopes(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """The same outside autograd. Each of the contiguous rows is overwritten with the slope of its result."""
    softmax, steepness = Softmax(logits, temperature), logits.new_full((len(logits), 1), 1 / temperature)
    logps = softmax.logps(tokens[:, None])[:, 0]
    softmax.probabilities(-steepness[:, 0], out=logits).scatter_add_(1, tokens[:, None], steepness)
    return logps


class _TokenLogps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, tokens)
        ctx.temperature = temperature
        return Softmax(logits, temperature).logps(tokens)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, tokens = ctx.saved_tensors
        grad = grad / ctx.temperature
        away = Softmax(logits, ctx.temperature).probabilities(-grad)
        return away.scatter_add_(1, tokens, grad[:, None]), None, None


def softmax_kl(logits: Tensor, fixed: Tensor, temperature: float, *, is_reverse: bool) -> Tensor:
    """Each row's KL from the softmax of `fixed` to that of `logits`, or the reverse. Only `logits` learn."""
    return _SoftmaxKL.apply(logits, fixed, temperature, is_reverse)  # type: ignore[no-untyped-call]


def kl_leaving_slopes(
    logits: Tensor, fixed: Tensor, tokens: Tensor, temperature: float, *, is_reverse: bool
) -> Tensor | None:
    """The same outside autograd, if the kernel takes it. Each contiguous row is overwritten with its slope.

    A row of the result is the KL, and then the log-probability of its token on each side.
    """
    if not (cpu.takes(logits, fixed, multiple=1) and logits.shape == fixed.shape):
        return None
    picked = torch.cat([each.gather(1, tokens[:, None]) for each in (logits, fixed)], 1)
    summary, scalars = logits.new_empty(len(logits), 5), (cpu.lanes, *logits.shape, temperature, is_reverse)
    cpu.call(cpu.native.diverge, scalars, logits, fixed.contiguous(), summary)
    kl, tops, log_totals = summary.split([1, 2, 2], 1)
    return torch.cat([kl, (picked - tops) / temperature - log_totals], 1)


class _SoftmaxKL(torch.autograd.Function):
    """The slope is written out, since autograd would take three times as many passes over the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, fixed: Tensor, temperature: float, is_reverse: bool) -> Tensor:
        own, other = Softmax(logits, temperature), Softmax(fixed, temperature)
        # Log-ratios differ from the logits' gaps by a constant a row, which one token gives.
        first = logits.new_zeros(len(logits), 1, dtype=torch.long)
        gaps = (logits - fixed).div_(temperature) if temperature != 1 else logits - fixed
        log_ratios = gaps.add_(own.logps(first) - other.logps(first) - gaps[:, :1])
        probabilities = own.probabilities()
        if is_reverse:
            terms = log_ratios.mul_(probabilities)
            kl = terms.sum(-1)
            slope = terms.addcmul_(probabilities, kl[:, None], value=-1)
        else:
            weights = other.probabilities()
            kl, slope = -log_ratios.mul_(weights).sum(-1), probabilities.sub_(weights)
        ctx.save_for_backward(slope)
        ctx.temperature = temperature
        return kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * (grad / ctx.temperature)[:, None], None, None, None
