"""Puts together what a run says at its end."""

import shlex
from pathlib import Path

from burnish.data import prompt_text
from burnish.display.summary import Outcome, Summary
from burnish.doctor.diagnosis import examine
from burnish.runlog.reading import log_of_rows
from burnish.runlog.recognise import SIGNS
from burnish.runlog.run import Run, metrics_path
from burnish.training.job import Job
from burnish.training.progress import Progress

COUNTED_TROUBLES = {
    "reward_failures": "Samples left out because a reward failed: {}.",
    "skipped_rows": "Rows skipped because they could not be used: {}.",
    "skipped_updates": "Updates skipped because the loss or gradient was not finite: {}.",
    "memory_retries": "Times that memory ran out and the budgets were halved: {}.",
}


def summarise(job: Job, run: Run, progress: Progress) -> Summary:
    state, (goal, higher) = job.method.state, next(iter(job.method.goals.items()))
    outcomes = [
        Outcome(
            f"Held-out {goal}{f' on {name}' * bool(name)}",
            higher,
            progress.before[name].scores if name in progress.before else [],
            latest.scores,
        )
        for name, latest in progress.latest.items()
    ]
    paths = {"model": run.final}
    if state.best_global_step not in (None, state.global_step):
        paths["best"] = Path(str(state.best_model_checkpoint))
    paths["log"] = metrics_path(run)
    remarks, doctor = _remarks(job, progress), _doctor(job, run)
    return Summary(state.global_step, progress.seconds, outcomes, _example(progress), remarks, paths, doctor)


def _doctor(job: Job, run: Run) -> list[str]:
    state = job.method.state
    log = log_of_rows(state.log_history, state.max_steps)
    log.best_step, log.best_metric = state.best_global_step, state.best_metric
    if job.settings.method in SIGNS:
        log.method = job.settings.method
    diagnosis = examine(log)
    lines = [f"  {each.severity}: {each.id}. {each.evidence}" for each in diagnosis.findings]
    more = [f"  For what to change: burnish doctor {shlex.quote(str(run.folder))}"] if lines else []
    return [f"Doctor: {diagnosis.verdict}", *lines, *more]


def _example(progress: Progress) -> dict[str, str]:
    for name, first in progress.before.items():
        if first.example:
            return {
                "prompt": prompt_text(first.example["prompt"]),
                "before": first.example["completion"],
                "after": progress.latest[name].example["completion"],
            }
    return {}


def _remarks(job: Job, progress: Progress) -> list[str]:
    state, remarks = job.method.state, []
    if progress.steps_with_gradient < state.global_step / 2:
        count = f"Only {progress.steps_with_gradient} of {state.global_step} steps had a gradient."
        remarks.append(f"{count} {job.method.no_gradient_advice}")
    for key, remark in COUNTED_TROUBLES.items():
        if total := sum(row.get(key, 0) for row in state.log_history):
            remarks.append(remark.format(round(total)))
    return remarks
