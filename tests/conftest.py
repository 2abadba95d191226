import os

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and test workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """The code that tests allow is remembered for them alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer Llama with a byte-level chat tokenizer."""
    from tiny import save_tiny_model

    return str(save_tiny_model(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture(scope="session", autouse=True)
def leave_report():
    """A report takes longer than a tiny run, so runs leave none. Yields the real function, to put back."""
    from burnish.training import verdict

    real = verdict.leave_report
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdict, "leave_report", lambda run: None)
        yield real
