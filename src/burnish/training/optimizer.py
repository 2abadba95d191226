"""AdamW with clipping and a schedule. Its state is plain tensors keyed by parameter name."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, distributed, nn

from burnish import launcher
from burnish.config.settings import Settings
from burnish.distributed import processes
from burnish.distributed.slices import as_part_of, is_sharded, local, own_slice
from burnish.model.kernel import new_gradients

SETTLING_PEAK, SETTLING_STEPS = 3, 4


def lr_factor(schedule: str, steps_done: int, warmup_steps: int, steps: int) -> float:
    """The share of the peak rate for the next step, as transformers counts it: warm-up starts at 0."""
    if steps_done < warmup_steps:
        return steps_done / warmup_steps
    if schedule == "settling":
        falling = math.sqrt(SETTLING_STEPS / (SETTLING_STEPS + steps_done - warmup_steps))
        return max(falling, 1 / SETTLING_PEAK)
    progress = (steps_done - warmup_steps) / max(steps - warmup_steps, 1)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        schedule
    ]


class Optimizer:
    def __init__(self, parameters: dict[str, tuple[nn.Parameter, float]], settings: Settings) -> None:
        """Each parameter comes with its peak learning rate."""
        self._whole = {name: parameter for name, (parameter, _) in parameters.items()}
        self._parameters = {name: local(parameter) for name, parameter in self._whole.items()}
        """What this process updates: its slice of a sharded parameter, and all of any other."""
        self._sharded = {name for name, parameter in self._whole.items() if is_sharded(parameter)}
        self._max_norm = settings.max_grad_norm or math.inf
        alike = defaultdict[tuple[float, float], list[Tensor]](list)
        for name, (parameter, peak_lr) in parameters.items():
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            alike[peak_lr, decay].append(self._parameters[name])
        self._adamw = torch.optim.AdamW(
            [{"params": each, "peak_lr": lr, "weight_decay": decay} for (lr, decay), each in alike.items()],
            betas=(settings.adam_beta1, settings.adam_beta2),
            fused=True,
        )
        # Made now, so that the first step needs as much memory as any, and a run that does not fit says so.
        for each in self._parameters.values():
            moments = {key: torch.zeros_like(each) for key in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[each] = {"step": each.new_zeros((), dtype=torch.float32), **moments}

    def sum_gradients(self) -> None:
        """Over the processes, one with nothing to add included."""
        pending = []
        for name, parameter in self._parameters.items():
            if name in self._sharded:
                mean = self._whole[name].grad
                parameter.grad = None if mean is None else local(mean).mul_(launcher.count())
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            group = processes.tensor_group(parameter.device)
            pending.append(distributed.all_reduce(parameter.grad, group=group, async_op=True))
        for each in pending:
            each.wait()

    def gradient_norm(self) -> float:
        """Each process measures its slices, and the first also what they all hold."""
        names = [name for name in self._parameters if name in self._sharded or processes.is_first()]
        gradients = [grad for name in names if (grad := self._parameters[name].grad) is not None]
        return math.hypot(*processes.gather(lambda: float(nn.utils.get_total_norm(gradients))))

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
        tensors = [*self._parameters.values(), *map(local, self.state().values())]
        ends = (end for each in tensors if each.numel() for end in each.detach().aminmax())
        return all(processes.gather(lambda: all(map(math.isfinite, ends))))

    def clear_gradients(self) -> None:
        for parameter in (*self._parameters.values(), *self._whole.values()):
            parameter.grad = None

    def new_gradients(self, overwritten: Iterable[Tensor]) -> AbstractContextManager[None]:
        """Around an update's backward passes. It drops what a failed attempt has left."""
        self.clear_gradients()
        return new_gradients(self._parameters.values(), overwritten)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value if key == "step" else as_part_of(self._whole[name], value)
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state[parameter].items()
        }

    def load(self, state: Iterable[tuple[str, Tensor]]) -> None:
        for path, value in state:
            name, _, key = path.rpartition("/")
            if name not in self._parameters:  # Format 1 also has the moments of a tower, which are all zero.
                continue
            part = own_slice(value) if name in self._sharded and key != "step" else value
            self._adamw.state[self._parameters[name]][key].copy_(part)
