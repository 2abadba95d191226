"""trainer_state.json, as transformers' Trainer writes it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class TrainerState:
    """Only fields that transformers knows: its loader refuses any other."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    train_batch_size: int | None = None
    logging_steps: int = 1
    eval_steps: int = 0
    save_steps: int = 0
    num_input_tokens_seen: int = 0
    total_flos: float = 0.0
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    log_history: list[dict[str, Any]] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """With one row of the log a line, which is easy to read and needs no copy of a long log in memory."""
        head = json.dumps({**vars(self), "log_history": []}, indent=2).removesuffix("[]\n}")
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.write(f"{head}[")
            for number, row in enumerate(self.log_history):
                file.write(f"{',' if number else ''}\n    {json.dumps(row)}")
            file.write("\n  ]\n}\n")
