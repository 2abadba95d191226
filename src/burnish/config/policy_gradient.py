"""The settings that GRPO, PPO and RLOO share."""

from typing import Self

from pydantic import model_validator

from burnish.config.online import OnlineSettings
from burnish.config.options import option


class PolicyGradientSettings(OnlineSettings):
    kl_coef: float = option(0.0, "Main", "Weight of the KL to the starting model.", ge=0)
    entropy_coef: float = option(0.0, "Objective", "Weight of a bonus for the mean entropy a token.", ge=0)
    reference_every: int | None = option(
        None, "Objective", "Steps after which the KL's reference is moved to the policy.", gt=0
    )

    @property
    def moves_reference(self) -> bool:
        return bool(self.reference_every)

    def moves_reference_after(self, step: int) -> bool:
        return bool(self.reference_every and step % self.reference_every == 0)

    @model_validator(mode="after")
    def _has_a_reference(self) -> Self:
        if self.reference_every and not self.kl_coef:
            raise ValueError("--reference-every has no effect without a KL term. Add --kl-coef, or drop it.")
        return self
