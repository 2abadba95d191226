"""Splits time into phases that never overlap, so that they sum to the whole."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter


class Timer:
    def __init__(self) -> None:
        self._seconds = defaultdict[str, float](float)
        self._phase = "other"
        self._since = perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """An enclosing phase is paused meanwhile."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def lap(self) -> dict[str, float]:
        """The seconds in each phase since the last lap."""
        self._switch(self._phase)
        seconds, self._seconds = dict(self._seconds), defaultdict(float)
        return seconds

    def _switch(self, name: str) -> str:
        now, previous = perf_counter(), self._phase
        self._seconds[previous] += now - self._since
        self._phase, self._since = name, now
        return previous
