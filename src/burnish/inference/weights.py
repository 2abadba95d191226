"""Makes sure that a run's adapter is loaded on the weights that it was trained on, wherever they lie now."""

import contextlib
from collections.abc import Iterator

from burnish.config.target import Target
from burnish.model import hub
from burnish.model.digests import require_same_weights


@contextlib.contextmanager
def as_trained(target: Target, with_base: bool = False) -> Iterator[None]:
    """`with_base` if the model that the run started from is to answer too."""
    if not target.base:
        yield
        return
    with hub.trained_from(target.model, target.base):
        if with_base or hub.load_adapter_config(target.model):
            require_same_weights(target.base, "model", target.weights.get("model"))
        yield
