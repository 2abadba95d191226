"""burnish's side of the race: a run that is evaluated by the clock until it has reached its target.

It saves no checkpoints, whose time the clock would leave out anyway.
"""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import burnish
from burnish.training.loop import Trainer


class Arrived(Exception):
    pass


def run(job, out):
    marks, target, steps, held_out = list(job.get("marks", ())), job.get("target"), [], []
    take_step, log_step = Trainer._step, Trainer._log

    def has_arrived():
        return target is not None and any(score >= target for _, score in held_out)

    def log(trainer):
        log_step(trainer)
        row = trainer.state.log_history[-1]
        steps.append({"seconds": row["step_time"], "length": row["completions/mean_length"], "log": row})

    def step(trainer):
        spent = sum(each["seconds"] for each in steps)
        if marks and spent >= marks[0] and not has_arrived():
            marks[:] = [mark for mark in marks if mark > spent]
            trainer._evaluate()
        if has_arrived() and not job.get("goes_on"):
            raise Arrived
        take_step(trainer)

    def evaluate(trainer, evaluate=Trainer._evaluate):
        is_known = not trainer.state.global_step and "before" in job
        if not is_known:
            evaluate(trainer)
        score = job["before"] if is_known else trainer.state.log_history[-1]["eval_reward"]
        held_out.append((trainer.state.global_step, score))
        return False

    changed = {"_step": step, "_log": log, "_evaluate": evaluate, "_save_last_whole_state": lambda _: None}
    settings = burnish.GRPO(**job["settings"], data=job["rows"], out=out, halt=False)
    with patch.multiple(Trainer, **changed), suppress(Arrived):
        final = "burnish.training.saving.saver.Saver.final"
        with patch(final, lambda saver: _keep(saver, job)), patch("burnish.training.loop.summarise", _leave):
            burnish.train(settings)
    return {"steps": steps, "held_out": held_out}


def _keep(saver, job):
    if "keep" in job:
        Path(job["keep"]).mkdir(exist_ok=True)
        saver._save_model(Path(job["keep"]))


def _leave(*_):
    raise Arrived
