"""Leaves a report in the folder of a run that has finished or was halted."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from burnish.display.summary import Summary
from burnish.distributed import processes
from burnish.errors import BurnishError
from burnish.runlog.run import Run, metrics_path

log = logging.getLogger("burnish")

REPORT = "report.html"


def reported(run: Run, train: Callable[[], Summary]) -> Summary:
    """A run that is stopped by a signal gets none: whoever sent it is waiting."""
    try:
        summary = train()
    except BurnishError:
        if page := leave_report(run):
            log.info("The report of the steps so far is %s", page)
        raise
    page = leave_report(run)
    return replace(summary, paths=summary.paths | {"report": page}) if page else summary


def leave_report(run: Run) -> Path | None:
    if not processes.is_first():
        return None
    try:
        if not (metrics_path(run).is_file() and metrics_path(run).stat().st_size):
            return None
        from burnish.doctor.diagnosis import diagnose
        from burnish.doctor.report.page import write_report

        write_report([diagnose(run)], run.folder / REPORT)
    except Exception as error:  # The weights are saved, and no fault in a report may hide that.
        log.warning("The run has no report: %s", error if isinstance(error, BurnishError) else repr(error))
        return None
    return run.folder / REPORT
