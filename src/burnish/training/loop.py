"""The training loop. A checkpoint is only ever taken between two steps, where the run's state is whole."""

import contextlib
import copy
import logging
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from burnish import launcher
from burnish.config.settings import BUDGETS, Settings
from burnish.data import Order, prompt_text
from burnish.display.live import Display
from burnish.display.summary import Summary
from burnish.distributed import processes
from burnish.doctor.live import Watch
from burnish.doctor.terminal import as_sentences
from burnish.errors import BurnishError, Diverged
from burnish.groups import Group
from burnish.runlog.log import MEASURE_CHANGED
from burnish.runlog.run import Run
from burnish.runtime.models import Models
from burnish.seeding import seeded
from burnish.training.callbacks import Callback, Callbacks
from burnish.training.evaluation import evaluate, note_if_best
from burnish.training.interruptions import Abandoned, Interruptions
from burnish.training.job import Job
from burnish.training.length import rows_left
from burnish.training.optimizer import Optimizer, lr_factor
from burnish.training.plan import Plan
from burnish.training.saving.checkpoint import Checkpoint, Progress
from burnish.training.saving.logbook import Logbook, kept_models
from burnish.training.saving.resuming import measure_of
from burnish.training.saving.saver import Saver
from burnish.training.splits import split_name
from burnish.training.update import Updater
from burnish.training.verdict import summarise

log = logging.getLogger("burnish")

MAX_NON_FINITE_STREAK = 5


class Trainer:
    def __init__(
        self,
        job: Job,
        models: Models,
        display: Display,
        start: Checkpoint | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.job, self.method, self.runtime, self.state = job, job.method, job.runtime, job.runtime.state
        self.models = models
        self.display = display
        self.run = Run(job.settings.out)
        self.optimizer = Optimizer(models.parameters(), job.settings)
        self.progress = start.progress if start else Progress()
        self.progress.fingerprints, self.progress.processes = job.fingerprints, launcher.count()
        self.progress.measure = measure_of(job)
        if start:
            self.runtime.restore(start.state, start.progress.unlogged_metrics)
            self.method.memory.update(start.tensors("method"))
            self.optimizer.load(start.tensors("optimizer"))
        if job.settings.moves_reference:
            models.moving_reference.move(start.tensors("reference") if start else None)
        self.logbook = Logbook(job)
        self.callbacks = Callbacks(callbacks, self.state.log_history)
        self.saver = Saver(job, models, self.optimizer, self.logbook)
        self.updater = Updater(job.method, models, self.optimizer, self.logbook.amend_alone)
        self.order = Order(len(job.train), job.settings.seed, self.progress.rows_drawn)
        self._interruptions = Interruptions(display.stopping)
        self._whole_memory: dict[str, Tensor] | None = None
        """The method's memory as it was between steps. None while there is no such state to go back to."""
        self._plan = Plan(job, self.progress, self.logbook)
        self._last_lr_factor = 0.0
        self._counted_until = time.monotonic()

    @property
    def settings(self) -> Settings:
        return self.runtime.settings

    def train(self) -> Summary:
        self._plan.begin()
        self._last_lr_factor = self._lr_factor(max(self.state.global_step - 1, 0))
        self._note_if_moved()
        self.logbook.begin(self.progress.samples_bytes)
        self._plan.record_pace()
        self.models.rebase(kept_models(self.job))
        supervised = self.runtime.supervised(self._interruptions.alone, self._record_budgets)
        with contextlib.closing(self.logbook), self._interruptions, supervised:
            try:
                self._loop()
            except BurnishError as error:
                if not processes.is_common(error):
                    raise
                self._rescue(error)
                raise type(error)(f"{error} {self.saver.way_on()}") from error.__cause__
            except BaseException as error:
                try:
                    self._rescue(error)
                finally:
                    log.info("%s", self.saver.way_on())
                raise
        return summarise(self.job, self.run, self.progress)

    def _loop(self) -> None:
        settings, state, progress = self.settings, self.state, self.progress
        self.display.begin(state.global_step, state.max_steps)
        watch = Watch(settings.method, state.max_steps)
        watch.update(state.log_history)  # A resumed run was told of these before.
        while True:
            step, last = state.global_step, state.global_step == state.max_steps
            if self.runtime.metrics.tallies and (last or step % settings.log_every == 0):
                self._log()
            due = self.saver.is_due()
            is_planned = last or step % state.eval_steps == 0 or step == progress.compared_from
            if progress.evaluated_step != step and is_planned:
                due |= self._evaluate() or last
            if due:
                self._checkpoint()
            if self.updater.non_finite_streak >= MAX_NON_FINITE_STREAK:
                self._halt(self.updater.non_finite_streak)
            if self._is_told_to_stop() and not last:
                log.info("A callback has ended the run at step %d.", step)
                self._plan.end_now()
                continue
            self._consult(watch, last)
            if last:
                break
            with seeded(settings.seed, step):
                self._step()
            self._prune()
        self._prune()
        self.saver.final()

    def _is_told_to_stop(self) -> bool:
        if not self.callbacks.have_news:
            return False
        self._mark_whole()  # So that the run is saved if a callback fails.
        return self.callbacks.show_news()

    def _halt(self, streak: int) -> None:
        self._mark_whole()
        message = (
            f"{streak} updates in a row had a loss or gradient that was not finite. None "
            "reached the weights. Look at the rewards and data of those steps, or lower lr in config.toml."
        )
        if proven := self.saver.proven_step:
            message += f" Delete the checkpoints after step {proven} to go back to sound weights."
        raise BurnishError(message)

    def _consult(self, watch: Watch, last: bool) -> None:
        watch.max_steps = self.state.max_steps
        news = watch.update(self.state.log_history)
        dead = watch.fatal if self.settings.halt and not last else None
        for finding in news:
            if finding is not dead:
                log.warning("%s", as_sentences(finding))
        if dead:
            self._mark_whole()
            raise BurnishError(
                f"The run is halted, since it can no longer learn. {as_sentences(dead)} "
                "To train on regardless, resume with --no-halt."
            )

    def _prune(self) -> None:
        """A checkpoint pushes out older ones only once the next step has shown that it can be trained on."""
        if not self.updater.non_finite_streak:
            self.saver.prune()

    def _record_budgets(self) -> None:
        self.logbook.amend(**self.settings.model_dump(include=set(BUDGETS)))

    def _step(self) -> None:
        method, state, drawn = self.method, self.state, list[Group]()
        self._mark_whole()
        self._interruptions.allow()
        self.runtime.timer.lap()
        self.runtime.forget_products()
        self.display.stepping()

        draws = 0

        def draw(count: int = self.settings.batch_size) -> list[Group]:
            nonlocal draws
            serial = self.order.position
            if draws or self.progress.extra_batches:
                count = int(min(count, rows_left(self.job, serial)))
            if not count:
                return []
            draws += 1
            rows = [self.job.train[index] for index in self.order.take(count)]
            groups = self.job.encoder.encode(rows, "train", serial)
            drawn.extend(groups)
            return groups

        with torch.no_grad():
            groups = method.gather(draw)
        share_of_lr = self._lr_factor(state.global_step)
        norms = [self.updater.run(each, share_of_lr, self._commit) for each in method.updates(groups)]
        self._commit()
        self.progress.steps_with_gradient += any(norms)
        self._note_if_moved()
        self.progress.extra_batches += max(draws - 1, 0)
        self._last_lr_factor = share_of_lr
        state.global_step += 1
        if self.settings.moves_reference_after(state.global_step):
            self.models.moving_reference.move()
            method.metrics.sum("reference_moves", 1)
        self.progress.rows_drawn = self.order.position
        state.epoch = self.order.epoch
        state.num_input_tokens_seen += sum(len(g.prompt) + len(c.ids) for g in drawn for c in g.completions)
        samples = list(method.samples(drawn))
        self.logbook.keep_samples("train", samples)

        phases = self.runtime.timer.lap()
        phases["training_step"] = sum(phases.values())
        self.progress.count_step(processes.first(lambda: phases["training_step"]), state.global_step)
        self._plan.update_length()
        self._plan.record_pace()
        for phase, seconds in phases.items():
            method.metrics.sum(f"timer/{phase}", seconds)
        method.metrics.sum("steps", 1)
        figures = method.metrics.result()
        shown = {label: figures[key] for label, key in method.shown.items() if key in figures}
        sample = samples[0] | {"prompt_text": prompt_text(samples[0]["prompt"])} if samples else None
        self.display.stepped(state.global_step, state.max_steps, shown, sample)

    def _note_if_moved(self) -> None:
        self.runtime.rounds_alike = self.models.is_compared and not self.progress.steps_with_gradient

    def _lr_factor(self, steps_done: int) -> float:
        schedule, warmup_steps = self.settings.lr_schedule, self.settings.warmup_steps
        return self.method.lr_scale * lr_factor(schedule, steps_done, warmup_steps, self.state.max_steps)

    def _log(self) -> None:
        figures = self.runtime.metrics.result()
        self.runtime.metrics.tallies.clear()
        steps = figures.pop("steps")
        figures |= {key: seconds / steps for key, seconds in figures.items() if key.startswith("timer/")}
        figures["step_time"] = figures["timer/training_step"]
        figures["learning_rate"] = (self.settings.lr or 0) * self._last_lr_factor
        figures["num_tokens"] = self.state.num_input_tokens_seen
        self._add_row(figures)

    def _add_row(self, figures: dict[str, float]) -> None:
        self.logbook.log((figures | {MEASURE_CHANGED: 1}) if self.progress.has_unlogged_change else figures)
        self.progress.has_unlogged_change = False

    def _evaluate(self) -> bool:
        """Returns whether these are the best trained weights so far."""
        state, progress, is_best = self.state, self.progress, False
        self._mark_whole()
        self._interruptions.allow()
        self.display.busy("evaluating")
        with seeded(self.settings.seed):
            evaluations = {name: evaluate(self.job, name) for name in self.job.held_out}
        self._commit()
        progress.evaluated_step = state.global_step
        for name, (result, figures, samples) in evaluations.items():
            progress.latest[name] = result
            if state.global_step == progress.compared_from:
                progress.before[name] = result
            self._add_row(figures)
            self.logbook.keep_samples(split_name(name), samples)
            is_best |= note_if_best(self.job, figures)
        return is_best

    def _mark_whole(self) -> None:
        """Remember this point, so that what follows can be abandoned until `_commit`."""
        progress, now = self.progress, time.monotonic()
        progress.rows_drawn = self.order.position
        progress.unlogged_metrics = copy.deepcopy(self.runtime.metrics.tallies)
        progress.seconds, self._counted_until = progress.seconds + now - self._counted_until, now
        self._whole_memory = {name: tensor.clone() for name, tensor in self.method.memory.items()}

    def _commit(self) -> None:
        self._interruptions.hold()
        self._whole_memory = None

    def _checkpoint(self) -> None:
        self._mark_whole()
        self._save_last_whole_state()

    def _save_last_whole_state(self) -> None:
        memory = self._whole_memory or {}
        self._commit()
        self.display.busy("saving")
        self.saver.checkpoint(self.progress, memory)

    def _rescue(self, cause: BaseException) -> None:
        """Save what can be saved of a run that has to stop, pruning nothing."""
        self._interruptions.hold()
        if not processes.is_common(cause):
            return
        unsaved = self._whole_memory is not None and self.saver.is_behind
        try:
            if unsaved and not isinstance(cause, Diverged | Abandoned):
                self._save_last_whole_state()
            self.logbook.write_state()
        except BurnishError as error:
            log.warning("%s", error)
