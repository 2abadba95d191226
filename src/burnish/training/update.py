"""Leaves the gradient of an update's loss on the trained parameters, each process adding its own share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from burnish.distributed import processes
from burnish.errors import BurnishError
from burnish.groups import Batch, Group
from burnish.model.kernel import backward
from burnish.runtime.sharing import SMALLEST_BUDGET, is_out_of_memory, metrics_apart, tokens_in
from burnish.training.method import Method


def accumulate(method: Method[Any], groups: list[Group], count: float, clear: Callable[[], None]) -> float:
    """Returns the loss. `clear` starts each attempt, and drops what one that ran out of memory has left."""

    def work(share: list[Group]) -> float:
        clear()
        loss = 0.0
        for batch in method.batches(share):
            part = method.loss(batch).sum() / count
            backward(part)
            loss += part.item()
        return loss

    return sum(loss for _, loss in method.share_out(groups, work))


def accumulate_sharded(
    method: Method[Any], groups: list[Group], count: float, root: Any, amend: Callable[..., None]
) -> float:
    """Each pass gathers weights from all processes, so one with fewer micro-batches makes idle passes.

    A pass that runs out of memory cannot be made again. `amend` then halves the budget for a restart.
    """

    def one_pass(batch: Batch, weight: float) -> float:
        try:
            part = root(lambda: method.loss(batch).sum() / count * weight)
            part.backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            amend(token_budget=(half := max(method.settings.token_budget // 2, SMALLEST_BUDGET)))
            raise BurnishError(
                f"Memory ran out in a sharded pass, which cannot be made again. config.toml now has "
                f"token_budget = {half}: resume the run, unless torchrun restarts it."
            ) from None
        return part.item()

    def work(share: list[Group]) -> float:
        batches = list(method.batches(share))
        idle = max(processes.gather(lambda: len(batches))) - len(batches)
        loss = sum(one_pass(batch, 1) for batch in batches)
        with metrics_apart(method):
            for _ in range(idle):
                one_pass(_cheapest(method, groups), 0)
        return loss

    return sum(loss for _, loss in method.share_out(groups, work, in_step=True))


def _cheapest(method: Method[Any], groups: list[Group]) -> Batch:
    """A copy, since a loss may store columns."""
    group = min(groups, key=tokens_in)
    kept = group.completions if method.whole_groups else group.completions[:1]
    return next(method.batches([group.keeping([replace(each, columns=dict(each.columns)) for each in kept])]))
