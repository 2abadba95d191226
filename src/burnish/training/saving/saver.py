"""Writes a run's checkpoints and its final model, and prunes old checkpoints."""

import time
from pathlib import Path

from torch import Tensor

from burnish.distributed import processes
from burnish.errors import Diverged
from burnish.runlog.run import RESUME, checkpoint_path
from burnish.runtime.models import Models
from burnish.training.job import Job
from burnish.training.optimizer import Optimizer
from burnish.training.saving.checkpoint import Checkpoint, Progress, prune
from burnish.training.saving.logbook import Logbook


class Saver:
    def __init__(self, job: Job, models: Models, optimizer: Optimizer, logbook: Logbook) -> None:
        self._runtime, self._state = job.runtime, job.runtime.state
        self._models, self._optimizer, self._logbook = models, optimizer, logbook
        self._saved_at = time.monotonic()
        self.saved_step = self._state.global_step
        self.proven_step = 0
        """The latest checkpoint whose weights have gone on to give a finite gradient."""

    @property
    def is_behind(self) -> bool:
        return self._state.global_step > self.saved_step

    def is_due(self) -> bool:
        state, settings = self._state, self._runtime.settings
        overdue = processes.first(lambda: time.monotonic() - self._saved_at > settings.save_minutes * 60)
        planned = state.global_step == state.max_steps or state.global_step % settings.save_every == 0
        return self.is_behind and (overdue or planned)

    def checkpoint(self, progress: Progress, memory: dict[str, Tensor]) -> None:
        if not self._optimizer.is_finite():
            raise Diverged("The weights are not finite, so they are not saved. Lower lr in config.toml.")
        logbook, step = self._logbook, self._state.global_step
        logbook.note_trained(progress.rows_drawn)
        with logbook.new_folder(checkpoint_path(logbook.run, step)) as folder:
            progress.samples_bytes = logbook.sync_samples()
            self._save_model(folder)
            processes.first((folder / RESUME).mkdir)
            self._models.save_others(folder)
            checkpoint = Checkpoint(folder, self._state, progress)
            tensors = {"optimizer": self._optimizer.state(), "method": memory}
            if self._runtime.settings.moves_reference:
                tensors["reference"] = self._models.moving_reference.weights
            checkpoint.write(logbook.config, **tensors)
        self.saved_step, self._saved_at = step, time.monotonic()
        logbook.write_state()

    def prune(self) -> None:
        """For when the latest checkpoint has shown that it can be trained on."""
        if self.proven_step < self.saved_step:
            self.proven_step, logbook = self.saved_step, self._logbook
            logbook.write(
                lambda: prune(logbook.run, self._runtime.settings.keep, self._state.best_global_step)
            )

    def final(self) -> None:
        with self._logbook.new_folder(self._logbook.run.final) as folder:
            self._save_model(folder)
        self._logbook.write_state()

    def way_on(self) -> str:
        saved = f"Step {self.saved_step} is saved." if self.saved_step else "No step is saved."
        return f"{saved} To go on: {self._logbook.how_to_resume}"

    def _save_model(self, folder: Path) -> None:
        self._models.save(folder)
        processes.first(lambda: self._runtime.renderer.tokenizer.save_pretrained(folder))
