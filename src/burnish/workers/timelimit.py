"""Stops code that runs too long in this process, as far as Python allows."""

import ctypes
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

# The exception comes again this often, in case a bare `except` swallowed it.
_REPEAT_SECONDS = 0.2


class _Expired(BaseException):
    """No Exception, so that a function's `except Exception` lets it through."""


def interrupt(thread: threading.Thread) -> None:
    """Raise in another thread, once that next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Expired))


class TimeLimit:
    def __init__(self, seconds: float) -> None:
        self.expired = False
        """Whether time ran out, even if the code caught the exception and returned."""
        self.trace = ""
        self._seconds = seconds
        self._running = False

    def run(self, action: Callable[[], None]) -> None:
        if math.isinf(self._seconds):
            action()
            return
        gets_signals = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        with suppress(_Expired), self._alarm() if gets_signals else self._watchdog():
            try:
                self._running = True
                action()
            finally:
                self._running = False

    @contextmanager
    def _alarm(self) -> Iterator[None]:
        """A signal also ends a sleep, a read or a regex match, and needs no thread to get the GIL."""
        outer_handler, began = signal.signal(signal.SIGALRM, self._ring), time.monotonic()
        outer_delay, outer_interval = signal.setitimer(signal.ITIMER_REAL, self._seconds, _REPEAT_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, outer_handler or signal.SIG_DFL)
            if outer_delay:
                left = max(outer_delay - (time.monotonic() - began), 1e-6)
                signal.setitimer(signal.ITIMER_REAL, left, outer_interval)

    def _ring(self, _signal: int, frame: FrameType | None) -> None:
        if self._running:
            self.expired = True
            self.trace = self.trace or _stack_below_run(frame)
            raise _Expired

    @contextmanager
    def _watchdog(self) -> Iterator[None]:
        caller, over = threading.current_thread(), threading.Event()

        def watch() -> None:
            while not over.wait(_REPEAT_SECONDS if self.expired else self._seconds):
                if self._running:
                    self.expired = True
                    interrupt(caller)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()


def _stack_below_run(frame: FrameType | None) -> str:
    frames = traceback.extract_stack(frame)
    outermost = max(depth for depth, each in enumerate(frames) if each.filename == __file__)
    lines = traceback.format_list(frames[outermost + 1 :])
    return "".join(["Stack (most recent call last):\n", *lines]).rstrip()
