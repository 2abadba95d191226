"""Takes a run from its settings to its end: checks, models, then the loop."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from burnish.config.settings import Settings
from burnish.display.live import Display
from burnish.display.preview import Preview
from burnish.display.summary import Summary
from burnish.errors import InputError
from burnish.model.device import keep_freed_memory
from burnish.rewards.noise import seeded
from burnish.runlog.lock import locked
from burnish.runlog.run import Run, require_unused
from burnish.training.changes import review_changes
from burnish.training.checkpoints import Checkpoint, last_whole, set_aside
from burnish.training.dry_run import dry_run
from burnish.training.job import Job, prepare
from burnish.training.loop import Trainer
from burnish.training.method import Method
from burnish.training.models import Models
from burnish.training.reporting import reported

log = logging.getLogger("burnish")

MethodClass = type[Method[Any]]


def preview(settings: Settings, method: MethodClass) -> Preview:
    job = prepare(settings, method)
    with _loaded(job):
        return dry_run(job)


def begin(settings: Settings, method: MethodClass, display: Display) -> Summary:
    job, run = prepare(settings, method), Run(settings.out)
    with locked(run):
        require_unused(run)  # Another run may have come and gone since the first look.
        with _loaded(job) as models:
            return reported(run, Trainer(job, models, display).train)


def go_on(settings: Settings, method: MethodClass, display: Display, allow_changed_data: bool) -> Summary:
    run = Run(settings.out)
    with locked(run):
        job = prepare(settings, method)
        start, damaged = last_whole(run)
        if start:
            review_changes(job, start, allow_changed_data)
            done = start.state.global_step
            more = " That is the planned end; --steps N goes further." * (done == job.steps)
            log.info("Going on from step %d.%s", done, more)
        elif run.final.exists() and not damaged:
            raise InputError(
                f"{run.folder} is finished and has no checkpoint left to go on from. "
                f"Start a new run with --model {run.final}."
            )
        else:
            log.warning("The run has no whole checkpoint, so it starts again from step 0.")
        with _loaded(job, start) as models:
            for folder in damaged:
                set_aside(folder)
            return reported(run, Trainer(job, models, display, start).train)


@contextlib.contextmanager
def _loaded(job: Job, start: Checkpoint | None = None) -> Iterator[Models]:
    settings = job.settings
    log.info(
        "%s on %s: %d steps of %d rows from %d, on %s in %s.",
        *(settings.method or type(job.method).__name__, settings.model, job.steps, settings.batch_size),
        *(len(job.train), settings.device, settings.dtype),
    )
    keep_freed_memory()
    models = Models(settings, start.folder if start else None)
    with contextlib.closing(job.method):
        with seeded(settings.seed):
            job.method.load(models)
        yield models
