"""Puts together what a run says at its end."""

from pathlib import Path

from burnish.data import prompt_text
from burnish.display.summary import Outcome, Summary
from burnish.runlog.run import Run, metrics_path
from burnish.training.job import Job
from burnish.training.progress import Progress

COUNTED_TROUBLES = {
    "reward_failures": "Rewards failed on {} samples, which were left out.",
    "skipped_rows": "Rows that could not be used were skipped {} times.",
    "skipped_updates": "{} updates were skipped because their loss or gradient was not finite.",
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
    return Summary(
        state.global_step, progress.seconds, outcomes, _example(progress), _remarks(job, progress), paths
    )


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
