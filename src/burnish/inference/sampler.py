"""A frozen model behind the same data, rendering, sampling and rewards that training uses."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from burnish.config.target import Sampled
from burnish.data import Renderer, Row
from burnish.data.exposure import Exposure
from burnish.data.layouts import asked
from burnish.errors import InputError
from burnish.groups import Batch, Group
from burnish.methods.base.online import OnlineMethod
from burnish.model.device import keep_freed_memory
from burnish.runtime.models import Models
from burnish.training.job import Job
from burnish.training.launch import prepared


class Sampler(OnlineMethod[Sampled]):
    trains = False

    def __init__(self, settings: Sampled, renderer: Renderer, context: int) -> None:
        super().__init__(settings, renderer, context)
        self.shape = asked(settings.trained_by)

    def encode(self, row: Row) -> Group:
        if not row.columns["prompt"]:
            raise InputError(
                f"{row.where} has no prompt to answer. Name its column with --column prompt=NAME."
            )
        return super().encode(row)

    def load_policy(self, models: Models) -> None:
        self.policy = models.for_sampling(self.settings.model)
        self.backbone = self.policy.backbone

    def loss(self, batch: Batch) -> Tensor:
        raise TypeError("A sampler is not trained.")


@contextlib.contextmanager
def opened(settings: Sampled) -> Iterator[tuple[Sampler, Job]]:
    job = prepared(settings, Sampler, Exposure())
    assert isinstance(job.method, Sampler)
    keep_freed_memory()
    with contextlib.closing(job.method):
        job.method.load(Models(job.settings, renderer=job.method.renderer))
        yield job.method, job
