"""How many steps a run will have made at its end. With --minutes or --resample that is an estimate."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from burnish.config.pace import Pace
from burnish.runlog.state import TrainerState
from burnish.training.job import Job

# The steps that are left are planned anew when the clock puts them off by more than this share.
SLACK = 0.1
# The weight of the latest step in the running mean of their times.
RECENCY = 0.2


@dataclass
class Spent:
    """What a run has used of its rows and its minutes. Checkpoints hold it, as part of `Progress`."""

    rows_drawn: int = 0
    extra_batches: int = 0
    """Draws beyond one a step."""
    training_seconds: float = 0.0
    step_seconds: float = 0.0
    """A running mean."""
    pace: list[list[int]] = field(default_factory=list)
    """The `plans` of a `Pace`."""

    def count_step(self, seconds: float, done: int) -> None:
        """The first step is slower than the rest, so the second replaces it in the mean."""
        weight = max(RECENCY, 1 / max(done - 1, 1)) if self.step_seconds else 1
        self.step_seconds += weight * (seconds - self.step_seconds)
        self.training_seconds += seconds

    def catch_up(self, state: TrainerState) -> None:
        """For a run that was not measured in minutes so far, and one whose checkpoint holds no times."""
        self.pace = self.pace or [[0, state.max_steps]]
        times = [row["step_time"] for row in state.log_history if "step_time" in row]
        if times and not self.step_seconds:
            self.step_seconds = fmean(times)
            self.training_seconds = self.step_seconds * state.global_step


def planned_steps(job: Job, done: int, spent: Spent) -> int:
    settings = job.settings
    if settings.minutes:
        recorded = Pace.read(settings.pace, settings.minutes)
        return recorded.steps_after(done) if recorded.is_whole else _by_the_clock(job, done, spent)
    if not spent.extra_batches or math.isinf(left := rows_left(job, spent.rows_drawn)):
        return job.steps
    return done + math.ceil(left * done / spent.rows_drawn)


def planned_epochs(job: Job, done: int, steps: int, spent: Spent) -> int:
    """The passes over the data that those steps begin. A step may draw more or fewer rows than a batch."""
    rows, drawn = len(job.train), spent.rows_drawn
    steps_an_epoch = math.ceil(rows * done / drawn) if drawn else job.settings.batches_in(rows)
    return math.ceil(max(steps / steps_an_epoch, drawn / rows))


def rows_left(job: Job, drawn: int) -> float:
    """A length in epochs is one in rows, of which a step may draw more than a batch. Others set no limit."""
    settings, rows = job.settings, len(job.train)
    if settings.minutes or "steps" in settings.model_fields_set:
        return math.inf
    epochs, batches = divmod(job.steps, settings.batches_in(rows))
    return max(epochs * rows + batches * settings.batch_size - drawn, 0)


def _by_the_clock(job: Job, done: int, spent: Spent) -> int:
    assert job.settings.minutes
    if not spent.step_seconds:
        return done + job.steps
    left = max(round((60 * job.settings.minutes - spent.training_seconds) / spent.step_seconds), 0)
    planned = spent.pace[-1][1] - done if spent.pace else 0
    return done + (planned if abs(left - planned) <= SLACK * planned else left)
