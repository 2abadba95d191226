"""Several rewards, summed into one score for each sample."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from burnish.errors import InputError
from burnish.rewards.calls import Call, InProcessRunner, Outcome
from burnish.rewards.conventions import RewardFunction
from burnish.rewards.samples import Sample, Scores
from burnish.rewards.specs import Spec, resolve

logger = logging.getLogger("burnish")


class Rewards:
    """The rewards of a run. Constructing them checks every spec; only `start` loads weights."""

    def __init__(
        self,
        specs: Sequence[Spec],
        weights: Sequence[float] | None = None,
        *,
        trust_remote_code: bool = False,
    ) -> None:
        self._weights = _checked_weights(weights, len(specs))
        self._rewards = [resolve(spec, trust_remote_code=trust_remote_code) for spec in specs]
        self.names = _unique([reward.name for reward in self._rewards])
        self.references = [reward.reference for reward in self._rewards]
        self._functions = {
            name: RewardFunction(reward.function, name)
            for name, reward in zip(self.names, self._rewards, strict=True)
        }
        self.required_columns: dict[str, str] = {}
        for name, function in self._functions.items():
            for column in function.columns:
                self.required_columns.setdefault(column, f"the reward '{name}'")
        self._runner = InProcessRunner()
        self._warned: set[tuple[str, ...]] = set()

    def start(self, device: str) -> None:
        for reward in self._rewards:
            reward.start(device)

    def close(self) -> None:
        self._runner.close()
        for reward in self._rewards:
            reward.close()

    def score(self, samples: Sequence[Sample], trainer_state: Any) -> Scores:
        named_calls = [
            (name, call)
            for name, function in self._functions.items()
            for call in function.calls(samples, trainer_state)
        ]
        outcomes = self._runner.run([call for _, call in named_calls])

        scores = Scores(total=[], by_name={name: [None] * len(samples) for name in self.names})
        failed: set[int] = set()
        for (name, call), outcome in zip(named_calls, outcomes, strict=True):
            for position, value in outcome.values.items():
                scores.by_name[name][call.rows[position]] = value
            for position, reason in outcome.errors.items():
                failed.add(call.rows[position])
                self._warn_once(
                    (name,),
                    f"The reward '{name}' failed, so those samples stay unscored. "
                    f"Its later failures are only counted.\n{reason}",
                )
            self._collect_logs(scores, name, call, outcome)

        rows = enumerate(zip(*scores.by_name.values(), strict=True))
        scores.total = [None if row in failed else self._weighted_sum(values) for row, values in rows]
        scores.failures = len(failed)
        return scores

    def _weighted_sum(self, values: Sequence[float | None]) -> float | None:
        pairs = zip(self._weights, values, strict=True)
        terms = [weight * value for weight, value in pairs if value is not None]
        return sum(terms) if terms else None

    def _collect_logs(self, scores: Scores, name: str, call: Call, outcome: Outcome) -> None:
        for metric, value in outcome.metrics:
            scores.metrics.setdefault(metric, []).append(value)
        for column, values in outcome.extras.items():
            if len(values) == len(call.rows):
                aligned = scores.extras.setdefault(column, [None] * len(scores.by_name[name]))
                aligned[call.rows.start : call.rows.stop] = values
            elif not outcome.errors:
                self._warn_once(
                    (name, column),
                    f"The reward '{name}' gave log_extra {len(values)} values of '{column}' for "
                    f"{len(call.rows)} completions, so they are left out. Give one per completion.",
                )

    def _warn_once(self, subject: tuple[str, ...], message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning("%s", message)


def _checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    if count == 0:
        raise InputError("No reward was given. Give at least one, such as --reward number.")
    if weights is None:
        return [1.0] * count
    if len(weights) != count:
        raise InputError(
            f"The number of reward weights ({len(weights)}) is not the number of rewards ({count}). "
            "Give one weight for each reward, in the same order."
        )
    if not all(map(math.isfinite, weights)):
        raise InputError(f"Reward weights must be finite numbers, not {list(weights)}.")
    return [float(weight) for weight in weights]


def _unique(names: list[str]) -> list[str]:
    """Repeats are numbered from 2, passing over names that other rewards have."""
    unique: list[str] = []
    for name in names:
        candidate, count = name, 1
        while candidate in unique or (count > 1 and candidate in names):
            count += 1
            candidate = f"{name}_{count}"
        unique.append(candidate)
    return unique
