"""Evaluates the held-out sets, and notes the best checkpoint."""

import logging
import math
import time
from typing import Any

import torch

from burnish.display.text import figure
from burnish.runlog.estimate import estimate
from burnish.runlog.metrics import eval_key
from burnish.runlog.run import Run, checkpoint_path
from burnish.training.job import Job
from burnish.training.saving.checkpoint import Result
from burnish.training.splits import split_name

log = logging.getLogger("burnish")


@torch.no_grad()
def evaluate(job: Job, name: str) -> tuple[Result, dict[str, float], list[dict[str, Any]]]:
    """The result, the metrics under their logged keys, and the samples."""
    method, started = job.method, time.perf_counter()
    with method.metrics.apart() as metrics:
        groups = job.encoder.encode(job.held_out[name], split_name(name))
        measures = method.evaluate(groups)
    figures = metrics.result()
    samples = list(method.samples(groups))
    for key in [key for key, rows in measures.items() if not estimate(rows)]:
        figures.pop(key, None)  # It would be made of stand-ins for failures alone.
    if name in job.splits.trained_on:
        figures["rows_trained_on"] = len(groups)
    goal, failures = next(iter(method.needs.goals)), round(figures.get("reward_failures", 0))
    scores = measures.pop(goal)
    if overall := estimate(scores):
        figures |= {goal: overall.mean, f"{goal}_stderr": overall.stderr}
        shown = f"{figure(overall.mean)} ± {figure(overall.stderr)}"
        shown += f"  ({failures} failed, and count as the worst score)" if failures else ""
        log.info("step %d  %s %s", job.runtime.state.global_step, eval_key(name, goal), shown)
    else:
        log.warning("No row of %s was scored, so it has no %s.", job.held_out[name].name, goal)
    seconds = time.perf_counter() - started
    figures |= {
        "num_tokens": job.runtime.state.num_input_tokens_seen,
        "runtime": seconds,
        "samples_per_second": len(groups) / seconds,
        "steps_per_second": len(groups) / job.settings.batch_size / seconds,
    }
    row = {eval_key(name, key): value for key, value in figures.items()}
    example = next((each for each in samples if not each.get("given")), {})
    return Result(scores, example, measures, failures), row, samples


def note_if_best(job: Job, figures: dict[str, float]) -> bool:
    """Returns whether these figures belong to the best trained weights so far."""
    state, value = job.runtime.state, figures.get(job.settings.best or "", math.nan)
    sign = 1 if job.higher_is_better else -1
    to_beat = -math.inf if state.best_metric is None else sign * state.best_metric
    if not (state.global_step and sign * value > to_beat):
        return False
    state.best_metric, state.best_global_step = value, state.global_step
    state.best_model_checkpoint = str(checkpoint_path(Run(job.settings.out), state.global_step))
    return True
