"""The functions of the Python API. torch is imported only once the cheap checks have passed."""

import contextlib
import logging
import pkgutil
from typing import TYPE_CHECKING, Any

from burnish.config.methods import IMPLEMENTATIONS
from burnish.config.settings import Settings
from burnish.display.live import Display
from burnish.display.summary import print_summary
from burnish.errors import InputError
from burnish.runlog.run import Run, require_unused

if TYPE_CHECKING:
    from burnish.training.method import Method

log = logging.getLogger("burnish")


def train(settings: Settings, *, method: "type[Method[Any]] | None" = None) -> Run:
    """Train as `settings` say, showing progress on stderr and the verdict on stdout.

    A `method` of your own comes with an instance of its `Settings`.
    """
    if method is None and type(settings) not in IMPLEMENTATIONS:
        raise InputError("burnish.train takes a method's settings, such as burnish.GRPO(model=..., ...).")
    if method is not None and type(settings) is not getattr(method, "Settings", None):
        raise InputError("With method=Mine, give Mine.Settings(model=..., ...) as the settings.")
    run = Run(settings.out)
    require_unused(run)

    from burnish.model.device import keep_freed_memory
    from burnish.training.job import prepare
    from burnish.training.loop import Trainer
    from burnish.training.models import Models

    with Display() as display:
        job = prepare(settings, method or pkgutil.resolve_name(IMPLEMENTATIONS[type(settings)]))
        settled = job.settings
        log.info(
            "%s on %s: %d steps of %d rows from %d, on %s in %s.",
            *(settled.method or type(job.method).__name__, settled.model, job.steps, settled.batch_size),
            *(len(job.train), settled.device, settled.dtype),
        )
        keep_freed_memory()
        models = Models(settled)
        with contextlib.closing(job.method):
            job.method.load(models)
            trainer = Trainer(job, models, display)
            trainer.record.begin(job)
            summary = trainer.train()
    print_summary(summary)
    return run
