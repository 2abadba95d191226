"""Runs the decoding steps of one store, from tapes on a CPU and from graphs on a GPU where they can be."""

import torch
from torch import Tensor

from burnish.model.backbone import Backbone
from burnish.model.kernel import Tape
from burnish.rollout.decoding import Step, Way
from burnish.rollout.keeping import Keeper
from burnish.rollout.replaying import Replayer, Trust
from burnish.rollout.seating import Seating
from burnish.rollout.states import Stepping
from burnish.rollout.store import Store

# The kernel is about as fast on a whole bucket as on part of it, so the spare seats idle. Wider steps spend
# little of their time in Python.
BUCKETS = (1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64)


class Stepper:
    """One that `lasts` serves many rollouts, so it records each bucket at once and keeps the tape.

    A step's width follows from its rows alone, so no result depends on what was recorded before.
    """

    def __init__(
        self,
        backbone: Backbone,
        store: Store,
        seating: Seating,
        keeper: Keeper,
        trust: Trust,
        *,
        attends_in_c: bool,
        lasts: bool,
    ) -> None:
        self.store, self.seating, self.keeper, self.lasts = store, seating, keeper, lasts
        self._backbone, self._trust = backbone, trust
        self._buckets = BUCKETS if attends_in_c else ()
        self._replayer: Replayer | None = None
        self._last_width = 0
        self._tapes: dict[int, tuple[Tape, Tensor]] = {}
        """By width, each with the states that it writes. They read the seating's own memory."""
        self._can_record = True

    @property
    def width(self) -> int:
        """The seats that the next step computes."""
        return next((each for each in self._buckets if each >= self.seating.taken), self.seating.taken)

    def states(self, stepping: Stepping | None = None) -> Tensor:
        """The new state of each seated row. The next call may overwrite it."""
        if self._replayer and (states := self._replayer.states()) is not None:
            return states
        width, self._replayer = self.width, None
        # Recording takes longer than running, so a tape that will not last waits for a width that has.
        is_worth_a_tape = (self.lasts or width == self._last_width) and self.store.is_made
        self._last_width = width
        if width in self._tapes:
            tape, states = self._tapes[width]
            tape.play()
            return states[: self.seating.taken]
        seats = self.seating.seats[:width]
        step = Step(self.store, seats, torch.from_numpy(seats).to(self._backbone.device), stepping)
        if is_worth_a_tape and self._can_record and width in self._buckets:
            with Tape() as tape:
                states = step.run(self._backbone)
            self._can_record = tape.is_playable
            self._tapes |= {width: (tape, states)} if tape.is_playable else {}
        else:
            states = step.run(self._backbone)
        # Only now, since the kernels' own checks read from the device in the first step that meets them.
        if step.ways == {Way.TRITON} and self._trust.holds():
            self._replayer = Replayer(self._backbone, self.store, self.seating, self._trust)
        return states if width == self.seating.taken else states[: self.seating.taken]
