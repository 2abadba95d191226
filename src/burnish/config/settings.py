"""The settings that every method has."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from burnish.config.options import (
    LENGTHS,
    NamedSources,
    Pairs,
    Source,
    Text,
    Texts,
    TypedPairs,
    explain,
    flag,
    option,
    override,
)
from burnish.config.pace import PACE
from burnish.config.trl_names import in_place_of
from burnish.errors import InputError, suggestion

TRACKERS = ("tensorboard", "wandb", "trackio")
BUDGETS = ("token_budget", "cache_gb", "replay_gb")
SETTLED = (
    *("steps", "lr", "lr_schedule", "adam_beta1", "eval_every", "best", "lora_rank", "lora_alpha"),
    *("router_coef", "max_new_tokens", "desirable_weight", "undesirable_weight", "device", "dtype", *BUDGETS),
    *("batch_size", "adapt_batch", "oversample", "lr_boost"),
)
"""What a run works out at its start, from its model, its data and the machine."""


class Settings(BaseModel):
    """What every run is given. A None is worked out when the run starts, and recorded in config.toml."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    method: ClassVar[str] = ""
    """The command that takes these settings."""
    refused: ClassVar[dict[str, str]] = {}
    """Settings that other trainers have, and what to use instead."""
    following: ClassVar[tuple[str, ...]] = ()
    """Settings whose defaults follow from others, or that sway others by being given at all."""

    model: Text = option(..., "Main", "A model's folder, or its name on the Hub, with or without @REVISION.")
    data: Source = option(..., "Main", "The training data.")
    out: Text = option(..., "Main", "A new folder for the run.")
    eval: NamedSources = option({}, "Main", "Held-out data, as FILE or NAME=FILE. Repeatable.")
    holdout: float = option(0.0, "Main", "Share of --data to hold out for evaluation.", ge=0, lt=1)
    steps: int | None = option(None, "Main", "Batches to train on. One epoch if unset.", gt=0)
    epochs: float | None = option(None, "Main", "The run's length in passes over the data.", gt=0)
    minutes: float | None = option(
        None, "Main", "The run's length in minutes of training steps.", gt=0, le=1_000_000
    )
    batch_size: int = option(8, "Main", "Rows of data a step.", gt=0)
    lr: float | None = option(None, "Main", "Peak learning rate. By method and model size if unset.", ge=0)
    lora_rank: int | None = option(None, "Main", "Train a LoRA adapter of this rank, not all weights.", ge=0)
    dry_run: bool = option(False, "Main", "Check everything and show a few samples, but train nothing.")

    lora_alpha: float = option(32.0, "Optimisation", "The adapter is scaled by this over its rank.", gt=0)
    lora_target: Texts = option([], "Optimisation", "A layer to adapt, such as q_proj. All but the head.")
    quantize: Literal["4bit", "8bit"] | None = option(
        None, "Optimisation", "Hold the frozen weights under an adapter in so few bits."
    )
    router_coef: float | None = option(
        None, "Optimisation", "Weight of a mixture's loss for balancing its experts. Its config's.", ge=0
    )
    lr_schedule: Literal["constant", "linear", "cosine", "settling"] = option(
        "constant", "Optimisation", "After warm-up. GRPO on all weights is settling if it has no --lr."
    )
    warmup_steps: int = option(0, "Optimisation", "Steps over which the rate rises from 0.", ge=0)
    pace: str | None = option(None, "Optimisation", "How a run spent its --minutes, from its config.toml.")
    max_grad_norm: float = option(1.0, "Optimisation", "Gradient clipping; 0 turns it off.", ge=0)
    weight_decay: float = option(0.0, "Optimisation", "AdamW's decay, on matrices only.", ge=0)
    adam_beta1: float = option(0.9, "Optimisation", "AdamW's first-moment decay.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "Optimisation", "AdamW's second-moment decay.", ge=0, lt=1)
    seed: int = option(0, "Optimisation", "Decides the data order and every sample.", ge=0, lt=2**32)

    eval_every: int | None = option(
        None, "Evaluation", "Steps between evaluations. A fifth of the run.", gt=0
    )
    eval_rows: int = option(512, "Evaluation", "Of a larger set, only so many rows count; 0 takes all.", ge=0)
    best: str | None = option(None, "Evaluation", "The metric that picks the best checkpoint.")

    column: Pairs = option({}, "Data", "Read a column under another name: prompt=question. Repeatable.")
    prompt_template: str | None = option(
        None, "Data", 'Builds the prompt from columns: "Which intent? {text}".'
    )
    system_prompt: str | None = option(None, "Data", "System message for rows that have none.")
    template_arg: TypedPairs = option({}, "Data", "KEY=VALUE for the chat template. Repeatable.")
    chat_template: Text | None = option(None, "Data", "A Jinja file to use as the chat template.")
    raw_prompts: bool = option(False, "Data", "Give text prompts as they are, with no chat template.")

    save_every: int = option(500, "Saving", "Steps between checkpoints.", gt=0)
    save_minutes: float = option(15.0, "Saving", "Minutes between checkpoints, at most.", gt=0)
    keep: int = option(2, "Saving", "Recent checkpoints to keep, beside the best.", gt=0)
    halt: bool = option(True, "Saving", "Save and stop once the run is beyond doubt dead.")
    track: Texts = option([], "Saving", "Also log to tensorboard, wandb or trackio. Repeatable.")
    log_every: int = option(1, "Saving", "Steps that one row of the log covers.", gt=0)

    device: str = option("auto", "Machine", "auto, cpu, cuda, cuda:1 or mps.")
    dtype: Literal["auto", "float32", "bfloat16", "int16"] = option(
        "auto", "Machine", "Precision of the arithmetic."
    )
    token_budget: int | None = option(None, "Machine", "Tokens a micro-batch. Changes memory only.", gt=0)
    cache_gb: float | None = option(None, "Machine", "Memory for keys and values while sampling.", gt=0)
    device_gb: float | None = option(None, "Machine", "With --dry-run, plan for a GPU of this size.", gt=0)
    shard: bool = option(False, "Machine", "Under torchrun, split the training state among the processes.")
    trust_remote_code: bool = option(False, "Machine", "Run Python code that comes with a model.")

    def __init__(self, **values: Any) -> None:
        for name in self.refused.keys() & values:
            raise InputError(f"{self.method} has no {flag(name)}. {self.refused[name]}")
        for advice in filter(None, (in_place_of(name, set(type(self).model_fields)) for name in values)):
            raise InputError(advice)
        try:
            super().__init__(**self.defaults_for(values) | values)
        except ValidationError as error:
            raise InputError(explain(error, type(self).model_fields)) from None
        # What `defaults_for` filled in was not given, and must follow the settings that it came from.
        self.__pydantic_fields_set__.intersection_update(name for name in values if values[name] is not None)

    @property
    def moves_reference(self) -> bool:
        return False

    def moves_reference_after(self, step: int) -> bool:
        return False

    @property
    def most_rows(self) -> int:
        """Of one draw."""
        return self.batch_size

    def batches_in(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Changed settings are checked, and whatever was not given is worked out again."""
        copy = super().model_copy(deep=deep)
        given = {name: getattr(copy, name) for name in copy.model_fields_set}
        return type(self)(**override(given, update)) if update else copy

    def settled(self, **values: Any) -> Self:
        """With values that burnish has worked out, which do not count as given."""
        copy = super().model_copy(update=values)
        changed = {name for name, value in values.items() if value != getattr(self, name)}
        copy.__pydantic_fields_set__.intersection_update(self.model_fields_set - changed)
        return copy

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Defaults that differ from the inherited ones, or that follow from other settings."""
        return {}

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if len(lengths := [flag(name) for name in LENGTHS if getattr(self, name)]) > 1:
            raise ValueError(f"Give {lengths[0]} or {lengths[1]}, not both.")
        if self.pace is not None and not (self.minutes and re.fullmatch(PACE, self.pace)):
            raise ValueError(
                "--pace is what a run with --minutes records. Drop it, or give both as recorded."
            )
        if self.quantize and self.shard:
            raise ValueError("--shard cannot split quantised weights. Drop it or --quantize.")
        if self.quantize and getattr(self, "replay_gb", None):
            raise ValueError("Quantised layers keep no products from sampling. Drop --replay-gb.")
        if self.device_gb and not self.dry_run:
            raise ValueError("--device-gb only plans a run. Add --dry-run, or drop it to train here.")
        if self.device_gb and self.device not in ("auto", "cuda"):
            raise ValueError(f"--device-gb plans for a CUDA GPU. Drop --device {self.device}.")
        for name in set(self.track) - set(TRACKERS):
            raise ValueError(
                f"--track takes {', '.join(TRACKERS)}, not '{name}'.{suggestion(name, TRACKERS)}"
            )
        return self
