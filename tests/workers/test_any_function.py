"""The workers, on functions that are no rewards. tests/rewards/test_workers.py has the faults in full."""

import os
import subprocess
import sys
import time
from contextlib import closing

import pytest

from burnish.runlog.state import TrainerState
from burnish.workers.calls import Call, Outcomes
from burnish.workers.inprocess import InProcessRunner
from burnish.workers.pool import Pool

# A worker has to import these, and could not import this file.
KIND = """
from burnish.workers.calls import Outcome

class Reply(Outcome):
    def accept(self, returned): self.value = returned
    def fail(self, failure): self.value = failure

def load(spec, name): return spec, name.upper()
"""
FUNCTIONS = {
    "echo": lambda given: given,
    "sleep": lambda given: time.sleep(given),
    "invert": lambda given: 1 / given,
}


@pytest.fixture
def kind(tmp_path, monkeypatch):
    (tmp_path / "kind.py").write_text(KIND)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("kind")
    del sys.modules["kind"]


@pytest.mark.parametrize("workers", [0, 1])
def test_any_result_comes_back_and_failures_use_the_callers_noun(kind, workers):
    long = "longer than a socket's buffer " * 100_000
    calls = [
        Call("helper", name, kind.Reply, (), False, True, timeout, {"given": given}, range(1), ())
        for name, given, timeout in [("sleep", 600, 0.2), ("invert", 0, 30), ("echo", long, 30)]
    ]
    runner = Pool(FUNCTIONS, kind.load, workers, "helper") if workers else InProcessRunner(FUNCTIONS)
    with closing(runner):
        runner.run(calls, TrainerState(), outcomes := Outcomes())
    hung, raised, echoed = (outcomes[call].value for call in calls)
    assert hung.sentence(calls[0]) == "The helper 'sleep' timed out after 0.2 s (--helper-timeout)."
    assert raised.sentence(calls[1]) == "The helper 'invert' raised ZeroDivisionError: division by zero."
    assert echoed == long


def test_a_worker_loads_nothing_slow():
    code = "import sys, burnish.workers.worker, burnish.rewards; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "pydantic"} & set(loaded)
