"""One call of a reward function, from its arguments to a checked outcome.

An outcome is plain data and a call shares nothing with other calls, so where calls run is up to the runner.
"""

import asyncio
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

LOGGERS = ("log_metric", "log_extra")


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    loggers: tuple[str, ...]
    """Those of LOGGERS that the function takes."""
    rows: range
    """The samples that it scores."""
    per_sample: bool


@dataclass
class Outcome:
    """What came of a call. Positions count from the call's first row."""

    size: int
    per_sample: bool
    values: dict[int, float] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Any) -> None:
        values = _plain(values)
        if self.per_sample and not (isinstance(values, list) and len(values) == 1):
            values = [values]
        self.extras.setdefault(str(column), []).extend(map(_plain, values))

    def accept(self, returned: Any) -> None:
        returned = [returned] if self.per_sample else _plain(returned)
        if isinstance(returned, str | bytes | Mapping | Set) or not isinstance(returned, Iterable):
            self.fail(f"It returned {reprlib.repr(returned)}, not a list with one number per completion.")
        elif len(values := list(returned)) != self.size:
            self.fail(f"It returned {len(values)} values for {self.size} completions.")
        else:
            for position, value in enumerate(values):
                if (score := _finite(value)) is not None:
                    self.values[position] = score
                elif value is not None:
                    self.errors[position] = f"It returned {reprlib.repr(value)}, not a finite number or None."

    def fail(self, reason: str) -> None:
        self.errors = dict.fromkeys(range(self.size), reason)

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        # A grader that runs generated code meets sys.exit(), which must not end the training.
        except (Exception, SystemExit, asyncio.CancelledError):
            self.fail(traceback.format_exc().rstrip())


class InProcessRunner:
    """Runs plain functions in the calling thread, and async ones together on an event loop of its own.

    The loop has its own thread, since a notebook already runs one in the main thread. It lasts from batch
    to batch, since HTTP clients and semaphores belong to the loop that first used them.
    """

    def __init__(self) -> None:
        self._loop: _BackgroundLoop | None = None

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        outcomes = [Outcome(len(call.rows), call.per_sample) for call in calls]
        pending: list[Future[None]] = []
        try:
            for call, outcome in zip(calls, outcomes, strict=True):
                loggers = {name: getattr(outcome, name) for name in call.loggers}
                with outcome.catching():
                    returned = call.function(**call.arguments, **loggers)
                    if inspect.isawaitable(returned):
                        self._loop = self._loop or _BackgroundLoop()
                        pending.append(self._loop.finish(returned, outcome))
                    else:
                        outcome.accept(returned)
            for future in pending:
                future.result()
        finally:
            for future in pending:
                future.cancel()
        return outcomes

    def close(self) -> None:
        if self._loop is not None:
            self._loop.stop()
            self._loop = None


class _BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="burnish-rewards", daemon=True)
        self._thread.start()

    def finish(self, awaitable: Awaitable[Any], outcome: Outcome) -> Future[None]:
        async def wait() -> None:
            with outcome.catching():
                outcome.accept(await awaitable)

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)
        # A function that blocks the loop must not keep an interrupted run from ending.
        self._thread.join(timeout=5)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _finite(value: Any) -> float | None:
    if isinstance(value, str | bytes | bytearray):
        return None
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return score if math.isfinite(score) else None
