"""Says which function a run is waiting for, long before its time limit is up."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from burnish.workers.calls import Call, Outcomes

PATIENCE_SECONDS = 5.0


@contextlib.contextmanager
def watched(calls: Sequence[Call], outcomes: Outcomes, report: Callable[[Call], None]) -> Iterator[None]:
    """Reports the first of the calls that is unfinished, whenever none has finished for a while."""
    over = threading.Event()

    def watch() -> None:
        done, idle = 0, 0
        while not over.wait(PATIENCE_SECONDS / 5):
            idle, done = idle + 1 if len(outcomes) == done else 0, len(outcomes)
            if idle == 5 and (call := next((each for each in calls if outcomes.awaits(each)), None)):
                report(call)

    threading.Thread(target=watch, name="burnish-watch", daemon=True).start()
    try:
        yield
    finally:
        over.set()
