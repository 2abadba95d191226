"""Checkpoints: a model that loads with from_pretrained, beside all that the run needs to go on.

Everything in one is safetensors, JSON or TOML, so loading it runs no code.
"""

import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.config.recipe import FORMAT
from burnish.distributed import processes
from burnish.distributed.slices import whole_pieces
from burnish.runlog.estimate import RowScore
from burnish.runlog.files import recover, remove
from burnish.runlog.manifest import find_damage, foreign_files, write_manifest
from burnish.runlog.run import CONFIG, PROGRESS, RESUME, STATE, Run, checkpoint_path, checkpoints
from burnish.runlog.state import TrainerState
from burnish.training.length import Spent

log = logging.getLogger("burnish")


@dataclass
class Result:
    """One evaluation of one set."""

    scores: list[RowScore]
    """In the method's first goal."""
    example: dict[str, Any] = field(default_factory=dict)
    others: dict[str, list[RowScore]] = field(default_factory=dict)
    """In its other goals."""
    failures: int = 0


@dataclass
class Progress(Spent):
    """How far a run has come, beyond trainer_state.json. A new field needs a default, for stored runs."""

    seconds: float = 0.0
    processes: int = 1
    steps_with_gradient: int = 0
    evaluated_step: int | None = None
    compared_from: int = 0
    """The step of `before`."""
    has_unlogged_change: bool = False
    """Of the measure. The log's next row says so."""
    before: dict[str, Result] = field(default_factory=dict)
    latest: dict[str, Result] = field(default_factory=dict)
    unlogged_metrics: dict[str, list[Any]] = field(default_factory=dict)
    samples_bytes: int = 0
    """The length of samples.jsonl at this point."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the data, by split."""
    measure: dict[str, str] = field(default_factory=dict)
    """A digest of each reward and of the chat template."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        values = json.loads(text)
        for key in ("before", "latest"):
            values[key] = {name: Result(**result) for name, result in values[key].items()}
        return cls(**values)


@dataclass
class Checkpoint:
    folder: Path
    state: TrainerState
    progress: Progress

    @property
    def config(self) -> Path:
        """The settings as they were when it was taken."""
        return self.folder / RESUME / CONFIG

    def tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        for path in sorted((self.folder / RESUME).glob(f"{kind}-*.safetensors")):
            # A copy, since what is loaded maps a file that pruning will delete.
            yield from ((name, tensor.clone()) for name, tensor in load_file(path).items())

    def write(self, config: str, **tensors: dict[str, Tensor]) -> None:
        """Complete a folder that holds the models."""
        for kind, named in tensors.items():
            for number, piece in enumerate(whole_pieces(named), 1):
                path = self.folder / RESUME / f"{kind}-{number:05}.safetensors"
                processes.first(partial(save_file, piece, path))
        processes.first(lambda: self._finish(config))

    def _finish(self, config: str) -> None:
        self.config.write_text(config, encoding="utf-8", errors="backslashreplace")
        (self.folder / RESUME / PROGRESS).write_text(self.progress.to_json(), encoding="utf-8")
        self.state.write(self.folder / STATE)
        write_manifest(self.folder, FORMAT)


def last_whole(run: Run) -> tuple[Checkpoint | None, list[Path]]:
    """The latest checkpoint that is undamaged, and the damaged ones that were met on the way."""
    recover(run.folder)
    damaged: list[Path] = []
    for folder in reversed(checkpoints(run).values()):
        if damage := find_damage(folder):
            log.warning("%s is damaged and is passed over: %s.", folder, damage)
            damaged.append(folder)
            continue
        state = TrainerState(**json.loads((folder / STATE).read_bytes()))
        progress = Progress.from_json((folder / RESUME / PROGRESS).read_bytes())
        best = checkpoint_path(run, state.best_global_step) if state.best_global_step else folder
        if best != folder and (damage := find_damage(best) if best.exists() else "it is gone"):
            log.warning("%s no longer counts as the best checkpoint: %s.", best, damage)
            if best.exists():
                damaged.append(best)
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        return Checkpoint(folder, state, progress), damaged
    return None, damaged


def set_aside(folder: Path) -> None:
    """Keep a damaged checkpoint, under a name that pruning does not count as a good one."""
    names = (folder.with_name(f"damaged-{folder.name}{'+' * n}") for n in itertools.count())
    folder.rename(next(name for name in names if not name.exists()))


def prune(run: Run, keep: int, best_step: int | None) -> None:
    """A checkpoint in which the user has put files of their own stays."""
    for step, path in list(checkpoints(run).items())[:-keep]:
        if step != best_step and not foreign_files(path):
            remove(path)
