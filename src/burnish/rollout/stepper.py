"""Runs the decoding steps of one store, from a tape on a CPU and from graphs on a GPU where they can be."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.model.backbone import Backbone
from burnish.model.kernel import Tape
from burnish.rollout.decoding import Step, Way
from burnish.rollout.replaying import Replayer, Trust
from burnish.rollout.seating import Seating
from burnish.rollout.store import Store

# A tape holds every intermediate result, and wider steps spend little of their time in Python.
MAX_TAPED_ROWS = 64
# Within a bucket, the kernel is as fast on more rows, so a finished row idles and the tape is kept.
BUCKET_ROWS = 4


@dataclass
class Recording:
    """It reads the seating's own memory."""

    tape: Tape
    states: Tensor

    def serves(self, rows: int) -> bool:
        taped = len(self.states)
        return rows <= taped and (rows - 1) // BUCKET_ROWS == (taped - 1) // BUCKET_ROWS


class Stepper:
    def __init__(self, backbone: Backbone, store: Store, seating: Seating, trust: Trust) -> None:
        self._backbone, self._store, self._seating, self._trust = backbone, store, seating, trust
        self._replayer: Replayer | None = None
        self._rows = 0
        self._recording: Recording | None = None
        self._can_record = True

    def states(self) -> Tensor:
        """The new state of each seated row. The next call may overwrite it."""
        if self._replayer and (states := self._replayer.states()) is not None:
            return states
        rows, self._replayer = self._seating.taken, None
        if self._recording and self._recording.serves(rows):
            self._recording.tape.play()
            return self._recording.states[:rows]
        seats = self._seating.seats[:rows]
        step = Step(self._store, seats, torch.from_numpy(seats).to(self._backbone.device))
        # Recording takes longer than running, so it waits for a width that has lasted a step.
        if rows != self._rows or not self._can_record or rows > MAX_TAPED_ROWS:
            self._rows, self._recording = rows, None
            states = step.run(self._backbone)
            self._can_record &= step.ways == {Way.C}
            # Only now, since the kernels' own checks read from the device in the first step that meets them.
            if step.ways == {Way.TRITON} and self._trust.holds():
                self._replayer = Replayer(self._backbone, self._store, self._seating, self._trust)
            return states
        with Tape() as tape:
            states = step.run(self._backbone)
        self._can_record = tape.is_playable
        self._recording = Recording(tape, states) if tape.is_playable else None
        return states
