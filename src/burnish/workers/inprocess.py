"""Runs users' functions in the training process."""

import asyncio
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from burnish.runlog.state import TrainerState
from burnish.workers.calls import Call, Outcome, Outcomes
from burnish.workers.state import copies_of
from burnish.workers.timelimit import TimeLimit, interrupt

# Waits are this short, since an interrupt that another thread received does not end them.
POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.5


class InProcessRunner:
    """Runs plain functions in the calling thread, and async ones together on an event loop of its own.

    The loop has its own thread, since a notebook already runs one in the main thread. It lasts from batch
    to batch, since HTTP clients and semaphores belong to the loop that first used them.
    """

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions
        self._loop: _BackgroundLoop | None = None

    def run(self, calls: Sequence[Call], state: TrainerState, outcomes: Outcomes) -> None:
        states, finished = copies_of(state), queue.SimpleQueue[tuple[Call, Outcome]]()
        pending: dict[Call, Future[None]] = {}

        async def finish(call: Call, outcome: Outcome, awaitable: Awaitable[Any]) -> None:
            await outcome.finish(awaitable)
            finished.put((call, outcome))

        def begin(call: Call, outcome: Outcome) -> None:
            if (awaitable := outcome.begin(self._functions[call.name], call, states)) is not None:
                self._loop = self._loop or _BackgroundLoop()
                pending[call] = self._loop.submit(finish(call, outcome, awaitable))

        try:
            for call in calls:
                if not outcomes.is_given_up(call):
                    outcome, limit = call.new_outcome(), TimeLimit(call.timeout)
                    limit.run(partial(begin, call, outcome))
                    if limit.expired:
                        outcomes.record(call, call.timed_out(limit.trace), hung=True)
                    elif call not in pending:
                        outcomes.record(call, outcome)

            # Calls may be queuing behind a semaphore, so none is late while others keep finishing.
            timeout, progressed = max((call.timeout for call in pending), default=0), time.monotonic()
            while pending and (time.monotonic() < progressed + timeout or not finished.empty()):
                with suppress(queue.Empty):
                    call, outcome = finished.get(timeout=POLL_SECONDS)
                    del pending[call]
                    outcomes.record(call, outcome)
                    progressed = time.monotonic()
            for call in pending:
                outcomes.record(call, call.timed_out())
        finally:
            for future in pending.values():
                future.cancel()
        if pending and self._loop and not self._loop.responds():
            self.close()

    def close(self) -> None:
        if self._loop is not None:
            self._loop.stop()
            self._loop = None


class _BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="burnish-event-loop", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Any) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def responds(self) -> bool:
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        return answered.wait(_GRACE_SECONDS)

    def stop(self) -> None:
        """A thread that a function still blocks is left behind."""
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join(_GRACE_SECONDS)
        if self._thread.is_alive():
            threading.Thread(target=self._unblock, daemon=True).start()

    def _unblock(self) -> None:
        """Calls that had yet to start may each block in their turn."""
        while self._thread.is_alive():
            interrupt(self._thread)
            self._thread.join(POLL_SECONDS)

    def _serve(self) -> None:
        # Only `_unblock` raises here.
        with suppress(BaseException), asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())
