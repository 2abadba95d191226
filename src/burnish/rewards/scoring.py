"""Several rewards, summed into one score for each sample."""

import logging
import math
import os
from collections.abc import Sequence

from burnish.errors import InputError
from burnish.rewards.calls import Call, Outcome, Outcomes
from burnish.rewards.conventions import Convention
from burnish.rewards.inprocess import InProcessRunner
from burnish.rewards.pool import Pool
from burnish.rewards.protocol import Description
from burnish.rewards.samples import Sample, Scores
from burnish.rewards.specs import Spec, can_hang, is_users_code, name_of, resolve
from burnish.runlog.state import TrainerState

logger = logging.getLogger("burnish")


class Rewards:
    """The rewards of a run. Constructing them checks every spec; only `start` loads weights."""

    def __init__(
        self,
        specs: Sequence[Spec],
        weights: Sequence[float] | None = None,
        *,
        trust_remote_code: bool = False,
        workers: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self._weights, self._timeout = _checked_weights(weights, len(specs)), timeout
        self.names = _unique([name_of(spec) for spec in specs])
        named = dict(zip(self.names, specs, strict=True))
        apart = {name: spec for name, spec in named.items() if _runs_in_a_worker(spec, workers)}
        self._here = {
            name: resolve(spec, trust_remote_code=trust_remote_code)
            for name, spec in named.items()
            if name not in apart
        }
        described = {
            name: Description(Convention(reward.function, name), reward.reference)
            for name, reward in self._here.items()
        }
        self._runner = InProcessRunner({name: reward.function for name, reward in self._here.items()})
        self._pool = Pool(apart, workers or 1) if apart else None
        described |= self._pool.descriptions if self._pool else {}

        self.models = [reward.model for reward in self._here.values() if reward.model]
        self.references = [
            described[name].reference if is_users_code(spec) or name in self._here else str(spec)
            for name, spec in named.items()
        ]
        self._conventions = {name: described[name].convention for name in self.names}
        self.required_columns: dict[str, str] = {}
        for name, convention in self._conventions.items():
            for column in convention.columns:
                self.required_columns.setdefault(column, f"the reward '{name}'")
        self._warned: set[tuple[str, ...]] = set()

    def start(self, device: str, dtype: str = "float32") -> None:
        if self._pool:
            self._pool.start()
        for reward in self._here.values():
            reward.start(device, dtype)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._runner.close()
        for reward in self._here.values():
            reward.close()

    def score(
        self, samples: Sequence[Sample], trainer_state: TrainerState | None, key: tuple[object, ...] = ()
    ) -> Scores:
        """`key` seeds the random numbers that functions draw."""
        calls = [
            call
            for name, convention in self._conventions.items()
            for call in convention.calls(samples, self._timeout_of(name), key)
        ]
        state, outcomes = trainer_state or TrainerState(), Outcomes()
        if self._pool:
            self._pool.run([call for call in calls if call.reward not in self._here], state, outcomes)
        self._runner.run([call for call in calls if call.reward in self._here], state, outcomes)

        scores = Scores(total=[], by_name={name: [None] * len(samples) for name in self.names})
        failed: set[int] = set()
        for call in calls:
            name, outcome = call.reward, outcomes[call]
            for position, value in outcome.values.items():
                scores.by_name[name][call.rows[position]] = value
            for position, failure in outcome.errors.items():
                failed.add(call.rows[position])
                scores.first_failure = scores.first_failure or failure.sentence(name)
                self._warn_once(
                    (name, "failure", failure.verb),
                    f"{failure.sentence(name)} Such samples stay unscored, and later ones are only counted."
                    f"\n{failure.trace}".rstrip(),
                )
            self._collect_logs(scores, name, call, outcome)

        rows = enumerate(zip(*scores.by_name.values(), strict=True))
        scores.total = [None if row in failed else self._weighted_sum(values) for row, values in rows]
        scores.failures = len(failed)
        return scores

    def _timeout_of(self, name: str) -> float | None:
        # A model always ends, and takes as long as this machine needs.
        return math.inf if name in self._here and self._here[name].model else self._timeout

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


def _runs_in_a_worker(spec: Spec, workers: int | None) -> bool:
    can_start_workers = os.name == "posix"
    if workers and not can_start_workers:
        raise InputError("--reward-workers needs Linux or macOS. Leave it out.")
    # A callable stays with its owner, who may be watching its state.
    wanted = (isinstance(spec, str) and can_start_workers) if workers is None else workers > 0
    return wanted and can_hang(spec)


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
