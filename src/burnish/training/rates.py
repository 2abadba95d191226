"""The learning rate of a run that is given none. docs/methods.md has the sweep behind it."""

from typing import Any

from burnish.training.method import Method

SWEPT_PARAMETERS = 135e6
LORA_FACTOR = 10
# Published sweeps of LoRA find most runs diverging at three times this.
HIGHEST_LORA_RATE = 1e-3


def default_rate(method: Method[Any], parameters: int, is_lora: bool) -> float:
    rate = method.default_lr * (LORA_FACTOR if is_lora else 1)
    if not method.lr_falls_by:
        return float(f"{rate:.12g}")
    rate *= min(SWEPT_PARAMETERS / parameters, 1) ** method.lr_falls_by
    return float(f"{min(rate, HIGHEST_LORA_RATE):.2g}")
