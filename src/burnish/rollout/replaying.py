"""Runs decoding steps from CUDA graphs, one for each bucket of rows, once they have matched eager steps."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property, partial

import torch
from torch import Tensor

from burnish.model.backbone import Backbone
from burnish.model.kernel import pieces
from burnish.model.kernel.cuda.graph import Graph, GraphPool
from burnish.rollout.decoding import Step
from burnish.rollout.seating import Seating
from burnish.rollout.store import Store

PIECE = "graphs"
# Idle rows cost next to nothing in a narrow step, which spends its time reading the weights.
BUCKETS = (1, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
CHECKED_REPLAYS = 2


class Trust:
    """What is known of one model's graphs. It outlasts them, so that no check is made or failed twice."""

    def __init__(self) -> None:
        self._has_failed = False

    def holds(self) -> bool:
        return not self._has_failed and pieces.passes(PIECE, None, lambda: None)

    def passes(self, case: Hashable, check: Callable[[], None]) -> bool:
        passed = pieces.passes(PIECE, (self, case), check)
        self._has_failed |= not passed
        return passed

    def end(self, reason: str) -> None:
        def fail() -> None:
            raise pieces.Mismatch(reason)

        self.passes(reason, fail)


class Replayer:
    """For one rollout: the graphs read its store, and the casts that autocast keeps until it ends."""

    def __init__(self, backbone: Backbone, store: Store, seating: Seating, trust: Trust) -> None:
        self._backbone, self._store, self._seating, self._trust = backbone, store, seating, trust
        self._uploaded = torch.empty(seating.seats.shape, dtype=torch.int32, device=backbone.device)
        self._graphs: dict[int, Graph] = {}
        self._replays = Counter[int]()

    def states(self) -> Tensor | None:
        """The new state of each seated row, or None if graphs cannot serve and the step is yet to be run."""
        rows = self._seating.taken
        bucket = next(size for size in BUCKETS if size >= rows)
        self._uploaded[:bucket].copy_(torch.from_numpy(self._seating.seats[:bucket]))
        states = self._replay(bucket) if bucket in self._graphs else self._capture(bucket)
        return None if states is None else states[:rows]

    @cached_property
    def _pool(self) -> GraphPool:
        return GraphPool(self._backbone.device)

    def _capture(self, bucket: int) -> Tensor | None:
        run, states = partial(self._run, bucket), None

        def capture() -> None:
            nonlocal states
            states = self._pool.warm_up(run)
            self._graphs[bucket] = self._pool.capture(run)

        if fault := pieces.fault_in(capture):
            self._trust.end(fault)
            return None
        return states

    def _replay(self, bucket: int) -> Tensor | None:
        graph, number = self._graphs[bucket], self._replays[bucket]
        self._replays[bucket] += 1
        if number < CHECKED_REPLAYS and not self._trust.passes(
            (bucket, number), partial(self._check, bucket)
        ):
            return None
        # After a check too, so that a resumed run, which checks other steps, keeps the same numbers.
        graph.replay()
        return graph.result

    def _check(self, bucket: int) -> None:
        graph, rows = self._graphs[bucket], self._seating.taken

        def replayed() -> Tensor:
            graph.replay()
            return graph.result

        # The first replay must write its own keys, and the second shows if the eager step freed or reused
        # anything that the graph reads. A model that has diverged is for the sampler to report.
        first, eager, second = (
            run()[:rows].nan_to_num() for run in (replayed, partial(self._run, bucket), replayed)
        )
        for states in (first, second):
            pieces.require_close(states, eager, "replay")

    def _run(self, bucket: int) -> Tensor:
        # A piece's check starts with gradients on and autocast off.
        with torch.no_grad(), self._backbone.autocast():
            return Step(self._store, self._seating.seats[:bucket], self._uploaded[:bucket]).run(
                self._backbone
            )
