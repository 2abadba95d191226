"""Writes a run's folder as the run goes on."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from burnish.config.recipe import to_toml
from burnish.config.references import reference_to
from burnish.errors import BurnishError
from burnish.model.hub import absolute
from burnish.runlog.files import sync, write_atomically
from burnish.runlog.run import STATE, Run, append_lines, as_lines, config_path, metrics_path, samples_path
from burnish.runlog.state import TrainerState
from burnish.training.job import Job

PATHS = ("model", "teacher", "critic", "out", "chat_template")


class Record:
    def __init__(self, run: Run, state: TrainerState) -> None:
        self.run = run
        self._state = state

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # For a full disk, safetensors and tokenizers raise types of their own.
            if not isinstance(error, OSError) and "os error" not in str(error):
                raise
            cause = getattr(error, "strerror", None) or error
            raise BurnishError(f"Cannot write to {self.run.folder}: {cause}. Make room there.") from error

    def begin(self, job: Job, samples_bytes: int) -> None:
        """Write the settings, and put the logs as they were at the state's step."""
        with self.writing():
            self._write_config(job)
            write_atomically(metrics_path(self.run), "".join(as_lines(self._state.log_history)))
            samples_path(self.run).touch()
            os.truncate(samples_path(self.run), min(samples_bytes, samples_path(self.run).stat().st_size))
        self.write_state()

    def log(self, figures: dict[str, float]) -> None:
        row = {"step": self._state.global_step, "epoch": self._state.epoch, **figures}
        self._state.log_history.append(row)
        with self.writing():
            append_lines(metrics_path(self.run), [row])

    def keep_samples(self, split: str, samples: Iterable[dict[str, Any]]) -> None:
        rows = ({"step": self._state.global_step, "split": split, **sample} for sample in samples)
        with self.writing():
            append_lines(samples_path(self.run), rows)

    def sync_samples(self) -> int:
        """Returns their length in bytes."""
        samples_path(self.run).touch()
        sync(samples_path(self.run))
        return samples_path(self.run).stat().st_size

    def write_state(self) -> None:
        with self.writing():
            write_atomically(self.run.folder / STATE, self._state.to_json())

    def _write_config(self, job: Job) -> None:
        """The settings hold from any directory, and rows that were only in memory are kept beside them."""
        settings, own = job.settings, type(job.method)
        changes: dict[str, Any] = {
            name: absolute(value) for name, value in settings if name in PATHS and value
        }
        changes["data"] = self._keep(job, None, settings.data)
        changes["eval"] = {name: self._keep(job, name, source) for name, source in settings.eval.items()}
        changes |= job.method.recorded_settings()
        method = settings.method or reference_to(own) or f"<{own.__name__}>"
        write_atomically(config_path(self.run), to_toml(method, settings.model_copy(update=changes)))

    def _keep(self, job: Job, name: str | None, source: Any) -> str:
        if isinstance(source, str):
            return absolute(source)
        number = list(job.sources).index(name)
        path = self.run.folder / "data" / (f"eval-{number}.jsonl" if number else "train.jsonl")
        path.parent.mkdir(exist_ok=True)
        job.sources[name].write_jsonl(path, job.settings.column)
        return absolute(str(path))
