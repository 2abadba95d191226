"""Writes a run's folder as the run goes on."""

from collections.abc import Iterable
from typing import Any

from burnish.config.recipe import to_toml
from burnish.config.references import reference_to
from burnish.errors import InputError
from burnish.model.hub import absolute
from burnish.runlog.files import write_atomically
from burnish.runlog.run import STATE, Run, append_lines, config_path, metrics_path, samples_path
from burnish.runlog.state import TrainerState
from burnish.training.job import Job

PATHS = ("model", "teacher", "critic", "out", "chat_template")


class Record:
    def __init__(self, run: Run, state: TrainerState) -> None:
        self.run = run
        self._state = state

    def begin(self, job: Job) -> None:
        """Write the settings so that they hold from any directory, and keep rows that were only in memory."""
        settings, own = job.settings, type(job.method)
        method_name = settings.method or reference_to(own) or f"<{own.__name__}>"
        try:
            self.run.folder.mkdir(parents=True, exist_ok=True)
            changes: dict[str, Any] = {
                name: absolute(value) for name, value in settings if name in PATHS and value is not None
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
            return absolute(source)
        number = list(job.sources).index(name)
        path = self.run.folder / "data" / (f"eval-{number}.jsonl" if number else "train.jsonl")
        path.parent.mkdir(exist_ok=True)
        job.sources[name].write_jsonl(path)
        return absolute(str(path))
