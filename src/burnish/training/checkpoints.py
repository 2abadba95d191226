"""Checkpoints: a model that loads with from_pretrained, beside all that the run needs to go on."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from burnish.config.recipe import FORMAT
from burnish.runlog.files import remove
from burnish.runlog.run import STATE, Run, checkpoints
from burnish.runlog.state import TrainerState

OPTIMIZER = "optimizer.safetensors"
PROGRESS = "progress.json"


def write_training_state(
    folder: Path, state: TrainerState, optimizer: dict[str, Tensor], progress: dict[str, Any]
) -> None:
    save_file(optimizer, folder / OPTIMIZER)
    (folder / STATE).write_text(state.to_json(), encoding="utf-8")
    (folder / PROGRESS).write_text(json.dumps({"format": FORMAT, **progress}, default=str), encoding="utf-8")


def prune(run: Run, keep: int, best_step: int | None) -> None:
    for step, path in list(checkpoints(run).items())[:-keep]:
        if step != best_step:
            remove(path)
