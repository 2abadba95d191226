"""The doctor's live warnings, for the trainers of transformers and TRL."""

import logging
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from burnish.doctor.diagnosis import examine
from burnish.doctor.live import Watch
from burnish.doctor.terminal import as_sentences, render
from burnish.runlog.reading import log_of_rows

log = logging.getLogger("burnish")


class DoctorCallback(TrainerCallback):
    """Logs each finding once as a warning, and prints the diagnosis when training ends. It stops no run."""

    def __init__(self) -> None:
        self._watch = Watch()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._watch = Watch(max_steps=state.max_steps)
        self._watch.update(state.log_history)  # A resumed run was told of these before.

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            for finding in self._watch.update(state.log_history):
                log.warning("%s", as_sentences(finding))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.is_world_process_zero:
            whole = log_of_rows(state.log_history, state.max_steps)
            whole.name, whole.best_metric, whole.best_step = (
                str(args.output_dir),
                state.best_metric,
                state.best_global_step,
            )
            print(render(examine(whole)))
