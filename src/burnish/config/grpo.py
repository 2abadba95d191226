"""GRPO's settings. A preset is a set of defaults for independent choices, each of which can be set alone."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from burnish.config.options import option
from burnish.config.policy_gradient import PolicyGradientSettings

CHOICES = ("advantage_scale", "ratio_level", "clipping", "clip_low", "clip_high", "normaliser")
ESTIMATOR = ("preset", "group_size", *CHOICES)
"""Whoever gives one of these gets no `oversample` by default."""
PRESETS = {
    "grpo": ("group", "token", "objective", 0.2, 0.2, "sequence"),
    "dapo": ("group", "token", "objective", 0.2, 0.28, "token"),
    "dr_grpo": ("none", "token", "objective", 0.2, 0.2, "constant"),
    "gspo": ("group", "sequence", "objective", 3e-4, 4e-4, "sequence"),
    "cispo": ("group", "token", "weight", 1.0, 4.0, "token"),
}
MOST_BATCHES = 4
"""In a step of a run that adapts them."""
SHORT_TOKENS = 32
"""Completions up to this length are often alike, and those that are alike are trained once anyway."""


def is_long(tokens: float) -> bool:
    return tokens > SHORT_TOKENS


class GRPO(PolicyGradientSettings):
    """Raise a reward by comparing several completions of each prompt."""

    method: ClassVar[str] = "grpo"
    following: ClassVar[tuple[str, ...]] = ESTIMATOR

    preset: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = option("dapo", "Main", "The variant.")
    kl_times_ratio: bool = option(True, "Objective", "Weight the KL term by the ratio.")
    mask_truncated: bool = option(False, "Objective", "Leave completions that hit the cap out of the loss.")
    resample: int = option(
        0, "Objective", "Times that a step may draw more rows, to replace groups of equal rewards.", ge=0
    )
    oversample: int = option(
        1,
        "Objective",
        "Sample so many times --group-size of long answers, and train the best and worst.",
        ge=1,
    )
    adapt_batch: bool = option(
        False, "Optimisation", "Let a step's rows grow as the run goes on, and be few if answers are long."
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

    @property
    def most_rows(self) -> int:
        return self.batch_size * (MOST_BATCHES if self.adapt_batch else 1)

    @property
    def most_completions(self) -> int:
        return self.group_size * self.oversample

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(CHOICES, PRESETS.get(str(given.get("preset", "dapo")), ()), strict=False))

    @model_validator(mode="after")
    def _can_compare(self) -> Self:
        return self.with_groups("GRPO")

    @model_validator(mode="after")
    def _can_oversample(self) -> Self:
        if self.oversample > 1 and not is_long(self.max_new_tokens):
            raise ValueError(
                f"--oversample acts only on answers of over {SHORT_TOKENS} tokens. "
                "Raise --max-new-tokens, or set it to 1."
            )
        return self

    @model_validator(mode="after")
    def _has_a_length_for_adapting(self) -> Self:
        if self.adapt_batch and not (self.minutes or self.steps):
            raise ValueError(
                "--adapt-batch needs a length in --minutes or --steps. Give one, or --no-adapt-batch."
            )
        return self
