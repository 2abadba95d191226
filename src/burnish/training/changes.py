"""Compares a resumed run's settings and data with those that its checkpoint was trained on."""

import logging
import tomllib
from typing import Any

from burnish import launcher
from burnish.config.options import flag
from burnish.config.recipe import read_toml, versions
from burnish.errors import InputError
from burnish.runlog.run import Run, config_path
from burnish.training.checkpoints import Checkpoint
from burnish.training.job import Job, split_name
from burnish.training.optimizer import lr_factor
from burnish.training.record import config_text

log = logging.getLogger("burnish")

# The saved tensors have these built in.
FIXED = ("method", "critic", "lora_rank", "lora_alpha", "lora_target")
# Data is compared by its rows, wherever it lies, and a new length gets a message of its own.
COMPARED_ELSEWHERE = ("out", "data", "eval", "steps")


def review_changes(job: Job, start: Checkpoint, allow_changed_data: bool) -> None:
    """Report every change, refuse those that cannot work, and drop what they make stale from `start`."""
    then, now = read_toml(start.config), tomllib.loads(config_text(job))
    # A setting that burnish has gained since then is no change while it keeps its default.
    fields = type(job.settings).model_fields.items()
    then = {name: field.default for name, field in fields if name in now and field.default is not None} | then
    _review_settings(then, now)
    _review_length(job, start)
    if (count := launcher.count()) != start.progress.processes:
        log.info(
            "Processes: %d until now, %d from here on. That changes rounding.",
            start.progress.processes,
            count,
        )
    stale = _review_data(job, start, allow_changed_data)
    if then.get("best") != now.get("best") or stale - {"train"}:
        start.state.best_metric = None
    for results in (start.progress.before, start.progress.latest):
        for name in [name for name in results if split_name(name) in stale]:
            del results[name]


def require_same_job(job: Job, run: Run) -> None:
    """A command that torchrun repeats may go on with its own run, and with no other."""
    then, now = read_toml(config_path(run)), tomllib.loads(config_text(job))
    for name in sorted((then.keys() | now.keys()) - {"out", "versions"}):
        if (old := then.get(name, "unset")) != (new := now.get(name, "unset")):
            raise InputError(
                f"{run.folder} already holds a run, with {name} = {old} and not {new}. "
                f"Choose another --out, or go on with: {launcher.command()} resume {run.folder}"
            )


def _review_settings(then: dict[str, Any], now: dict[str, Any]) -> None:
    for name in sorted((then.keys() | now.keys()) - {*COMPARED_ELSEWHERE, "versions", "format"}):
        old, new = then.get(name, "unset"), now.get(name, "unset")
        if old != new and name in FIXED:
            raise InputError(
                f"config.toml has {name} = {new}, but the run was trained with {old}. Put it back."
            )
        if old != new:
            log.warning("%s was %s until now, and is %s from here on.", flag(name), old, new)
    for name, new in versions().items():
        if (old := then["versions"].get(name)) != new:
            log.warning("%s was %s and is now %s, so the last digits of results may differ.", name, old, new)


def _review_length(job: Job, start: Checkpoint) -> None:
    settings, done, planned = job.settings, start.state.global_step, start.state.max_steps
    if job.steps < done:
        raise InputError(f"The run has made {done} steps already. Give --steps {done} or more.")
    if job.steps != planned:
        lr = (settings.lr or 0) * lr_factor(settings.lr_schedule, done, settings.warmup_steps, job.steps)
        log.info(
            "The run now ends at step %d, not %d. Its %s schedule is re-planned, and goes on from %.3g.",
            *(job.steps, planned, settings.lr_schedule, lr),
        )


def _review_data(job: Job, start: Checkpoint, allowed: bool) -> set[str]:
    """The splits whose rows are not what they were."""
    then, now = start.progress.fingerprints, job.fingerprints
    stale = {split for split in then.keys() | now.keys() if then.get(split) != now.get(split)}
    for split in sorted(stale):
        name = job.splits[split].name if split in job.splits else split
        changed = f"The data in {name} has changed since step {start.state.global_step} was saved."
        if not allowed:
            raise InputError(f"{changed} Put the old rows back, or add --allow-changed-data to use the new.")
        log.warning("%s", changed)
    return stale
