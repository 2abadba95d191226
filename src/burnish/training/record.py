"""Writes a run's folder as the run goes on."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from burnish.config.recipe import to_toml
from burnish.errors import InputError
from burnish.runlog.files import write_atomically
from burnish.runlog.run import STATE, Run, append_lines, config_path, metrics_path, samples_path
from burnish.runlog.state import TrainerState
from burnish.training.job import Job


class Record:
    def __init__(self, run: Run, state: TrainerState) -> None:
        self.run = run
        self._state = state

    def begin(self, job: Job, method_name: str) -> None:
        """Write the settings so that they hold from any directory, and keep rows that were only in memory."""
        settings = job.settings
        try:
            self.run.folder.mkdir(parents=True, exist_ok=True)
            changes = {
                name: _absolute(value)
                for name, value in settings
                if name in ("model", "out", "chat_template") and value is not None
            }
            changes["data"] = self._keep(job, None, settings.data)
            changes["eval"] = {name: self._keep(job, name, source) for name, source in settings.eval.items()}
            changes |= job.method.recorded_settings()
            write_atomically(config_path(self.run), to_toml(method_name, settings.model_copy(update=changes)))
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.run.folder}: {error.strerror}. Choose another --out."
            ) from None

    def log(self, figures: dict[str, float]) -> None:
        row = {"step": self._state.global_step, "epoch": self._state.epoch, **figures}
        self._state.log_history.append(row)
        append_lines(metrics_path(self.run), [row])

    def keep_samples(self, split: str, samples: Iterable[dict[str, Any]]) -> None:
        rows = ({"step": self._state.global_step, "split": split, **sample} for sample in samples)
        append_lines(samples_path(self.run), rows)

    def write_state(self) -> None:
        write_atomically(self.run.folder / STATE, self._state.to_json())

    def _keep(self, job: Job, name: str | None, source: Any) -> Any:
        if isinstance(source, str):
            return _absolute(source)
        number = list(job.sources).index(name)
        path = self.run.folder / "data" / (f"eval-{number}.jsonl" if number else "train.jsonl")
        path.parent.mkdir(exist_ok=True)
        job.sources[name].write_jsonl(path)
        return _absolute(str(path))


def _absolute(name: str) -> Any:
    """A local path in full; a name on the Hub as it is."""
    return os.fspath(Path(name).resolve()) if Path(name).exists() else name
