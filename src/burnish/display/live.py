"""A run's progress on stderr: a few lines redrawn in place on a terminal, plain lines anywhere else."""

import contextlib
import importlib
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self, cast

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from burnish import launcher
from burnish.display.text import duration, figure, inert, one_line

SPARKS = "▁▂▃▄▅▆▇█"
SECONDS_BETWEEN_PLAIN_LINES = 1.0
STOPPING = "Stopping and saving. Ctrl-C again leaves at once."


class _Stderr:
    """Drops what cannot be written. Ctrl-C ends a `| tee` at once, and the run must still be saved."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Or Python would fail again, at exit, on what is left in the stream.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


class Display(logging.Handler):
    """While it is entered, it also shows what is logged to "burnish"."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(file=cast(IO[str], _Stderr()), highlight=False, quiet=launcher.rank() > 0)
        # Redrawn only when something changes: a refresh thread would take time from training.
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._cell: Any = None
        """In a notebook, the output that is redrawn. rich's own would need ipywidgets."""
        self._redraws = self._console.is_interactive or self._console.is_jupyter
        self._step = self._steps = self._first_step = 0
        self._started = self._printed = 0.0
        self._figures: Mapping[str, float] = {}
        self._trend = deque[float](maxlen=20)
        self._sample: Mapping[str, Any] = {}
        self._stopping = False

    def __enter__(self) -> Self:
        logger = logging.getLogger("burnish")
        self._outer = (logger.level, logger.propagate)
        logger.addHandler(self)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if self._cell:
            self.busy("")
        logger = logging.getLogger("burnish")
        logger.removeHandler(self)
        logger.setLevel(self._outer[0])
        logger.propagate = self._outer[1]

    def emit(self, record: logging.LogRecord) -> None:
        label = Text("warning: ", "yellow") if record.levelno >= logging.WARNING else Text()
        self._console.print(Text.assemble(label, inert(self.format(record))), soft_wrap=True)

    def begin(self, step: int, steps: int) -> None:
        self._step, self._first_step, self._steps, self._started = step, step, steps, time.monotonic()
        if self._console.is_jupyter:
            self._cell = importlib.import_module("IPython.display").display(Text(), display_id=True)
        elif self._redraws:
            self._live.start()

    def stopping(self) -> None:
        """For a signal handler, so it goes past sys.stderr, whose lock the interrupted code may hold."""
        self._stopping = True
        if self._console.quiet:
            return
        # On a terminal it takes the panel's last line: a new one would put the next redraw out of place.
        notice = f"\r\x1b[2K{STOPPING}" if self._console.is_interactive else f"\n{STOPPING}\n"
        with contextlib.suppress(OSError):
            os.write(2, notice.encode())

    def busy(self, activity: str) -> None:
        if self._cell:
            self._cell.update(Padding(self._panel(activity), 0))
        elif self._redraws:
            self._live.update(self._panel(activity), refresh=True)

    def stepping(self) -> None:
        """The time left is reckoned from the first step, since the evaluation before it may be long."""
        if self._step == self._first_step:
            self._started = time.monotonic()

    def stepped(
        self, step: int, steps: int, figures: Mapping[str, float], sample: Mapping[str, Any] | None
    ) -> None:
        """The first of `figures` is the one whose trend is drawn."""
        self._step, self._steps, self._figures, self._sample = step, steps, figures, sample or self._sample
        self._trend.extend(list(figures.values())[:1])
        if self._redraws:
            self.busy("")
        elif step == self._steps or time.monotonic() - self._printed >= SECONDS_BETWEEN_PLAIN_LINES:
            self._printed = time.monotonic()
            line = f"step {step}/{self._steps}  {self._figure_line()}  {self._time_left()}"
            self._console.print(Text(line.rstrip()), soft_wrap=True)

    def _figure_line(self) -> str:
        return "  ".join(f"{label} {figure(value)}" for label, value in self._figures.items())

    def _time_left(self) -> str:
        done, left = self._step - self._first_step, self._steps - self._step
        return f"{duration((time.monotonic() - self._started) / done * left)} left" if done and left else ""

    def _sparkline(self) -> str:
        values = [value for value in self._trend if abs(value) < float("inf")]
        low, high = min(values, default=0), max(values, default=0)
        return "".join(SPARKS[int((value - low) / (high - low) * 7) if high > low else 0] for value in values)

    def _panel(self, activity: str) -> Group:
        progress = Table.grid(padding=(0, 2))
        progress.add_row(
            Text(f"step {self._step}/{self._steps}", "bold"),
            ProgressBar(self._steps, self._step, width=28),
            Text(self._time_left()),
            Text(activity, "dim"),
        )
        lines = [Text.assemble(self._figure_line(), "  ", (self._sparkline(), "cyan"))]
        for label, key in (("prompt", "prompt_text"), ("answer", "completion")):
            if key in self._sample:
                text = one_line(self._sample[key], max(self._console.width - 8, 20))
                lines.append(Text.assemble((f"{label}  ", "dim"), text, no_wrap=True))
        if self._stopping:
            lines.append(Text(STOPPING, "yellow"))
        return Group(progress, *lines)
