"""One optimiser step. Each process adds its own share of the gradient."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from burnish import launcher
from burnish.distributed import processes
from burnish.errors import BurnishError
from burnish.groups import Batch, Group
from burnish.model.device import is_out_of_memory
from burnish.model.kernel import backward
from burnish.runtime.models import Models
from burnish.runtime.runtime import SMALLEST_BUDGET
from burnish.runtime.sharing import tokens_in
from burnish.training.balance import Balance
from burnish.training.method import Method
from burnish.training.optimizer import Optimizer

log = logging.getLogger("burnish")


@dataclass
class Updater:
    """Tests of a gradient watch `run`, which is given an update's groups, and `Optimizer.step`."""

    method: Method[Any]
    models: Models
    optimizer: Optimizer
    amend: Callable[..., None]
    """Changes a setting in config.toml, from any one process."""
    non_finite_streak: int = 0

    def run(self, groups: list[Group], lr_factor: float, commit: Callable[[], None]) -> float:
        """Returns the norm of the gradient that was applied. `commit` is called before any weight changes."""
        runtime, count = self.method.runtime, self.method.count(groups)
        if not count:
            runtime.metrics.sum("empty_updates", 1)
            return 0.0
        groups = [group for group in groups if group.has_gradient]
        with runtime.timer.phase("forward_backward"):
            balance = Balance(runtime, groups)
        with self.models.apart():
            with runtime.timer.phase("forward_backward"):
                accumulate = self._accumulate_sharded if self.models.shards else self._accumulate
                loss = accumulate(groups, count, balance)
                balance.record()
            if launcher.count() > 1:
                with runtime.timer.phase("gradient_sync"):
                    self.optimizer.sum_gradients()
            commit()
            runtime.forget_products()
            with runtime.timer.phase("optimizer"):
                norm = self.optimizer.gradient_norm()
                finite = math.isfinite(loss) and math.isfinite(norm)
                if finite:
                    self.optimizer.step(lr_factor, norm)
                self.optimizer.clear_gradients()
        runtime.metrics.mean("loss", loss)
        runtime.metrics.mean("grad_norm", norm)
        self.non_finite_streak = 0 if finite else self.non_finite_streak + 1
        if not finite:
            runtime.metrics.sum("skipped_updates", 1)
            step = runtime.state.global_step + 1
            log.warning("Step %d: the loss or gradient is not finite, so the update is skipped.", step)
        return norm if finite else 0.0

    def _accumulate(self, groups: list[Group], count: float, balance: Balance) -> float:
        """Leaves the gradient on the parameters, and returns the loss."""
        method, runtime = self.method, self.method.runtime

        def work(share: list[Group]) -> float:
            balance.start()
            parts, overwritten = [], [each for model in self.models.backbones for each in model.overwritten()]
            with self.optimizer.new_gradients(overwritten):
                for batch in runtime.batches(share, method.whole_groups):
                    backward(part := balance.added_to(partial(self._loss, batch, count)))
                    parts.append(part.detach())
            # Read only now, so that the host lays out the next batch while the device works.
            return sum(map(float, parts), 0.0)

        return sum(loss for _, loss in runtime.share_out(groups, work))

    def _loss(self, batch: Batch, count: float) -> Tensor:
        return self.method.loss(batch).sum() / count

    def _accumulate_sharded(self, groups: list[Group], count: float, balance: Balance) -> float:
        """Each pass gathers weights from all processes, so one with fewer micro-batches makes idle passes."""
        runtime = self.method.runtime

        def work(share: list[Group]) -> float:
            batches = list(runtime.batches(share, self.method.whole_groups))
            idle = max(processes.gather(lambda: len(batches))) - len(batches)
            loss = sum(self._sharded_pass(batch, count, balance, 1) for batch in batches)
            with runtime.metrics.apart():
                for _ in range(idle):
                    self._sharded_pass(self._cheapest(groups), count, balance, 0)
            return loss

        return sum(loss for _, loss in runtime.share_out(groups, work, in_step=True))

    def _sharded_pass(self, batch: Batch, count: float, balance: Balance, weight: float) -> float:
        """One that runs out of memory cannot be made again, so the budget is halved for a restart."""
        assert self.models.shards
        try:
            loss = partial(self._loss, batch, count)
            part = self.models.shards.root(lambda: balance.added_to(loss, is_idle=not weight) * weight)
            part.backward()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.amend(token_budget=(half := max(self.method.settings.token_budget // 2, SMALLEST_BUDGET)))
            raise BurnishError(
                f"Memory ran out in a sharded pass, which cannot be made again. config.toml now has "
                f"token_budget = {half}: resume the run, unless torchrun restarts it."
            ) from None
        return part.item()

    def _cheapest(self, groups: list[Group]) -> Batch:
        """A copy, since a loss may store columns."""
        group, is_whole = min(groups, key=tokens_in), self.method.whole_groups
        kept = group.completions if is_whole else group.completions[:1]
        copy = group.keeping([replace(each, columns=dict(each.columns)) for each in kept])
        return next(self.method.runtime.batches([copy], is_whole))
