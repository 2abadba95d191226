"""Metrics of a step's samples, from which the doctor can tell loops and a reward that only counts tokens."""

import statistics
from collections.abc import Iterable, Sequence

from burnish.runlog.metrics import Metrics

REPETITION = "completions/repeated_ratio"
LENGTH_CORRELATION = "completions/reward_length_correlation"
# Prose and even code seldom repeat this many tokens in a row.
PHRASE_TOKENS = 8
FEWEST_SAMPLES = 4


def record_repetition(metrics: Metrics, completions: Iterable[Sequence[int]]) -> None:
    """The share of phrases that had come before in their completion."""
    for ids in completions:
        phrases = list(zip(*(ids[start:] for start in range(PHRASE_TOKENS)), strict=False))
        metrics.ratio(REPETITION, len(phrases) - len(set(phrases)), len(phrases))


def record_length_correlation(metrics: Metrics, groups: Iterable[Sequence[tuple[int, float | None]]]) -> None:
    """Of each completion's length and reward within its group, since only those differences teach."""
    lengths: list[float] = []
    rewards: list[float] = []
    for group in groups:
        scored = [(length, reward) for length, reward in group if reward is not None]
        if len({reward for _, reward in scored}) > 1:
            for column, values in zip((lengths, rewards), zip(*scored, strict=True), strict=True):
                centre = statistics.mean(values)  # Exact, so that equal lengths give zeros.
                column += [value - centre for value in values]
    if len(lengths) >= FEWEST_SAMPLES and any(lengths):
        largest = max(map(abs, rewards))  # Or else tiny rewards would square to zero, and huge ones overflow.
        metrics.mean(
            LENGTH_CORRELATION, statistics.correlation(lengths, [each / largest for each in rewards])
        )
