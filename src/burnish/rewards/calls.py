"""One call of a reward function, from its arguments to a checked outcome.

Calls and outcomes are plain data and a call shares nothing with other calls, so it can run in any process.
"""

import inspect
import math
import reprlib
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from burnish.display.text import one_line
from burnish.seeding import seeded

LOGGERS = ("log_metric", "log_extra")
HANGS_IN_A_ROW = 3


@dataclass(frozen=True)
class Failure:
    verb: Literal["raised", "returned", "timed out", "crashed", "was given up", "could not restart"]
    rest: str
    trace: str = ""

    def sentence(self, reward: str) -> str:
        return f"The reward '{reward}' {self.verb} {one_line(self.rest, 300).rstrip('.')}."


@dataclass(frozen=True, eq=False)
class Call:
    reward: str
    arguments: dict[str, Any]
    loggers: tuple[str, ...]
    """Those of LOGGERS that the function takes."""
    takes_state: bool
    rows: range
    """The samples that it scores."""
    per_sample: bool
    timeout: float
    """In seconds. It may be infinite."""
    noise_key: tuple[object, ...]
    """Tells it from every other of the run, and so decides the random numbers that it draws."""

    def failed(self, failure: Failure) -> "Outcome":
        outcome = Outcome(len(self.rows), self.per_sample)
        outcome.fail(failure)
        return outcome

    def timed_out(self, trace: str = "") -> "Outcome":
        return self.failed(Failure("timed out", f"after {self.timeout:g} s (--reward-timeout)", trace))


@dataclass
class Outcome:
    """What came of a call. Positions count from the call's first row."""

    size: int
    per_sample: bool
    values: dict[int, float] = field(default_factory=dict)
    errors: dict[int, Failure] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Any) -> None:
        values = _plain(values)
        if self.per_sample and not (isinstance(values, list) and len(values) == 1):
            values = [values]
        self.extras.setdefault(str(column), []).extend(map(_recordable, values))

    def begin(
        self, function: Callable[..., Any], call: Call, states: Mapping[str, Any]
    ) -> Awaitable[Any] | None:
        """Make the call. An async function gives an awaitable, which is for `finish`."""
        given = {name: getattr(self, name) for name in call.loggers}
        if call.takes_state:
            given["trainer_state"] = states[call.reward]
        with seeded(*call.noise_key), self._catching():
            returned = function(**call.arguments, **given)
            if inspect.isawaitable(returned):
                return returned
            self._accept(returned)
        return None

    async def finish(self, awaitable: Awaitable[Any]) -> None:
        with self._catching():
            self._accept(await awaitable)

    def fail(self, failure: Failure) -> None:
        self.values, self.errors = {}, dict.fromkeys(range(self.size), failure)

    def _accept(self, returned: Any) -> None:
        returned = [returned] if self.per_sample else _plain(returned)
        if isinstance(returned, str | bytes | Mapping | Set) or not isinstance(returned, Iterable):
            self.fail(_wrong(returned, "a list with one number per completion"))
        elif len(values := list(returned)) != self.size:
            self.fail(Failure("returned", f"{len(values)} values for {self.size} completions"))
        else:
            for position, value in enumerate(values):
                if (score := _finite(value)) is not None:
                    self.values[position] = score
                elif value is not None:
                    self.errors[position] = _wrong(value, "a finite number or None")

    @contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            raise
        # A grader that runs generated code meets sys.exit() and worse, which must not end the training.
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error)
            del report.stack[:2]  # This generator and its caller.
            # The lines that show where a SyntaxError is come first, indented.
            cause = next(line for line in report.format_exception_only() if not line.startswith(" "))
            self.fail(Failure("raised", cause, "".join(report.format()).rstrip()))


class Outcomes:
    """A batch's outcomes, in which a reward is given up after hanging on several samples in a row.

    Rows decide that, not the order of events, so the same samples are lost however the calls were spread.
    """

    def __init__(self) -> None:
        self._known: dict[Call, Outcome] = {}
        self._hung = defaultdict[str, list[int]](list)

    def record(self, call: Call, outcome: Outcome, *, hung: bool = False) -> None:
        self._known[call] = outcome
        if hung:
            self._hung[call.reward].append(call.rows.start)

    def __len__(self) -> int:
        return len(self._known)

    def awaits(self, call: Call) -> bool:
        return call not in self._known and not self.is_given_up(call)

    def is_given_up(self, call: Call) -> bool:
        hung = {row for row in self._hung[call.reward] if row < call.rows.start}
        return any(hung.issuperset(range(row, row + HANGS_IN_A_ROW)) for row in hung)

    def __getitem__(self, call: Call) -> Outcome:
        if self.is_given_up(call):
            rest = f"for the rest of the batch, after hanging on {HANGS_IN_A_ROW} samples in a row"
            return call.failed(Failure("was given up", rest))
        return self._known[call]


def _wrong(value: Any, expected: str) -> Failure:
    return Failure("returned", f"{reprlib.repr(value)}, not {expected}")


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _recordable(value: Any) -> Any:
    """The value in JSON's types, which any process can read without the user's classes."""
    value = _plain(value)
    if isinstance(value, Mapping):
        return {str(key): _recordable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_recordable(each) for each in value]
    return value if value is None or type(value) in (bool, int, float, str) else f"{value}"


def _finite(value: Any) -> float | None:
    if isinstance(value, str | bytes | bytearray):
        return None
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return score if math.isfinite(score) else None
