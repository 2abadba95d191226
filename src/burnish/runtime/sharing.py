"""Shares the costly parts of a step among the processes, and retries them when memory runs out.

Every process holds all of a step's groups. What a method computes from them, such as a baseline, a
normaliser or a metric, is therefore global, and the method knows nothing of processes.
"""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from burnish import launcher
from burnish.distributed import processes
from burnish.groups import Group, completions_of
from burnish.model.device import is_out_of_memory
from burnish.runlog.metrics import Metrics

T = TypeVar("T")
Interruptible = Callable[[], contextlib.AbstractContextManager[None]]


def shares_of(groups: list[Group], count: int, tokens_to_come: int = 0) -> list[list[Group]]:
    """Whole groups, the largest first, each to whoever has the fewest tokens. Each share keeps the order."""
    loads, owners = [0] * count, {}
    for group in sorted(groups, key=tokens_in, reverse=True):
        owners[group] = owner = loads.index(min(loads))
        loads[owner] += tokens_in(group) + tokens_to_come
    return [[group for group in groups if owners[group] == owner] for owner in range(count)]


def tokens_in(group: Group) -> int:
    return len(group.prompt) + sum(len(each.ids) for each in group.completions)


@dataclass
class Done(Generic[T]):
    """What one process made of its share."""

    result: T
    columns: list[dict[str, Any]]
    """Those that it stored on each completion."""
    metrics: Metrics


@dataclass
class Sharing:
    metrics: Metrics
    interruptible: Interruptible = contextlib.nullcontext
    _is_under_way: bool = False

    def run(
        self,
        groups: list[Group],
        work: Callable[[list[Group]], T],
        tokens_to_come: int,
        make_room: Callable[[], None] | None,
    ) -> list[tuple[list[Group], T]]:
        """Work that has no way to `make_room` is done once, in step with the other processes."""
        if self._is_under_way:
            return [(groups, work(groups))]
        shares = shares_of(groups, launcher.count(), tokens_to_come)
        own = shares[launcher.rank()]
        if make_room is None:
            with processes.in_step():
                mine = self._do(own, work)
            done = processes.gather(lambda: mine)
        else:
            done = self._do_until_it_fits(own, work, make_room)
        for share, each in zip(shares, done, strict=True):
            self.metrics.merge(each.metrics)
            for completion, columns in zip(completions_of(share), each.columns, strict=True):
                completion.columns |= columns
        return [(share, each.result) for share, each in zip(shares, done, strict=True)]

    def _do_until_it_fits(
        self, share: list[Group], work: Callable[[list[Group]], T], make_room: Callable[[], None]
    ) -> list[Done[T]]:
        def attempt() -> Done[T] | None:
            try:
                with self.interruptible():
                    return self._do(share, work)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                return None

        while len(done := list(filter(None, processes.gather(attempt)))) < launcher.count():
            gc.collect()
            make_room()
        return done

    def _do(self, share: list[Group], work: Callable[[list[Group]], T]) -> Done[T]:
        """Leaves the groups and the metrics as they were, so that the work can be done again."""
        completions = completions_of(share)
        before = [dict(each.columns) for each in completions]
        self._is_under_way = True
        try:
            with self.metrics.apart() as metrics:
                result = work(share)
            # Cloned, since a view would be sent with all that it is a view of.
            stored = [
                {name: _own(value) for name, value in each.columns.items() if value is not old.get(name)}
                for each, old in zip(completions, before, strict=True)
            ]
            return Done(result, stored, metrics)
        finally:
            self._is_under_way = False
            for each, old in zip(completions, before, strict=True):
                each.columns = old


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
