"""Ctrl-C, SIGTERM and SIGHUP stop work that can be abandoned at once, and wait for work that cannot."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from burnish import launcher
from burnish.distributed import processes
from burnish.errors import Interrupted

# Launchers pass on the signal that the terminal has also sent, and that is no second Ctrl-C.
ECHO_SECONDS = 0.15


class Abandoned(KeyboardInterrupt):
    """A second Ctrl-C. Nothing more is saved."""


class Interruptions:
    def __init__(self, announce: Callable[[], None]) -> None:
        self._announce = announce
        self._received: int | None = None
        self._received_at = 0.0
        self._allowed = False
        self._is_alone = launcher.count() == 1
        self._outer: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # A terminal that closes stops the run too, unless nohup has said that it should go on.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                numbers.append(signal.SIGHUP)
            self._outer = {each: signal.signal(each, self._handle) for each in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._outer.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def allow(self) -> None:
        """From here on a signal raises `Interrupted`, as does one that has been waiting."""
        self._allowed = True
        processes.gather(self._raise_if_due)

    def hold(self) -> None:
        self._allowed = False

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """One of several processes can break off only its share of some work, and then tells the others."""
        outer, self._is_alone = self._is_alone, True
        try:
            self._raise_if_due()
            yield
        finally:
            self._is_alone = outer

    def _raise_if_due(self) -> None:
        if self._allowed and self._received is not None:
            self._allowed = False
            raise Interrupted(self._received)

    def _handle(self, number: int, _: object) -> None:
        if self._received is None:
            self._received, self._received_at = number, time.monotonic()
            self._announce()
            if self._is_alone:
                self._raise_if_due()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS:
            raise Abandoned
