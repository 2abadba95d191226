"""GRPO's settings. A preset is a set of defaults for independent choices, each of which can be set alone."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from burnish.config.options import option
from burnish.config.policy_gradient import PolicyGradientSettings

CHOICES = ("advantage_scale", "ratio_level", "clipping", "clip_low", "clip_high", "normaliser")
PRESETS = {
    "grpo": ("group", "token", "objective", 0.2, 0.2, "sequence"),
    "dapo": ("group", "token", "objective", 0.2, 0.28, "token"),
    "dr_grpo": ("none", "token", "objective", 0.2, 0.2, "constant"),
    "gspo": ("group", "sequence", "objective", 3e-4, 4e-4, "sequence"),
    "cispo": ("group", "token", "weight", 1.0, 4.0, "token"),
}


class GRPO(PolicyGradientSettings):
    """Raise a reward by comparing several completions of each prompt."""

    method: ClassVar[str] = "grpo"
    following: ClassVar[tuple[str, ...]] = CHOICES

    preset: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = option("dapo", "Main", "The variant.")
    kl_times_ratio: bool = option(True, "Objective", "Weight the KL term by the ratio.")
    mask_truncated: bool = option(False, "Objective", "Leave completions that hit the cap out of the loss.")
    resample: int = option(
        0, "Objective", "Times that a step may draw more rows, to replace groups of equal rewards.", ge=0
    )
    step_tokens: int = option(
        0, "Optimisation", "Take fewer rows where a batch would train more tokens than this.", ge=0
    )
    lr_boost: float = option(
        1.0, "Optimisation", "Multiply the rate by the samples' entropy in nats, from 1 up to this.", ge=1
    )

    # The defaults below are never used: the preset fills in whichever are not given.
    advantage_scale: Literal["group", "batch", "none"] = option(
        None, "Objective", "Whose spread divides advantages."
    )
    ratio_level: Literal["token", "sequence"] = option(None, "Objective", "What has one importance ratio.")
    clipping: Literal["objective", "weight"] = option(
        None, "Objective", "Clip as PPO does, or only the weight."
    )
    clip_low: float = option(None, "Objective", "The ratio is clipped at 1 minus this.", ge=0, le=1)
    clip_high: float = option(None, "Objective", "The ratio is clipped at 1 plus this.", ge=0)
    normaliser: Literal["token", "sequence", "constant"] = option(
        None, "Objective", "What the loss is a mean over."
    )

    skip_flat_groups: bool = option(True, "Machine", "Skip groups whose gradient is exactly zero.")

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(CHOICES, PRESETS.get(str(given.get("preset", "dapo")), ()), strict=False))

    @model_validator(mode="after")
    def _can_compare(self) -> Self:
        return self.with_groups("GRPO")

    @model_validator(mode="after")
    def _has_a_length_for_step_tokens(self) -> Self:
        if self.step_tokens and not (self.minutes or self.steps):
            raise ValueError(
                "--step-tokens needs a length in --minutes or --steps. Give one, or set it to 0."
            )
        return self
