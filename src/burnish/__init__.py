"""Post-training for language models. Names load on first use, so that importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from burnish.api import resume, train
    from burnish.config.distill import Distill
    from burnish.config.grpo import GRPO
    from burnish.config.offline import DPO, SFT, RewardModel
    from burnish.config.rlhf import PPO, RLOO
    from burnish.doctor.diagnosis import diagnose
    from burnish.doctor_callback import DoctorCallback
    from burnish.errors import BurnishError, InputError
    from burnish.methods.base.offline import OfflineMethod
    from burnish.methods.base.online import OnlineMethod
    from burnish.methods.base.pairs import PairMethod
    from burnish.runlog.run import Run

__all__ = [
    "DPO",
    "GRPO",
    "PPO",
    "RLOO",
    "SFT",
    "BurnishError",
    "Distill",
    "DoctorCallback",
    "InputError",
    "OfflineMethod",
    "OnlineMethod",
    "PairMethod",
    "RewardModel",
    "Run",
    "diagnose",
    "resume",
    "train",
]

_HOMES = {
    "api": ("resume", "train"),
    "doctor_callback": ("DoctorCallback",),
    "config.distill": ("Distill",),
    "config.grpo": ("GRPO",),
    "config.offline": ("DPO", "SFT", "RewardModel"),
    "config.rlhf": ("PPO", "RLOO"),
    "doctor.diagnosis": ("diagnose",),
    "errors": ("BurnishError", "InputError"),
    "methods.base.offline": ("OfflineMethod",),
    "methods.base.online": ("OnlineMethod",),
    "methods.base.pairs": ("PairMethod",),
    "runlog.run": ("Run",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"burnish.{home}"), name)
    raise AttributeError(f"module 'burnish' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
