"""A mixture's router loss (Fedus et al., 2021) over a whole update, and the log of its experts' load."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from burnish.distributed import processes
from burnish.groups import Group
from burnish.model.family import experts_of
from burnish.model.routing import Routing
from burnish.runtime.runtime import Runtime


class Balance:
    """The loss multiplies two means over all of the update's tokens, and only one has a gradient.

    A pass without gradients finds the other first. Each micro-batch then adds its own part, and the sum
    depends neither on the token budget nor on the number of processes.
    """

    def __init__(self, runtime: Runtime[Any], groups: list[Group]) -> None:
        self._runtime, self._backbone = runtime, runtime.model.backbone
        self._coef: float = runtime.settings.router_coef
        self._is_mixture = bool(self._coef or experts_of(self._backbone.body))
        self._loads: list[Tensor] = []
        self._weights = self._measure(groups).to(self._backbone.device) if self._coef else None

    def start(self) -> None:
        """Before each attempt at the update."""
        self._loads.clear()

    def added_to(self, loss: Callable[[], Tensor], is_idle: bool = False) -> Tensor:
        """A micro-batch's part of the update's loss, with the routers'."""
        if not self._is_mixture:
            return loss()
        with self._backbone.watched(Routing(bool(self._coef))) as routing:
            part = loss()
        if routing.loads and not is_idle:
            self._loads = [sum(self._loads, torch.stack(routing.loads))]
        if self._weights is None:
            return part
        return part + self._coef * (self._weights * routing.probabilities).sum()

    def record(self) -> None:
        if not self._is_mixture:
            return
        if parts := [
            part for each in processes.gather(lambda: [x.cpu() for x in self._loads]) for part in each
        ]:
            loads = torch.stack(parts).sum(0)
            self._runtime.metrics.mean("experts/max_load", float((loads.amax(1) / loads.mean(1)).mean()))
            self._runtime.metrics.mean("experts/unused", float((loads == 0).float().mean()))

    @torch.no_grad()
    def _measure(self, groups: list[Group]) -> Tensor:
        """The weight of each expert's summed probability."""

        def work(share: list[Group]) -> list[list[Tensor]]:
            sums = []
            for batch in self._runtime.batches(share, whole_groups=False):
                with self._backbone.watched(Routing(reads_routers=True)) as routing:
                    self._backbone.states(batch)
                sums.append([routing.choices, routing.probabilities, routing.rows])
            return [[torch.as_tensor(part).cpu() for part in each] for each in sums]

        sums = [each for _, batches in self._runtime.share_out(groups, work) for each in batches]
        choices, probabilities, rows = (torch.stack(each).sum(0) for each in zip(*sums, strict=True))
        weights = len(choices) * choices / rows**2
        self._runtime.metrics.mean("aux_loss", float(weights @ probabilities))
        return weights
