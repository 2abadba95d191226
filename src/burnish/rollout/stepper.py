"""Runs the decoding steps of one store, from a tape for as long as the number of rows stays near."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.model.backbone import Backbone
from burnish.model.kernel import Tape
from burnish.rollout.store import DecodePlan

# A tape holds every intermediate result, and wider steps spend little of their time in Python.
MAX_TAPED_ROWS = 64
# Within a bucket, the kernel is as fast on more rows, so a finished row idles and the tape is kept.
BUCKET_ROWS = 4


@dataclass
class Recording:
    tape: Tape
    inputs: Tensor
    places: Tensor
    states: Tensor

    def serves(self, rows: int) -> bool:
        taped = len(self.states)
        return rows <= taped and (rows - 1) // BUCKET_ROWS == (taped - 1) // BUCKET_ROWS

    def play(self, inputs: Tensor, places: Tensor) -> Tensor:
        rows = len(places)
        self.inputs[:, :rows], self.places[:rows] = inputs, places
        if rows < len(self.places):
            # An idle row has no prompt and no past, and writes to the start of its own, vacant slot.
            self.places[rows:] = 0
            self.places[rows:, 0] = torch.arange(rows, len(self.places))
        self.tape.play()
        return self.states[:rows]


class Stepper:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._rows = 0
        self._recording: Recording | None = None
        self._can_record = True

    def states(self, ids: list[int], positions: list[int], plan: DecodePlan) -> Tensor:
        """Each row's new state. The next call may overwrite it."""
        inputs = self._backbone.inputs(ids, positions)
        if self._recording and self._recording.serves(len(ids)):
            return self._recording.play(inputs, plan.places)
        # Recording takes longer than running, so it waits for a width that has lasted a step.
        if len(ids) != self._rows or not self._can_record or len(ids) > MAX_TAPED_ROWS:
            self._rows, self._recording = len(ids), None
            states = self._backbone.run(inputs, plan)
            self._can_record &= plan.reads_only_places
            return states
        with Tape() as tape:
            states = self._backbone.run(inputs, plan)
        self._can_record = tape.is_playable
        self._recording = Recording(tape, inputs, plan.places, states) if tape.is_playable else None
        return states
