"""Which prompts a run's weights have been trained on, so that none of them ever counts as held out."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from burnish.config.recorded import recorded_recipe
from burnish.data.holdout import hash_of, split_holdout
from burnish.data.layouts import PAIRS, TARGETS, Shape
from burnish.data.loading import open_table
from burnish.data.order import shuffled
from burnish.data.table import Table
from burnish.errors import InputError
from burnish.runlog.files import appearing
from burnish.runlog.run import (
    PROGRESS,
    PROMPTS_SEEN,
    RESUME,
    Run,
    checkpoints,
    read_lines,
    run_holding,
    samples_path,
)

Hashes = NDArray[np.uint64]


def _none() -> Hashes:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Exposure:
    trained: Hashes = field(default_factory=_none)
    """By the run, and by the runs whose weights it started from."""
    held_out: Hashes = field(default_factory=_none)
    """Those that --holdout set aside."""
    labels: list[str] = field(default_factory=list)
    """All that the reward `choice` has had to choose from."""

    def after(self, table: Table, rows_drawn: int, seed: int) -> Self:
        drawn = table.hashes_of(shuffled(len(table), seed, 0)[:rows_drawn])
        return replace(self, trained=np.union1d(self.trained, drawn))

    def unseen(self, table: Table) -> Table:
        return _where(table, ~np.isin(table.prompt_hashes, self.trained))

    def set_aside(self, table: Table) -> Table:
        """The rows that the run has held out. A row that was reworded since may have been trained on."""
        rows = _where(table, np.isin(table.prompt_hashes, self.held_out))
        if not rows:
            raise InputError(
                f"{table.name} has changed, and no longer has the prompts that the run held out. Its rows "
                "may have been trained on in other words. Put the old file back, or evaluate on other data."
            )
        return rows

    def write(self, folder: Path) -> None:
        arrays = {"trained": self.trained, "held_out": self.held_out}
        with appearing(folder / PROMPTS_SEEN) as draft:
            draft.write_bytes(save(arrays, {"labels": json.dumps(self.labels)}))


def exposure_of(run: Run) -> Exposure:
    """Format 1 has no record, so it is pieced together."""
    if known := _read(run.folder / PROMPTS_SEEN):
        return known
    recipe = recorded_recipe(run)
    shape = {"sft": TARGETS, "dpo": PAIRS, "reward-model": PAIRS}.get(recipe.method)
    return _from_data(run, recipe.values, shape) if shape else _from_samples(run, recipe.values)


def recorded_exposure(run: Run) -> Exposure:
    """For going on with the run, which makes the record if there is none."""
    return _read(run.folder / PROMPTS_SEEN) or Exposure()


def inherited_by(model: str) -> Exposure:
    """What a model has been trained on, if it lies in a run's folder."""
    run = run_holding(Path(model))
    known = exposure_of(run) if run else _read(Path(model, PROMPTS_SEEN))
    return Exposure(known.trained) if known else Exposure()


def _read(path: Path) -> Exposure | None:
    if not path.is_file():
        return None
    try:
        with safe_open(path, "np") as file:
            labels = json.loads(file.metadata()["labels"])
            return Exposure(file.get_tensor("trained"), file.get_tensor("held_out"), labels)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and it is made again.") from None


def _from_samples(run: Run, values: Mapping[str, Any]) -> Exposure:
    """A method that samples keeps every prompt that it has answered."""
    hashes = defaultdict[str, set[int]](set)
    with contextlib.suppress(OSError, ValueError, KeyError):
        for sample in read_lines(samples_path(run)):
            hashes[sample["split"]].add(hash_of(sample["prompt"]))
    set_aside = ("eval_holdout" if "" in values.get("eval", {}) else "eval") if values.get("holdout") else ""
    return Exposure(np.fromiter(hashes["train"], np.uint64), np.fromiter(hashes[set_aside], np.uint64))


def _from_data(run: Run, values: Mapping[str, Any], shape: Shape) -> Exposure:
    """The fingerprint in the last checkpoint says whether the data is still the same."""
    progress: Mapping[str, Any] = {}
    try:
        for folder in list(checkpoints(run).values())[-1:]:
            progress = json.loads((folder / RESUME / PROGRESS).read_bytes())
        template, seed = values.get("prompt_template"), values.get("seed", 0)
        train = open_table(values["data"], shape, renames=values.get("column", {}), prompt_template=template)
        held_out = _none()
        if values.get("holdout"):
            train, rows = split_holdout(train, values["holdout"], seed)
            held_out = rows.prompt_hashes
    except (InputError, OSError, ValueError):
        return Exposure()
    if progress.get("fingerprints", {}).get("train", train.fingerprint) != train.fingerprint:
        return Exposure(np.unique(train.prompt_hashes))
    drawn = progress.get("rows_drawn", len(train) if run.final.exists() else 0)
    return Exposure(held_out=held_out).after(train, drawn, seed)


def _where(table: Table, wanted: NDArray[np.bool_]) -> Table:
    return table if wanted.all() else table.select(np.flatnonzero(wanted).tolist())
