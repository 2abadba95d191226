"""AdamW with clipping and a schedule. Its state is plain tensors keyed by parameter name."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from burnish.config.settings import Settings


def lr_factor(schedule: str, steps_done: int, warmup_steps: int, steps: int) -> float:
    """The share of the peak rate for the next step, as transformers counts it: warm-up starts at 0."""
    if steps_done < warmup_steps:
        return steps_done / warmup_steps
    progress = (steps_done - warmup_steps) / max(steps - warmup_steps, 1)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        schedule
    ]


class Optimizer:
    def __init__(self, parameters: dict[str, tuple[nn.Parameter, float]], settings: Settings) -> None:
        """Each parameter comes with its peak learning rate."""
        self._parameters = {name: parameter for name, (parameter, _) in parameters.items()}
        self._max_norm = settings.max_grad_norm or math.inf
        alike = defaultdict[tuple[float, float], list[nn.Parameter]](list)
        for parameter, peak_lr in parameters.values():
            alike[peak_lr, settings.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
        self._adamw = torch.optim.AdamW(
            [{"params": each, "peak_lr": lr, "weight_decay": decay} for (lr, decay), each in alike.items()],
            betas=(settings.adam_beta1, settings.adam_beta2),
            fused=True,
        )
        # Made now, so that the first step needs as much memory as any, and a run that does not fit says so.
        for each in self._parameters.values():
            moments = {key: torch.zeros_like(each) for key in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[each] = {"step": each.new_zeros((), dtype=torch.float32), **moments}

    def gradient_norm(self) -> float:
        gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
        return float(nn.utils.get_total_norm(gradients))

    def step(self, share_of_peak_lr: float, gradient_norm: float) -> None:
        parameters = self._parameters.values()
        if gradient_norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(
                parameters, self._max_norm, torch.tensor(gradient_norm, device="cpu")
            )
        for parameter in parameters:
            # Skipped groups leave no gradient where training them would leave zeros, and Adam moves on zeros.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for group in self._adamw.param_groups:
            group["lr"] = group["peak_lr"] * share_of_peak_lr
        self._adamw.step()

    def is_finite(self) -> bool:
        """Of the weights and of Adam's moments. An update can overflow although its gradient did not."""
        tensors = [*self._parameters.values(), *self.state().values()]
        return all(math.isfinite(end) for each in tensors if each.numel() for end in each.detach().aminmax())

    def clear_gradients(self) -> None:
        self._adamw.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state[parameter].items()
        }

    def load(self, state: Iterable[tuple[str, Tensor]]) -> None:
        for path, value in state:
            name, _, key = path.rpartition("/")
            parameter = self._parameters[name]
            self._adamw.state[parameter][key].copy_(value)
