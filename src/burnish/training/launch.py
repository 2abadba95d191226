"""Takes a run from its settings to its end: checks, models, then the loop."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish import launcher, revisions
from burnish.config.pace import Pace
from burnish.config.recipe import read_toml
from burnish.config.settings import BUDGETS, Settings
from burnish.data.exposure import Exposure, inherited_by, recorded_exposure
from burnish.display.live import Display
from burnish.display.preview import Preview
from burnish.display.summary import Summary
from burnish.distributed import processes
from burnish.errors import BurnishError, InputError
from burnish.groups import Group
from burnish.model.device import tensor_dtype
from burnish.model.heap import keep_freed_memory, return_freed_memory, touch_ahead, use_huge_pages
from burnish.model.locating import keep_to_cache
from burnish.runlog.lock import locked
from burnish.runlog.run import MODELS, Run, config_path, require_unused
from burnish.runtime.fitting import describe, shortfall
from burnish.runtime.memory import RUNTIME
from burnish.runtime.models import Models
from burnish.training.callbacks import Callback
from burnish.training.job import Job, prepare
from burnish.training.length import planned_steps
from burnish.training.loop import Trainer
from burnish.training.method import Method
from burnish.training.saving.checkpoint import Checkpoint, last_whole, set_aside
from burnish.training.saving.logbook import MODEL_ROLES
from burnish.training.saving.resuming import checked_digests, digests_of, require_same_job, review_changes
from burnish.training.verdict import reported

log = logging.getLogger("burnish")

MethodClass = type[Method[Any]]

DRY_RUN_ROWS = 2


def preview(settings: Settings, method: MethodClass) -> Preview:
    with processes.joined():
        job = _prepared(settings, method, inherited_by(settings.model))
        memory = describe(job.footprint)
        if problem := _shortfall(job):
            log.info("%s", memory)
            raise BurnishError(problem)
        usable = (job.encoder.encode([row], "train", serial) for serial, row in enumerate(job.train))
        drawn = [groups[0] for groups in itertools.islice(filter(None, usable), DRY_RUN_ROWS)]
        prompt = drawn[0].prompt
        shown = partial(Preview, str(job.runtime.renderer.tokenizer.decode(prompt)), len(prompt), memory)
        if settings.device_gb:
            return shown()
        with _loaded(job):
            return shown(*_try_out(job, drawn))


def begin(
    settings: Settings, method: MethodClass, display: Display, callbacks: Sequence[Callback]
) -> Summary:
    run = Run(settings.out)
    with processes.joined():
        if launcher.restarts() and processes.first(config_path(run).exists):
            # The budgets may have been halved since the command first ran.
            recorded = processes.first(lambda: read_toml(config_path(run)))
            is_paced = settings.minutes and not settings.eval_every
            kept = (*BUDGETS, "eval_every") if is_paced else BUDGETS
            budgets = {name: recorded[name] for name in kept if name in recorded}
            return _go_on(
                _with_kept_models(settings, recorded).settled(**budgets),
                method,
                display,
                callbacks,
                is_restart=True,
            )
        job = _prepared(settings, method, inherited_by(settings.model))
        with processes.entered_by_first(locked(run)):
            # Another run may have come and gone since the first look.
            processes.first(lambda: require_unused(run))
            with _loaded(job) as models:
                job.weights = processes.first(lambda: digests_of(job))
                return reported(run, Trainer(job, models, display, None, callbacks).train)


def go_on(
    settings: Settings,
    method: MethodClass,
    display: Display,
    callbacks: Sequence[Callback],
    allow_changed_data: bool,
) -> Summary:
    with processes.joined():
        return _go_on(settings, method, display, callbacks, allow_changed_data)


def _go_on(
    settings: Settings,
    method: MethodClass,
    display: Display,
    callbacks: Sequence[Callback],
    allow_changed_data: bool = False,
    is_restart: bool = False,
) -> Summary:
    run = Run(settings.out)
    with processes.entered_by_first(locked(run)):
        job = _prepared(
            settings, method, processes.first(lambda: recorded_exposure(run)), is_as_given=is_restart
        )
        if is_restart:
            processes.first(lambda: require_same_job(job, run))
        start, damaged = processes.first(lambda: last_whole(run))
        job.weights = processes.first(lambda: checked_digests(job, run, start))
        if start:
            start.progress.catch_up(start.state)
            processes.gather(lambda: review_changes(job, start, allow_changed_data))
            done = start.state.global_step
            is_over = done == planned_steps(job, done, start.progress)
            more = " That is the planned end; --steps N goes further." if is_over else ""
            log.info("Going on from step %d.%s", done, more)
        elif processes.first(run.final.exists) and not damaged:
            raise InputError(
                f"{run.folder} is finished and has no checkpoint left to go on from. "
                f"Start a new run with --model {run.final}."
            )
        else:
            log.warning("The run has no whole checkpoint, so it starts again from step 0.")
        with _loaded(job, start) as models:
            for folder in damaged:
                processes.first(partial(set_aside, folder))
            return reported(run, Trainer(job, models, display, start, callbacks).train)


def _with_kept_models(settings: Settings, recorded: dict[str, Any]) -> Settings:
    """The run that lent a model may have gone on since, and a branch on the Hub may have moved."""
    kept = Path(settings.out).resolve() / MODELS
    models = {role: recorded[role] for role in MODEL_ROLES if role in recorded}
    names = [
        role
        for role, name in models.items()
        if Path(name).parent == kept or revisions.without_commits(name) == getattr(settings, role, None)
    ]
    return settings.settled(**{role: recorded[role] for role in names})


def _prepared(settings: Settings, method: MethodClass, known: Exposure, is_as_given: bool = True) -> Job:
    revisions.forget()
    for role, name in () if is_as_given else settings:
        if role in MODEL_ROLES and name:
            keep_to_cache(name)
    job = processes.everywhere(lambda: prepare(settings, method, known, is_as_given))
    job.runtime.agree_on(job.fingerprints, job.footprint)
    return job


@torch.no_grad()
def _try_out(job: Job, drawn: list[Group]) -> tuple[list[dict[str, Any]], str | None]:
    """Takes the groups through all of a step but the update. Returns their samples, and any problem."""
    method = job.method
    groups = method.collect(method.roll_out(drawn))
    losses = [float(method.loss(batch).sum()) for batch in job.runtime.batches(groups, method.whole_groups)]
    problem = None
    if failures := method.metrics.result().get("reward_failures"):
        problem = f"Rewards failed on {failures:.0f} of these samples. Mend that before you train."
    elif not groups or not method.count(groups):
        problem = "None of these samples counts in the loss: each is unscored or masked."
    elif not math.isfinite(sum(losses)):
        problem = "The loss on these samples is not finite."
    return [sample for group in drawn for sample in method.samples([group])], problem


def _shortfall(job: Job) -> str | None:
    found = processes.gather(lambda: shortfall(job.footprint, launcher.count()))
    return next(filter(None, found), None)


@contextlib.contextmanager
def _loaded(job: Job, start: Checkpoint | None = None) -> Iterator[Models]:
    settings, count = job.settings, launcher.count()
    spread = f", {'sharded over' if settings.shard else 'in'} {count} processes" if count > 1 else ""
    length = f"{settings.minutes:g} minutes of steps" if settings.minutes else f"{job.steps} steps"
    log.info(
        "%s on %s: %s of %d rows from %d, on %s in %s%s.",
        *(settings.method or type(job.method).__name__, settings.model, length, settings.batch_size),
        *(len(job.train), settings.device, settings.dtype, spread),
    )
    if settings.minutes and not start and (pace := Pace.read(settings.pace, settings.minutes)).is_whole:
        log.info("The recorded pace decides, and not the clock: %d steps.", pace.plans[-1][1])
    if "lr" not in settings.model_fields_set:
        kind = "a LoRA adapter" if settings.lora_rank else "all weights"
        size = f"{job.footprint.trained[0].parameters / 1e6:,.0f}M"
        falls = ", falling to a third" if settings.lr_schedule == "settling" else ""
        log.info(
            "Learning rate %g%s, for %s of a model with %s parameters. --lr sets another.",
            *(settings.lr, falls, kind, size),
        )
    for remark in job.method.remarks:
        log.info("%s", remark)
    if settings.quantize and (policy := job.footprint.trained[0]).in_experts:
        share = policy.in_experts / policy.parameters
        held_in = str(tensor_dtype(settings.dtype)).removeprefix("torch.")
        log.warning("--quantize leaves the experts in %s: %.0f%% of the weights.", held_in, 100 * share)
    if count > settings.batch_size:
        log.warning("A step has %d rows for %d processes, so some idle.", settings.batch_size, count)
    if problem := _shortfall(job):
        log.warning("%s", problem)
    if job.footprint.shards == 1:  # FSDP's buffers come and go, and would leave a kept heap full of holes.
        keep_freed_memory()
    with job.runtime.loaded(job.method.load, start.folder if start else None) as models:
        if (footprint := job.footprint).on_cpu and footprint.shards == 1:
            weights = (weight for each in models.backbones for weight in each.body.parameters())
            use_huge_pages(weights, int(min(footprint.peak(), footprint.total) - RUNTIME))
            if not (problem or settings.dry_run):
                touch_ahead(int(footprint.soon_needed()))
        yield models
    return_freed_memory()
