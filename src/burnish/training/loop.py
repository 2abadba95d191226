"""The training loop. A checkpoint is only ever taken between two steps, where the run's state is whole."""

import contextlib
import copy
import logging
import math
import time

import torch
from torch import Tensor

from burnish import launcher
from burnish.data import Order, prompt_text
from burnish.display.live import Display
from burnish.display.summary import Summary
from burnish.distributed import processes
from burnish.doctor.live import Watch
from burnish.doctor.terminal import as_sentences
from burnish.errors import BurnishError, Diverged
from burnish.groups import Group
from burnish.runlog.log import MEASURE_CHANGED
from burnish.runlog.metrics import Metrics
from burnish.runlog.run import Run, checkpoint_path
from burnish.runtime.models import Models
from burnish.runtime.sharing import Sharing
from burnish.seeding import seeded
from burnish.training.evaluation import evaluate, note_if_best
from burnish.training.interruptions import Abandoned, Interruptions
from burnish.training.job import Job, planned_steps
from burnish.training.optimizer import Optimizer, lr_factor
from burnish.training.progress import Progress
from burnish.training.saving.checkpoint import Checkpoint
from burnish.training.saving.logbook import Record, kept_models
from burnish.training.saving.resuming import measure_of
from burnish.training.saving.saver import Saver
from burnish.training.splits import split_name
from burnish.training.update import accumulate, accumulate_sharded
from burnish.training.verdict import summarise

log = logging.getLogger("burnish")

MAX_NON_FINITE_STREAK = 5


class Trainer:
    def __init__(self, job: Job, models: Models, display: Display, start: Checkpoint | None = None) -> None:
        self.job, self.method, self.settings = job, job.method, job.settings
        self.models = models
        self.display = display
        self.run = Run(job.settings.out)
        self.optimizer = Optimizer(models.parameters(), job.settings)
        self.progress = start.progress if start else Progress()
        self.progress.fingerprints, self.progress.processes = job.fingerprints, launcher.count()
        self.progress.measure = measure_of(job)
        if start:
            self.method.state, self.method.metrics = start.state, Metrics(start.progress.unlogged_metrics)
            self.method.memory.update(start.tensors("method"))
            self.optimizer.load(start.tensors("optimizer"))
        self.state = self.method.state
        self.record = Record(job, self.state)
        self.saver = Saver(job, models, self.optimizer, self.record)
        self.order = Order(len(job.train), job.settings.seed, self.progress.rows_drawn)
        self._interruptions = Interruptions(display.stopping)
        self._whole_memory: dict[str, Tensor] | None = None
        """The method's memory as it was between steps. None while there is no such state to go back to."""
        self._non_finite_streak = 0
        self._last_lr_factor = 0.0
        self._counted_until = time.monotonic()

    def train(self) -> Summary:
        self._plan()
        self.record.begin(self.progress.samples_bytes)
        self.models.rebase(kept_models(self.job))
        self.method.sharing = Sharing(self._interruptions.alone, self._adopt_budgets)
        with contextlib.closing(self.record), self._interruptions:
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
            finally:
                self.method.sharing = Sharing()  # A cycle would keep the weights in memory.
        return summarise(self.job, self.run, self.progress)

    def _loop(self) -> None:
        settings, state, progress = self.settings, self.state, self.progress
        assert settings.eval_every
        self.display.begin(state.global_step, state.max_steps)
        watch = Watch(settings.method, state.max_steps)
        watch.update(state.log_history)  # A resumed run was told of these before.
        while True:
            step, last = state.global_step, state.global_step == state.max_steps
            if self.method.metrics.tallies and (last or step % settings.log_every == 0):
                self._log()
            due = self.saver.is_due()
            is_planned = last or step % settings.eval_every == 0 or step == progress.compared_from
            if progress.evaluated_step != step and is_planned:
                due |= self._evaluate() or last
            if due:
                self._checkpoint()
            if self._non_finite_streak >= MAX_NON_FINITE_STREAK:
                self._halt()
            self._consult(watch, last)
            if last:
                break
            with seeded(settings.seed, step):
                self._step()
            self._prune()
        self._prune()
        self.saver.final()

    def _halt(self) -> None:
        self._mark_whole()
        message = (
            f"{self._non_finite_streak} updates in a row had a loss or gradient that was not finite. None "
            "reached the weights. Look at the rewards and data of those steps, or lower lr in config.toml."
        )
        if proven := self.saver.proven_step:
            message += f" Delete the checkpoints after step {proven} to go back to sound weights."
        raise BurnishError(message)

    def _consult(self, watch: Watch, last: bool) -> None:
        news = watch.update(self.state.log_history)
        dead = watch.fatal if self.settings.halt and not last else None
        for finding in news:
            if finding is not dead:
                log.warning("%s", as_sentences(finding))
        if dead:
            self._mark_whole()
            raise BurnishError(
                f"The run is halted, since it can no longer learn. {as_sentences(dead)} "
                "To train on regardless, set halt = false in config.toml, or start with --no-halt."
            )

    def _prune(self) -> None:
        """A checkpoint pushes out older ones only once the next step has shown that it can be trained on."""
        if not self._non_finite_streak:
            self.saver.prune()

    def _adopt_budgets(self) -> None:
        settings = self.method.settings
        self.models.set_token_budget(settings.token_budget)
        self.record.amend(token_budget=settings.token_budget, cache_gb=settings.cache_gb)

    def _plan(self) -> None:
        settings, state = self.settings, self.state
        state.max_steps = planned_steps(self.job, state.global_step, self.progress)
        self._last_lr_factor = self._lr_factor(max(state.global_step - 1, 0))
        state.train_batch_size = settings.batch_size
        state.num_train_epochs = math.ceil(
            self.job.steps / math.ceil(len(self.job.train) / settings.batch_size)
        )
        state.logging_steps, state.save_steps = settings.log_every, settings.save_every
        state.eval_steps = settings.eval_every or 0
        if state.best_global_step:
            state.best_model_checkpoint = str(checkpoint_path(self.run, state.best_global_step))

    def _step(self) -> None:
        method, state, drawn = self.method, self.state, list[Group]()
        self._mark_whole()
        self._interruptions.allow()
        method.timer.lap()
        self.display.stepping()

        draws, left = 0, self.job.steps - state.global_step - self.progress.extra_batches

        def draw() -> list[Group]:
            nonlocal draws
            if draws and draws >= left and "steps" not in self.settings.model_fields_set:
                return []
            draws += 1
            serial = self.order.position
            rows = [self.job.train[index] for index in self.order.take(self.settings.batch_size)]
            groups = self.job.encoder.encode(rows, "train", serial)
            drawn.extend(groups)
            return groups

        with torch.no_grad():
            groups = method.gather(draw)
        norms = [self._update(update) for update in method.updates(groups)]
        self._commit()
        self.progress.steps_with_gradient += any(norms)
        self.progress.extra_batches += max(draws - 1, 0)
        self._last_lr_factor = self._lr_factor(state.global_step)
        state.global_step += 1
        state.max_steps = planned_steps(self.job, state.global_step, self.progress)
        state.epoch = self.order.epoch
        state.num_input_tokens_seen += sum(len(g.prompt) + len(c.ids) for g in drawn for c in g.completions)
        samples = list(method.samples(drawn))
        self.record.keep_samples("train", samples)

        phases = method.timer.lap()
        phases["training_step"] = sum(phases.values())
        for phase, seconds in phases.items():
            method.metrics.sum(f"timer/{phase}", seconds)
        method.metrics.sum("steps", 1)
        figures = method.metrics.result()
        shown = {label: figures[key] for label, key in method.shown.items() if key in figures}
        sample = samples[0] | {"prompt_text": prompt_text(samples[0]["prompt"])} if samples else None
        self.display.stepped(state.global_step, state.max_steps, shown, sample)

    def _update(self, groups: list[Group]) -> float:
        """One optimiser step. Returns the norm of the gradient that it applied."""
        method, count = self.method, self.method.count(groups)
        if not count:
            method.metrics.sum("empty_updates", 1)
            return 0.0
        with self.models.apart():
            loss = self._find_gradient([group for group in groups if group.has_gradient], count)
            self._commit()
            with method.timer.phase("optimizer"):
                norm = self.optimizer.gradient_norm()
                finite = math.isfinite(loss) and math.isfinite(norm)
                if finite:
                    self.optimizer.step(self._lr_factor(self.state.global_step), norm)
                self.optimizer.clear_gradients()
        method.metrics.mean("loss", loss)
        method.metrics.mean("grad_norm", norm)
        self._non_finite_streak = 0 if finite else self._non_finite_streak + 1
        if not finite:
            method.metrics.sum("skipped_updates", 1)
            step = self.state.global_step + 1
            log.warning("Step %d: the loss or gradient is not finite, so the update is skipped.", step)
        return norm if finite else 0.0

    def _find_gradient(self, groups: list[Group], count: float) -> float:
        """Returns the loss."""
        method, shards = self.method, self.models.shards
        with method.timer.phase("forward_backward"):
            if shards:
                loss = accumulate_sharded(method, groups, count, shards.root, self.record.amend_alone)
            else:
                loss = accumulate(method, groups, count, self.optimizer.start_gradients)
        if launcher.count() > 1:
            with method.timer.phase("gradient_sync"):
                self.optimizer.sum_gradients()
        return loss

    def _lr_factor(self, steps_done: int) -> float:
        return lr_factor(
            self.settings.lr_schedule, steps_done, self.settings.warmup_steps, self.state.max_steps
        )

    def _log(self) -> None:
        figures, self.method.metrics = self.method.metrics.result(), Metrics()
        steps = figures.pop("steps")
        figures |= {key: seconds / steps for key, seconds in figures.items() if key.startswith("timer/")}
        figures["step_time"] = figures["timer/training_step"]
        figures["learning_rate"] = (self.settings.lr or 0) * self._last_lr_factor
        figures["num_tokens"] = self.state.num_input_tokens_seen
        self._add_row(figures)

    def _add_row(self, figures: dict[str, float]) -> None:
        self.record.log((figures | {MEASURE_CHANGED: 1}) if self.progress.has_unlogged_change else figures)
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
            self.record.keep_samples(split_name(name), samples)
            is_best |= note_if_best(self.job, figures)
        return is_best

    def _mark_whole(self) -> None:
        """Remember this point, so that what follows can be abandoned until `_commit`."""
        progress, now = self.progress, time.monotonic()
        progress.rows_drawn = self.order.position
        progress.unlogged_metrics = copy.deepcopy(self.method.metrics.tallies)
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
            self.record.write_state()
        except BurnishError as error:
            log.warning("%s", error)
