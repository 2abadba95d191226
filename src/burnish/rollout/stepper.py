"""Runs the decoding steps of one store, from a tape for as long as the number of rows stays the same."""

from dataclasses import dataclass

from torch import Tensor

from burnish.model.backbone import Backbone
from burnish.model.kernel import Tape
from burnish.rollout.store import DecodePlan

# A tape holds every intermediate result, and wider steps spend little of their time in Python.
MAX_TAPED_ROWS = 64


@dataclass
class Recording:
    tape: Tape
    inputs: Tensor
    places: Tensor
    states: Tensor


class Stepper:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._rows = 0
        self._recording: Recording | None = None
        self._can_record = True

    def states(self, ids: list[int], positions: list[int], plan: DecodePlan) -> Tensor:
        """Each row's new state. The next call may overwrite it."""
        inputs = self._backbone.inputs(ids, positions)
        # Recording takes longer than running, so it waits for a width that has lasted a step.
        if len(ids) != self._rows or not self._can_record or len(ids) > MAX_TAPED_ROWS:
            self._rows, self._recording = len(ids), None
            states = self._backbone.run(inputs, plan)
            self._can_record &= plan.reads_only_places
            return states
        if recording := self._recording:
            recording.inputs.copy_(inputs)
            recording.places.copy_(plan.places)
            recording.tape.play()
            return recording.states
        with Tape() as tape:
            states = self._backbone.run(inputs, plan)
        self._recording, self._can_record = Recording(tape, inputs, plan.places, states), tape.is_playable
        return states
