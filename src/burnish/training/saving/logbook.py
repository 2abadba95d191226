"""Writes a run's folder as the run goes on. Every process calls these, and the first writes."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from burnish import launcher
from burnish.config.online import OnlineSettings
from burnish.config.recipe import to_toml
from burnish.config.recorded import is_unnamed, relocated, unnamed_in
from burnish.config.references import reference_to
from burnish.config.settings import BUDGETS
from burnish.config.trust import remember
from burnish.data import absolute_source
from burnish.data.exposure import Exposure, inherited_by
from burnish.data.formats import gym
from burnish.distributed import processes
from burnish.json_values import json_in
from burnish.model.kernel import pieces
from burnish.model.locating import absolute, pinned
from burnish.runlog.files import appearing, explained_writing, keep_users_files, sync, write_atomically
from burnish.runlog.manifest import MANIFEST
from burnish.runlog.run import (
    DATA,
    KERNELS,
    MODELS,
    RESUME,
    STATE,
    Run,
    append_lines,
    config_path,
    metrics_path,
    run_holding,
    samples_path,
)
from burnish.training.job import Job
from burnish.training.trackers import Trackers

T = TypeVar("T")

PATHS, MODEL_ROLES = ("out", "chat_template"), ("model", "teacher", "critic")


class Logbook:
    def __init__(self, job: Job) -> None:
        self.run = Run(job.settings.out)
        self.config = config_text(job)
        """What config.toml held at the start. The file may be edited meanwhile, for a later resume."""
        self._job = job
        self._state = job.runtime.state
        self._first_step = self._state.global_step
        self._trackers = Trackers()

    @property
    def how_to_resume(self) -> str:
        config, folder = tomllib.loads(self.config), str(self.run.folder)
        again = [f"{name}={'...' if name == 'env' else '[...]'}" for name in unnamed_in(config)]
        if is_unnamed(config["method"]):
            again.append(f"method={config['method'][1:-1]}")
        if again:
            return f"burnish.resume({folder!r}, {', '.join(again)})"
        return f"{launcher.command()} resume {shlex.quote(folder)}"

    def write(self, action: Callable[[], T]) -> T:
        with explained_writing(self.run.folder):
            return processes.first(action)

    @contextlib.contextmanager
    def new_folder(self, path: Path) -> Iterator[Path]:
        """A place to fill, which takes the name `path` once it is whole."""
        with explained_writing(self.run.folder), processes.entered_by_first(appearing(path)) as draft:
            yield draft
            processes.first(lambda: keep_users_files(path, draft))

    def begin(self, samples_bytes: int) -> None:
        """Write the settings, and put the logs as they were at the state's step."""

        def rewind() -> None:
            with appearing(config_path(self.run)) as draft:
                draft.write_text(self.config, encoding="utf-8", errors="backslashreplace", newline="\n")
                self._copy_rows_in_memory()
                _keep(kept_models(self._job))
                self._exposure(0).write(self.run.folder)
            remember(tomllib.loads(self.config))
            with appearing(metrics_path(self.run)) as draft:
                append_lines(draft, self._state.log_history)
            samples_path(self.run).touch()
            os.truncate(samples_path(self.run), min(samples_bytes, samples_path(self.run).stat().st_size))

        self.write(rewind)
        self.write_state()
        if processes.is_first():
            config = tomllib.loads(self.config)
            self._trackers.open(self._job.settings.track, self.run, self._state.global_step, config)

    def note_trained(self, rows_drawn: int) -> None:
        """Before the weights that were trained on these rows are saved."""
        self.write(lambda: self._exposure(rows_drawn).write(self.run.folder))

    def close(self) -> None:
        self._trackers.close(self._state.global_step == self._state.max_steps)

    def amend(self, **values: float | str) -> None:
        """Change settings in mid-run, leaving whatever else has been edited in config.toml."""
        self.config = _amended(self.config, values)
        processes.first(lambda: self.amend_alone(**values))

    def amend_alone(self, **values: float | str) -> None:
        """For any one process. If several write at once, they write the same."""
        path = config_path(self.run)
        with contextlib.suppress(OSError):
            write_atomically(path, _amended(path.read_text("utf-8", "replace"), values))

    def log(self, figures: dict[str, float]) -> None:
        row = {"step": self._state.global_step, "epoch": self._state.epoch}
        # All keep the first process's timings, so that all come to the same verdict on the log.
        # The log stays in memory, where a copy of each key in each row would outweigh the figures.
        row |= {sys.intern(key): value for key, value in processes.first(lambda: figures).items()}
        self._state.log_history.append(row)
        self.write(lambda: append_lines(metrics_path(self.run), [row]))
        self._trackers.log(self._state.global_step, figures)

    def keep_samples(self, split: str, samples: Iterable[dict[str, Any]]) -> None:
        rows = ({"step": self._state.global_step, "split": split, **sample} for sample in samples)
        self.write(lambda: append_lines(samples_path(self.run), rows))

    def sync_samples(self) -> int:
        """Returns their length in bytes."""

        def flush() -> int:
            samples_path(self.run).touch()
            sync(samples_path(self.run))
            return samples_path(self.run).stat().st_size

        return self.write(flush)

    def write_state(self) -> None:
        outcomes = processes.gather(lambda: pieces.outcomes)

        def replace() -> None:
            with appearing(self.run.folder / STATE) as draft:
                self._state.write(draft)
            self._write_kernels(outcomes)

        self.write(replace)

    def _write_kernels(self, by_process: list[dict[str, str]]) -> None:
        """Which pieces of the GPU path ran, by the step at which each launch of the run began."""
        outcomes: dict[str, str] = {}
        for piece, outcome in (item for each in by_process for item in each.items()):
            if outcomes.get(piece, pieces.RAN) == pieces.RAN:
                outcomes[piece] = outcome
        path = self.run.folder / KERNELS
        stored = json_in(path.read_bytes()) if path.exists() else None
        launches = stored.items() if isinstance(stored, dict) else ()
        kept = {step: each for step, each in launches if step.isdecimal() and int(step) < self._first_step}
        if kept or outcomes:
            write_atomically(path, json.dumps(kept | {str(self._first_step): outcomes}, indent=2))

    def _exposure(self, rows_drawn: int) -> Exposure:
        job = self._job
        labels = job.runtime.rewards.labels if job.runtime.rewards else []
        return replace(job.splits.exposure.after(job.train, rows_drawn, job.settings.seed), labels=labels)

    def _copy_rows_in_memory(self) -> None:
        if copies := _copies(self._job):
            with appearing(self.run.folder / DATA) as folder:
                folder.mkdir()
                for name, path in copies.items():
                    self._job.splits.sources[name].write_jsonl(folder / path.name, self._job.settings.column)


def config_text(job: Job) -> str:
    """The settings in a form that holds from any directory."""
    settings, own = job.settings, type(job.method)
    changes: dict[str, Any] = {name: absolute(value) for name, value in settings if name in PATHS and value}
    changes |= {name: pinned(value) for name, value in settings if name in MODEL_ROLES and value}
    files = {name: absolute_source(source) for name, source in _given(job).items() if isinstance(source, str)}
    files |= {name: str(path.resolve()) for name, path in _copies(job).items()}
    changes |= {"data": files[None], "eval": {name: files[name] for name in settings.eval}}
    if rewards := job.runtime.rewards:
        changes["reward"] = [reference or f"<{name}>" for name, reference in rewards.references.items()]
    if director := job.runtime.director:
        changes |= director.toolbox.references
    if isinstance(settings, OnlineSettings):
        changes["task"] = None  # It has become the data, the held-out set and the reward.
    method = settings.method or reference_to(own) or f"<{own.__name__}>"
    return to_toml(method, settings, relocated(changes, kept_models(job)), job.weights)


def kept_models(job: Job) -> dict[str, str]:
    """From the path of each model that another run holds to where this run keeps it. Both are absolute.

    A model in another run's folder is pruned or replaced when that run goes on.
    """
    run, places = Run(job.settings.out), dict[str, str]()
    for path in dict.fromkeys(Path(model).resolve() for model in job.models.values()):
        if (lender := run_holding(path)) and lender.folder != run.folder.resolve():
            place = run.folder.resolve() / MODELS / f"{lender.folder.name}-{path.name}"
            places[str(path)] = f"{place}-{len(places)}" if str(place) in places.values() else str(place)
    return places


def _keep(places: dict[str, str]) -> None:
    for source, place in places.items():
        Path(place).parent.mkdir(exist_ok=True)
        with appearing(Path(place)) as draft:
            shutil.copytree(
                source, draft, ignore=shutil.ignore_patterns(RESUME, MANIFEST), copy_function=_share
            )
            inherited_by(source).write(draft)


def _share(source: str, target: str) -> None:
    """Linked weights take no room for as long as both runs have them."""
    if source.endswith(".safetensors"):
        with contextlib.suppress(OSError):
            os.link(source, target)
    if not Path(target).exists():
        shutil.copyfile(source, target)


def _amended(config: str, values: dict[str, float | str]) -> str:
    """A changed budget comes to count as given. Other values change in the table of derived ones too."""
    for name, value in values.items():
        line = f"{name} = {json.dumps(value)}"
        config = re.sub(rf"(?m)^{name} = .*$", line, config, count=1 if name in BUDGETS else 0)
    return config


def _given(job: Job) -> dict[str | None, Any]:
    return {None: job.settings.data} | job.settings.eval


def _copies(job: Job) -> dict[str | None, Path]:
    """Where the run keeps the rows that no file holds. That folder is written whole, earlier copies too."""
    given, folder = _given(job), Path(job.settings.out, DATA)
    new = [name for name, each in given.items() if not isinstance(each, str) or each.startswith(gym.PREFIX)]
    return {
        name: folder / (f"eval-{number}.jsonl" if number else "train.jsonl")
        for number, (name, source) in enumerate(given.items())
        if name in new or (new and Path(source).parent == folder.resolve())
    }
