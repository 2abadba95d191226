"""Loads a model for sampling, as it was trained."""

import contextlib
from collections.abc import Iterator

from burnish import revisions
from burnish.config.target import Sampled, Target
from burnish.distributed import processes
from burnish.model import hub, locating
from burnish.model.digests import require_same_weights
from burnish.model.heap import keep_freed_memory
from burnish.runtime.memory import Footprint
from burnish.runtime.models import Models
from burnish.runtime.runtime import Runtime


@contextlib.contextmanager
def as_trained(target: Target, with_base: bool = False) -> Iterator[None]:
    """Meanwhile a run's adapter loads on the weights that it was trained on, wherever they lie now.

    `with_base` if the model that the run started from is to answer too.
    """
    revisions.forget()
    if not target.base:
        yield
        return
    locating.keep_to_cache(target.base)
    with hub.trained_from(target.model, target.base):
        if with_base or hub.load_adapter_config(target.model):
            require_same_weights(target.base, "model", target.weights.get("model"))
        yield


def runtime_for(settings: Sampled) -> Runtime[Sampled]:
    config = hub.load_causal_config(settings.model, trust_remote_code=settings.trust_remote_code)
    return Runtime.open(settings, config)


def loaded(runtime: Runtime[Sampled], **fingerprints: str) -> contextlib.AbstractContextManager[Models]:
    """`fingerprints` are those of the data that this process has read."""

    def load(models: Models) -> None:
        runtime.model = models.for_sampling(runtime.settings.model)

    footprint = processes.everywhere(
        lambda: Footprint.of(runtime.settings, runtime.rewards, is_trained=False)
    )
    runtime.agree_on(fingerprints, footprint)
    keep_freed_memory()
    return runtime.loaded(load)
