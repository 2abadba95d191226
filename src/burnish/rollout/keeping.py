"""Tells a `Replay` which tokens each pass of a rollout computes."""

import contextlib
from contextlib import AbstractContextManager

import numpy as np

from burnish.model.replay import ROOT, Replay
from burnish.rollout.draft import Draft
from burnish.rollout.scheduler import MAX_ROWS, Fill


class Keeper:
    """Without a `Replay`, it keeps nothing."""

    def __init__(self, replay: Replay | None) -> None:
        self.replay = replay
        self._slots = np.empty((2, MAX_ROWS), np.int32)
        self._reached: dict[Draft, tuple[int, int]] = {}
        """A draft's latest node, and how many ids it had then."""

    def begin(self) -> None:
        """Before each rollout."""
        self._reached.clear()

    def prefilling(self, fills: list[Fill]) -> AbstractContextManager[None]:
        if not self.replay:
            return contextlib.nullcontext()
        paths = (self.replay.add(ROOT, fill.before + fill.ids)[len(fill.before) :] for fill in fills)
        nodes = [node for path in paths for node in path]
        return self.replay.keeping(nodes, np.empty((2, len(nodes)), np.int32))

    def decoding(self, drafts: list[Draft], width: int) -> AbstractContextManager[None]:
        """Around a step of `width` seats, and the head's pass over those of them that are taken."""
        if not self.replay:
            return contextlib.nullcontext()
        for draft in drafts:
            node, known = self._reached.get(draft) or (self.replay.add(ROOT, draft.prompt)[-1], 0)
            self._reached[draft] = [node, *self.replay.add(node, draft.ids[known:])][-1], len(draft.ids)
        return self.replay.keeping([self._reached[draft][0] for draft in drafts], self._slots[:, :width])
