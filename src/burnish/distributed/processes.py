"""Keeps the processes in step. They all run the same loop on the same groups, and meet in `gather`.

A failure inside `gather` is raised in every process, so that they all take the same way out.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from burnish import launcher
from burnish.distributed import connection
from burnish.distributed.heartbeat import SILENCE, Heartbeat
from burnish.errors import BurnishError, Interrupted

log = logging.getLogger("burnish")

T = TypeVar("T")

# A process may wait for another's work however long that takes. The heartbeat notices a dead one.
WAITING = timedelta(days=7)

_said: set[str] = set()


def is_first() -> bool:
    """The first process writes the run's folder, and is the one that the user hears."""
    return launcher.rank() == 0


@contextlib.contextmanager
def joined() -> Iterator[None]:
    if launcher.count() == 1:
        yield
        return
    connection.connect()
    _said.clear()
    distributed.barrier(group("control"))  # A script may have kept one of them busy since its last run.
    heartbeat = Heartbeat(group("heartbeat", timeout=SILENCE))
    try:
        yield
    except BaseException as error:
        if is_common(error):
            heartbeat.part()
        else:
            heartbeat.desert()
            connection.abandon()
        raise
    heartbeat.part()


def gather(work: Callable[[], T]) -> list[T]:
    """Each process's result of `work`. The first process shows what the others logged meanwhile."""
    if launcher.count() == 1:
        return [work()]
    own, failure = _Outcome(), None
    try:
        with _overheard(own.records):
            own.result = work()
    except (Exception, Interrupted) as error:
        failure, own.failure = error, _portable(error)
    outcomes = [own] * launcher.count()
    distributed.all_gather_object(outcomes, own, group("control"))
    outcomes[launcher.rank()] = own
    for outcome in outcomes:
        for level, message in outcome.records:
            if outcome is not own and message not in _said and is_first():
                log.log(level, "%s", message)
            _said.add(message)
    if failed := next((each for each in outcomes if each.failure), None):
        common = failure if failed is own else failed.failure
        assert common
        vars(common)["is_common"] = True
        raise common
    return [each.result for each in outcomes]


def everywhere(work: Callable[[], T]) -> T:
    """This process's result of `work`, which is not sent to the others. A failure is."""
    results: list[T] = []
    gather(lambda: results.append(work()))
    return results[0]


def first(work: Callable[[], T]) -> T:
    """The result of `work`, which only the first process does."""
    only_there: Callable[[], Any] = work if is_first() else lambda: None
    return gather(only_there)[0]


@contextlib.contextmanager
def entered_by_first(context: contextlib.AbstractContextManager[T]) -> Iterator[T]:
    with contextlib.ExitStack() as stack:
        yield first(lambda: stack.enter_context(context))
        first(stack.close)


def is_common(error: BaseException) -> bool:
    """Whether every process is raising this. If not, they can no longer meet."""
    # Outside `gather`, burnish's own errors follow from what all the processes know.
    return launcher.count() == 1 or vars(error).get("is_common", isinstance(error, BurnishError))


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    """For work with collectives of its own. The others wait in those, and cannot be told of a failure."""
    try:
        yield
    except BaseException as error:
        vars(error)["is_common"] = False
        raise


@functools.cache
def group(purpose: str, backend: str = "gloo", timeout: timedelta = WAITING) -> Any:
    """One group a purpose, made on first use, so that no two threads or streams share one."""
    return distributed.new_group(backend=backend, timeout=timeout, group_desc=purpose)


def tensor_group(device: torch.device) -> Any:
    return group("tensors", distributed.get_default_backend_for_device(device))


@dataclass
class _Outcome:
    result: Any = None
    failure: BaseException | None = None
    records: list[tuple[int, str]] = field(default_factory=list)


def _portable(error: BaseException) -> BaseException:
    if isinstance(error, BurnishError | Interrupted):
        return error
    return BurnishError(f"Process {launcher.rank()} failed with {type(error).__name__}: {error}.")


@contextlib.contextmanager
def _overheard(records: list[tuple[int, str]]) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        records.append((record.levelno, record.getMessage()))
        return True

    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)
