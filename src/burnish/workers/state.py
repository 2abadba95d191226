"""The `trainer_state` that functions get: a copy, whose ever-growing log is copied only if it is read."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from burnish.runlog.state import TrainerState

Log = list[dict[str, Any]]


def copies_of(state: TrainerState) -> Mapping[str, TrainerState]:
    """One copy for each function's name."""
    log, length = state.log_history, len(state.log_history)
    return _copies(_figures(state), lambda: [dict(row) for row in log[:length]])


@dataclass(frozen=True)
class News:
    """What a worker does not yet know of the state."""

    figures: dict[str, Any]
    starts_over: bool
    rows: bytes


class Feed:
    """The trainer's side of one worker's `Mirror`. It sends each row of the log once."""

    def __init__(self) -> None:
        self._sent = 0
        self._last: Log = []

    def news(self, state: TrainerState) -> News:
        log = state.log_history
        start = self._sent if log[self._sent - 1 : self._sent] == self._last else 0
        self._sent, self._last = len(log), log[-1:]
        return News(_figures(state), start == 0, pickle.dumps(log[start:]) if start < len(log) else b"")


class Mirror:
    """The state as a worker knows it. The log stays pickled, which takes a fraction of the memory."""

    def __init__(self) -> None:
        self._figures: dict[str, Any] = {}
        self._chunks: list[bytes] = []
        self.copies: Mapping[str, TrainerState] = {}

    def update(self, news: News) -> None:
        if not (news.rows or news.starts_over) and news.figures == self._figures:
            return
        chunks = [] if news.starts_over else self._chunks
        if news.rows:
            chunks.append(news.rows)
        self._figures, self._chunks, count = news.figures, chunks, len(chunks)
        self.copies = _copies(
            news.figures, lambda: [row for chunk in chunks[:count] for row in pickle.loads(chunk)]
        )


class _Copy(TrainerState):
    __slots__ = ("_read_log",)  # Which keeps it out of vars().

    @cached_property
    def log_history(self) -> Log:  # type: ignore[override]
        return self._read_log()

    _read_log: Callable[[], Log]

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerState, (), vars(self) | {"log_history": self.log_history}


def _copies(figures: dict[str, Any], read_log: Callable[[], Log]) -> Mapping[str, TrainerState]:
    def copy() -> TrainerState:
        state = _Copy.__new__(_Copy)
        vars(state).update(figures)
        state._read_log = read_log
        return state

    return defaultdict(copy)


def _figures(state: TrainerState) -> dict[str, Any]:
    return {name: value for name, value in vars(state).items() if name != "log_history"}
