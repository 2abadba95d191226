"""Runs every rule over a log."""

import os

from burnish.doctor.findings import Diagnosis
from burnish.runlog.log import Log
from burnish.runlog.reading import read_log


def diagnose(source: str | os.PathLike[str]) -> Diagnosis:
    """What went wrong in a run, given its log file, its folder, a checkpoint's folder or the `Run`."""
    return examine(read_log(source))


def examine(log: Log) -> Diagnosis:
    return Diagnosis(log.name, log.method, "No rule was run.", [], {}, [], [], None, list(log.series), log)
