"""Ends this process soon after another has died, whatever this one is computing or waiting for."""

import contextlib
import os
import threading
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from burnish import launcher

BEAT_SECONDS = 1.0
# A process that dies closes its connections at once. This is for a machine that just goes quiet.
SILENCE = timedelta(seconds=40)
SHOW_CURSOR = "\x1b[?25h"


class Heartbeat:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._parting = threading.Event()
        self._has_deserted = False
        self._beats = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._beat, name="burnish-heartbeat", daemon=True)
        self._thread.start()

    def part(self) -> None:
        """Wait until every process is done. torchrun stops them all as soon as one exits with an error."""
        self._parting.set()
        self._thread.join()

    def desert(self) -> None:
        """Stop after two more beats. An error that another's death caused is then never shown."""
        while self._beats.acquire(blocking=False):
            pass
        for _ in range(2):
            self._beats.acquire(timeout=SILENCE.total_seconds())
        self._has_deserted = True

    def _beat(self) -> None:
        parting = torch.zeros(1, device="cpu")
        while not (parting.item() or self._has_deserted):
            parting.fill_(self._parting.wait(BEAT_SECONDS))
            try:
                distributed.all_reduce(parting, distributed.ReduceOp.MIN, self._group)
            except RuntimeError:
                _leave()
            self._beats.release()


def _leave() -> None:
    """The main thread may be in a collective that will never return, so it is not asked."""
    message = (
        f"\nerror: process {launcher.rank()} has lost touch with another, which has died or cannot be "
        f"reached. The run's checkpoints are whole: go on with `{launcher.command()} resume RUN`, or start "
        "torchrun with --max-restarts.\n"
    )
    with contextlib.suppress(OSError):
        os.write(2, (message + SHOW_CURSOR * os.isatty(2)).encode())
    os._exit(1)
