"""One call of a user's function, from its arguments to a checked outcome.

Calls and outcomes are plain data and a call shares nothing with other calls, so it can run in any process.
"""

import inspect
import threading
import traceback
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from burnish.display.text import one_line
from burnish.seeding import seeded

HANGS_IN_A_ROW = 3
PATIENCE_SECONDS = 5.0


@dataclass(frozen=True)
class Failure:
    verb: Literal["raised", "returned", "timed out", "crashed", "was given up", "could not restart"]
    rest: str
    trace: str = ""

    def sentence(self, call: "Call") -> str:
        return f"The {call.noun} '{call.name}' {self.verb} {one_line(self.rest, 300).rstrip('.')}."


@dataclass(frozen=True, eq=False)
class Call:
    noun: str
    """What messages call the function. Its flags are --NOUN-timeout and --NOUN-workers."""
    name: str
    new_outcome: Callable[[], "Outcome"]
    callbacks: tuple[str, ...]
    """The methods of its outcome that the function takes as keywords."""
    takes_state: bool
    per_sample: bool
    timeout: float
    """In seconds. It may be infinite."""
    arguments: dict[str, Any]
    rows: range
    """The samples that it is for."""
    noise_key: tuple[object, ...]
    """Tells it from every other of the run, and so decides the random numbers that it draws."""

    def failed(self, failure: Failure) -> "Outcome":
        outcome = self.new_outcome()
        outcome.fail(failure)
        return outcome

    def timed_out(self, trace: str = "") -> "Outcome":
        return self.failed(Failure("timed out", f"after {self.timeout:g} s (--{self.noun}-timeout)", trace))


class Outcome(ABC):
    """What came of a call. Both methods may run in a worker, which sends the outcome back pickled."""

    @abstractmethod
    def accept(self, returned: Any) -> None: ...

    @abstractmethod
    def fail(self, failure: Failure) -> None: ...

    def begin(
        self, function: Callable[..., Any], call: Call, states: Mapping[str, Any]
    ) -> Awaitable[Any] | None:
        """Make the call. An async function gives an awaitable, which is for `finish`."""
        given = {name: getattr(self, name) for name in call.callbacks}
        if call.takes_state:
            given["trainer_state"] = states[call.name]
        with seeded(*call.noise_key), self._catching():
            returned = function(**call.arguments, **given)
            if inspect.isawaitable(returned):
                return returned
            self.accept(returned)
        return None

    async def finish(self, awaitable: Awaitable[Any]) -> None:
        with self._catching():
            self.accept(await awaitable)

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise
        # A function that runs generated code meets sys.exit() and worse, which must not end the training.
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error)
            del report.stack[:2]  # This generator and its caller.
            # The lines that show where a SyntaxError is come first, indented.
            cause = next(line for line in report.format_exception_only() if not line.startswith(" "))
            self.fail(Failure("raised", cause, "".join(report.format()).rstrip()))


class Outcomes:
    """A batch's outcomes, in which a function is given up after hanging on several samples in a row.

    Rows decide that, not the order of events, so the same samples are lost however the calls were spread.
    """

    def __init__(self) -> None:
        self._known: dict[Call, Outcome] = {}
        self._hung = defaultdict[str, list[int]](list)

    def record(self, call: Call, outcome: Outcome, *, hung: bool = False) -> None:
        self._known[call] = outcome
        if hung:
            self._hung[call.name].append(call.rows.start)

    @contextmanager
    def watched(self, calls: Sequence[Call], report: Callable[[Call], None]) -> Iterator[None]:
        """Reports the first unfinished call whenever none has finished for a while, long before its limit."""
        over = threading.Event()

        def watch() -> None:
            done, idle = 0, 0
            while not over.wait(PATIENCE_SECONDS / 5):
                idle, done = idle + 1 if len(self._known) == done else 0, len(self._known)
                awaited = (each for each in calls if each not in self._known and not self.is_given_up(each))
                if idle == 5 and (call := next(awaited, None)):
                    report(call)

        threading.Thread(target=watch, name="burnish-watch", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def is_given_up(self, call: Call) -> bool:
        hung = {row for row in self._hung[call.name] if row < call.rows.start}
        return any(hung.issuperset(range(row, row + HANGS_IN_A_ROW)) for row in hung)

    def __getitem__(self, call: Call) -> Any:
        if self.is_given_up(call):
            rest = f"for the rest of the batch, after hanging on {HANGS_IN_A_ROW} samples in a row"
            return call.failed(Failure("was given up", rest))
        return self._known[call]
