"""The functions of the Python API. torch is imported only once the cheap checks have passed."""

import contextlib
import logging
import pkgutil

from burnish.config.settings import Settings
from burnish.display.live import Display
from burnish.display.summary import print_summary
from burnish.errors import InputError
from burnish.runlog.run import Run, require_unused

log = logging.getLogger("burnish")

METHODS = {"grpo": "burnish.methods.grpo:GRPOMethod"}


def train(settings: Settings) -> Run:
    """Train as `settings` say, showing progress on stderr and the verdict on stdout."""
    if not isinstance(settings, Settings) or settings.method not in METHODS:
        raise InputError("burnish.train takes a method's settings, such as burnish.GRPO(model=..., ...).")
    run = Run(settings.out)
    require_unused(run)

    from burnish.model.device import keep_freed_memory
    from burnish.training.job import prepare
    from burnish.training.loop import Trainer
    from burnish.training.models import Models

    with Display() as display:
        job = prepare(settings, pkgutil.resolve_name(METHODS[settings.method]))
        settled = job.settings
        log.info(
            "%s on %s: %d steps of %d rows from %d, on %s in %s.",
            *(settled.method, settled.model, job.steps, settled.batch_size, len(job.train)),
            *(settled.device, settled.dtype),
        )
        keep_freed_memory()
        models = Models(settled)
        with contextlib.closing(job.method):
            job.method.load(models)
            trainer = Trainer(job, models, display)
            trainer.record.begin(job, settled.method)
            summary = trainer.train()
    print_summary(summary)
    return run
