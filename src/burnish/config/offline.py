"""The settings of the methods that train on a file's own answers: SFT, DPO and reward models."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from burnish.config.options import option
from burnish.config.settings import Settings


class OfflineSettings(Settings):
    max_length: int | None = option(None, "Data", "Cut rows to this many tokens. The model's context.", gt=1)

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"lr_schedule": "linear"}


class SFT(OfflineSettings):
    """Teach a model to give the answers in a file."""

    method: ClassVar[str] = "sft"


class RewardModel(OfflineSettings):
    """Train a model to score the chosen answer of a pair above the rejected one."""

    method: ClassVar[str] = "reward-model"

    center_coef: float = option(0.0, "Objective", "Weight of a term that pulls the mean score to 0.", ge=0)


class DPO(OfflineSettings):
    """Make the chosen answer of each pair likelier than the rejected one."""

    method: ClassVar[str] = "dpo"
    refused: ClassVar[dict[str, str]] = {"kl_coef": "What holds it near the starting model is --beta."}

    loss: Literal["sigmoid", "ipo", "hinge", "simpo", "orpo"] = option("sigmoid", "Main", "The variant.")
    beta: float = option(0.1, "Main", "Scale of the margin; 2 for simpo.", gt=0)
    label_smoothing: float = option(0.0, "Objective", "The share of labels taken as wrong.", ge=0, lt=0.5)
    sft_coef: float = option(0.0, "Objective", "Weight of the SFT loss on chosen; 1 for orpo.", ge=0)
    simpo_gamma: float = option(0.5, "Objective", "The margin that simpo asks for.", ge=0)

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        by_loss = {"simpo": {"beta": 2.0}, "orpo": {"sft_coef": 1.0}}
        return super().defaults_for(given) | by_loss.get(str(given.get("loss")), {})

    @model_validator(mode="after")
    def _can_smooth(self) -> Self:
        if self.label_smoothing and self.loss not in ("sigmoid", "simpo"):
            raise ValueError(f"--label-smoothing has no effect on --loss {self.loss}. Drop one of them.")
        return self
