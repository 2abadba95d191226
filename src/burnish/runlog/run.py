"""A run's folder: where everything in it is, and what can be read from it."""

import json
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from burnish.errors import InputError
from burnish.runlog.files import was_left_unfinished

CONFIG = "config.toml"
STATE = "trainer_state.json"
DATA = "data"
MODELS = "models"
PROMPTS_SEEN = "prompts.safetensors"
RESUME = "resume"
"""A checkpoint's folder for what only training needs, where no loader of the model will come across it."""
PROGRESS = "progress.json"
KERNELS = "kernels.json"


class Run:
    """A finished or unfinished run, read from its folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def final(self) -> Path:
        """The last weights, with the tokenizer."""
        return self.folder / "final"

    @property
    def best(self) -> Path | None:
        """The checkpoint that did best on held-out data; with no such data, the latest."""
        state = self.folder / STATE
        step = json.loads(state.read_bytes())["best_global_step"] if state.exists() else None
        saved = checkpoints(self)
        return saved.get(step or 0) or next(reversed(saved.values()), None)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of the log, in order."""
        return list(read_lines(metrics_path(self)))


def config_path(run: Run) -> Path:
    return run.folder / CONFIG


def metrics_path(run: Run) -> Path:
    return run.folder / "metrics.jsonl"


def samples_path(run: Run) -> Path:
    return run.folder / "samples.jsonl"


def checkpoint_path(run: Run, step: int) -> Path:
    return run.folder / f"checkpoint-{step}"


def checkpoints(run: Run) -> dict[int, Path]:
    """By step, oldest first."""
    names = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run.folder.glob("checkpoint-*"))
    return {step: checkpoint_path(run, step) for step in sorted(int(name[1]) for name in names if name)}


def run_holding(model: Path) -> Run | None:
    """The run of which this is the final model or a checkpoint."""
    model = model.resolve()
    is_saved = model.is_dir() and re.fullmatch(r"final|checkpoint-[0-9]+", model.name)
    return Run(model.parent) if is_saved and config_path(Run(model.parent)).is_file() else None


def require_unused(run: Run) -> None:
    folder = run.folder
    if config_path(run).exists() or (folder / STATE).exists() or checkpoints(run):
        raise InputError(
            f"{folder} already holds a run, which is never overwritten. "
            f"Choose another --out, or go on with: burnish resume {shlex.quote(str(folder))}"
        )
    names = {path.name for path in folder.glob("[!.]*")}
    if was_left_unfinished(config_path(run)):  # A start that was killed may have copied its inputs.
        names -= {DATA, MODELS, PROMPTS_SEEN}
    if names or (folder.exists() and not folder.is_dir()):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another --out.")
    home = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not (home.is_dir() and os.access(home, os.W_OK)):
        raise InputError(f"{home} is not a folder that can be written to. Choose another --out.")


def append_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    # A lone surrogate, which UTF-8 cannot hold, is written as its JSON escape.
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def read_lines(path: Path) -> Iterable[dict[str, Any]]:
    """The whole lines of one of the run's logs. The last may still be being written."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
