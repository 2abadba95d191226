"""Seeds the global random generators for a user's code, so that its draws are the same after a resume."""

import contextlib
import random
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Python's, NumPy's and torch's CPU generator follow from `key` meanwhile, and are then put back."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        seeds = random.Random(repr(key))
        random.seed(seeds.getrandbits(64))
        # Neither is imported for this, since a worker starts much sooner without them.
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seeds.getrandbits(32))
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seeds.getrandbits(63))
        yield
