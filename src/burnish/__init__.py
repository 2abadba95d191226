"""Post-training for language models. Names load on first use, so that importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from burnish.api import train
    from burnish.config.grpo import GRPO
    from burnish.errors import BurnishError, InputError
    from burnish.runlog.run import Run

__all__ = ["GRPO", "BurnishError", "InputError", "Run", "train"]

_HOMES = {
    "api": ("train",),
    "config.grpo": ("GRPO",),
    "errors": ("BurnishError", "InputError"),
    "runlog.run": ("Run",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"burnish.{home}"), name)
    raise AttributeError(f"module 'burnish' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
