"""How many steps a run will have made at its end. With --minutes or --resample that is an estimate."""

import math

from burnish.config.pace import Pace
from burnish.training.job import Job
from burnish.training.saving.checkpoint import Progress

# The steps that are left are planned anew when the clock puts them off by more than this share.
SLACK = 0.1
# The weight of the latest step in the running mean of their times.
RECENCY = 0.2


def planned_steps(job: Job, done: int, progress: Progress) -> int:
    settings = job.settings
    if settings.minutes:
        recorded = Pace.read(settings.pace, settings.minutes)
        return recorded.steps_after(done) if recorded.is_whole else _by_the_clock(job, done, progress)
    if not progress.extra_batches or math.isinf(left := rows_left(job, progress.rows_drawn)):
        return job.steps
    return done + math.ceil(left * done / progress.rows_drawn)


def rows_left(job: Job, drawn: int) -> float:
    """A length in epochs is one in rows, of which a step may draw more than a batch. Others set no limit."""
    settings, rows = job.settings, len(job.train)
    if settings.minutes or "steps" in settings.model_fields_set:
        return math.inf
    epochs, batches = divmod(job.steps, math.ceil(rows / settings.batch_size))
    return max(epochs * rows + batches * settings.batch_size - drawn, 0)


def count_step(progress: Progress, seconds: float, done: int) -> None:
    """The first step is slower than the rest, so the second replaces it in the mean."""
    weight = max(RECENCY, 1 / max(done - 1, 1)) if progress.step_seconds else 1
    progress.step_seconds += weight * (seconds - progress.step_seconds)
    progress.training_seconds += seconds


def _by_the_clock(job: Job, done: int, progress: Progress) -> int:
    assert job.settings.minutes
    if not progress.step_seconds:
        return done + job.steps
    left = max(round((60 * job.settings.minutes - progress.training_seconds) / progress.step_seconds), 0)
    planned = progress.pace[-1][1] - done if progress.pace else 0
    return done + (planned if abs(left - planned) <= SLACK * planned else left)
