"""The settings of a method whose model writes answers: sampling, rewards, judges and tools."""

import re
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from burnish.config.options import (
    NamedSpecs,
    Numbers,
    Specs,
    Texts,
    flag,
    option,
)
from burnish.config.settings import Settings

TOOL_LIMITS = ("max_turns", "max_result_tokens", "tool_timeout", "tool_workers")
ROWS_WITHOUT_DATA = 1000
"""The numbered rows of an environment that makes up its own tasks."""
REWARD_WORKERS = option(
    None, "Machine", "Processes for Python rewards, or 0. One for files and modules.", ge=0, le=1024
)
REWARD_TIMEOUT = option(
    None, "Machine", "Seconds a reward call may take. 180 a sample, 900 a batch.", gt=0, le=1_000_000
)


def numbered_rows(count: int) -> list[dict[str, int]]:
    return [{"episode": number} for number in range(count)]


class JudgeSettings(Settings):
    """What a method that takes rewards is given, for `judge:MODEL`."""

    rubric: str | None = option(None, "Judge", "What a judge is to look for in an answer.")
    judge_url: str | None = option(None, "Judge", "Its OpenAI-compatible server, if it is not to run here.")
    judge_concurrency: int = option(16, "Judge", "Requests to that server at once.", gt=0, le=1024)

    @model_validator(mode="after")
    def _can_judge(self) -> Self:
        rewards = getattr(self, "reward", ())
        has_judge = any(isinstance(each, str) and each.startswith("judge:") for each in rewards)
        if has_judge and not (self.rubric or "").strip():
            raise ValueError('A judge needs a --rubric, such as "The reply is polite and to the point."')
        for name in () if has_judge else ("rubric", "judge_url"):
            if getattr(self, name) is not None:
                raise ValueError(
                    f"{flag(name)} has no effect without --reward judge:MODEL. Add it, or drop this."
                )
        if (
            self.judge_url is None
            and self.judge_concurrency != JudgeSettings.model_fields["judge_concurrency"].default
        ):
            raise ValueError("--judge-concurrency has no effect without --judge-url. Add it, or drop this.")
        if self.judge_url is not None and not re.fullmatch(
            r"https?://[^\s@?#/]+(/[^\s?#]*)?", self.judge_url
        ):
            raise ValueError(
                "Write --judge-url as in http://localhost:8000/v1. It is recorded with the run, so it "
                "takes no password or query: put the key in OPENAI_API_KEY."
            )
        return self


class ToolSettings(Settings):
    """What a method whose model writes answers is given, for answers of several turns."""

    tool: Specs = option([], "Tools", "A function that the model may call, as file.py:name. Repeatable.")
    max_turns: int = option(8, "Tools", "The model's turns in an episode, at most.", gt=0)
    max_result_tokens: int | None = option(
        None, "Tools", "Cut a result or a reply to this. Half of --max-new-tokens.", gt=0
    )
    tool_timeout: float = option(60.0, "Tools", "Seconds after which a call ends its episode.", gt=0, le=1e6)
    tool_workers: int | None = option(
        None, "Tools", "Calls that run at once: 256. With 0 they run in this process.", ge=0, le=4096
    )

    @property
    def has_episodes(self) -> bool:
        return bool(self.tool or getattr(self, "env", None))

    @property
    def token_cap(self) -> int:
        """Of an episode, over all its turns and results."""
        return getattr(self, "max_new_tokens", None) or 0

    @property
    def result_tokens(self) -> int:
        return self.max_result_tokens or max(self.token_cap // 2, 1)

    @model_validator(mode="after")
    def _can_take_turns(self) -> Self:
        for name in () if self.has_episodes else TOOL_LIMITS:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{flag(name)} has no effect without --tool or --env. Add one, or drop it.")
        if self.has_episodes and self.raw_prompts:
            raise ValueError("Tools and environments need the chat template. Drop --raw-prompts.")
        return self


class OnlineSettings(ToolSettings, JudgeSettings):
    """What a method that trains on its own samples is given."""

    needs_reward: ClassVar[bool] = True
    refused: ClassVar[dict[str, str]] = {"beta": "The weight of the KL term is --kl-coef."}

    reward: Specs = option(
        [],
        "Main",
        "exact, number, choice, math, regex:P, format, overlong:A:B, file.py:name, classifier:M:L, "
        "model:M or judge:M. Repeatable.",
    )
    env: NamedSpecs = option(
        {}, "Tools", "An environment, as file.py:Class. Several, as NAME=..., go by the column 'environment'."
    )
    task: str | None = option(None, "Main", "A reasoning-gym task, as --data, --eval and --reward in one.")
    reward_weights: Numbers = option([], "Objective", "One weight for each reward. All 1 if unset.")

    group_size: int = option(8, "Main", "Completions sampled for each prompt.", gt=0)
    max_new_tokens: int = option(256, "Main", "The cap on a completion's length.", gt=0)
    temperature: float = option(1.0, "Sampling", "Of sampling, and of every log-probability.", gt=0)
    top_p: float = option(1.0, "Sampling", "Sample from this much of the probability.", gt=0, le=1)
    top_k: int = option(0, "Sampling", "Sample from this many tokens; 0 means all.", ge=0)
    stop: Texts = option([], "Sampling", "Text that ends a completion. Repeatable.")
    sampler_correction: Literal["token", "sequence", "none"] = option(
        "token", "Sampling", "Importance weights for a sampler that differs from the trainer."
    )
    sampler_weight_cap: float = option(3.0, "Sampling", "Cut those weights here; 0 never does.", ge=0)

    passes: int = option(1, "Optimisation", "Times that each batch is trained on.", gt=0)
    minibatches: int = option(1, "Optimisation", "Updates in each pass over a batch.", gt=0)

    eval_temperature: float = option(0.0, "Evaluation", "0 takes the likeliest token.", ge=0)
    eval_samples: int = option(1, "Evaluation", "Completions for each held-out prompt.", gt=0)

    replay_gb: float | None = option(
        None, "Machine", "Memory in which a CPU keeps sampling's products for training; 0 keeps none.", ge=0
    )
    reward_workers: int | None = REWARD_WORKERS
    reward_timeout: float | None = REWARD_TIMEOUT

    def __init__(self, **values: Any) -> None:
        if task := values.get("task"):
            values = {"data": f"gym:{task}", "eval": f"gym:{task}:test", "reward": "gym"} | values
        if values.get("env") and "data" not in values and type(self).model_fields["data"].is_required():
            values["data"] = numbered_rows(ROWS_WITHOUT_DATA)
        super().__init__(**values)

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        if self.needs_reward and not (self.reward or self.env):
            raise ValueError("--reward is required.")
        if self.eval_samples > 1 and self.eval_temperature == 0:
            raise ValueError("Greedy samples are all alike. With --eval-samples, set --eval-temperature too.")
        if 0 < self.sampler_weight_cap < 1:
            raise ValueError("--sampler-weight-cap below 1 would cut every weight. Give 1 or more, or 0.")
        if "" in self.stop:
            raise ValueError("--stop is empty, which would end every completion at once.")
        if self.minibatches > self.batch_size * self.group_size:
            raise ValueError("--minibatches is more than the completions in a step. Lower it.")
        return self

    @property
    def most_completions(self) -> int:
        """Of one row."""
        return self.group_size

    def with_groups(self, who: str) -> Self:
        if self.group_size < 2:
            raise ValueError(f"{who} compares a prompt's completions, so --group-size must be 2 or more.")
        return self
