"""Keeps a run's planned length and intervals up to date, in its state and in its config.toml."""

from burnish.config.pace import Pace
from burnish.runlog.run import Run, checkpoint_path
from burnish.training.job import FEWEST_EVALUATED_STEPS, Job, eval_every_for, warn_of_long_warmup
from burnish.training.length import Spent, planned_epochs, planned_steps
from burnish.training.saving.logbook import Logbook


class Plan:
    def __init__(self, job: Job, spent: Spent, logbook: Logbook) -> None:
        self._job, self._spent, self._logbook, self._state = job, spent, logbook, job.runtime.state
        self._first_step = self._state.global_step

    def begin(self) -> None:
        settings, state = self._job.settings, self._state
        self.update_length()
        state.train_batch_size = settings.batch_size
        state.logging_steps, state.save_steps = settings.log_every, settings.save_every
        state.eval_steps = settings.eval_every or 0
        if state.best_global_step:
            state.best_model_checkpoint = str(checkpoint_path(Run(settings.out), state.best_global_step))

    def end_now(self) -> None:
        state = self._state
        state.max_steps = done = state.global_step
        state.num_train_epochs = planned_epochs(self._job, done, done, self._spent)

    def update_length(self) -> None:
        state = self._state
        state.max_steps = planned_steps(self._job, state.global_step, self._spent)
        state.num_train_epochs = planned_epochs(self._job, state.global_step, state.max_steps, self._spent)

    def record_pace(self) -> None:
        """Of a run that is measured in minutes, whenever its plan changes and at its end."""
        settings, state, plans = self._job.settings, self._state, self._spent.pace
        done, steps = state.global_step, state.max_steps
        if not settings.minutes:
            plans.clear()
            return
        # Past this step, another interval would skip or repeat an evaluation.
        if "eval_every" not in settings.model_fields_set and done < FEWEST_EVALUATED_STEPS:
            state.eval_steps = eval_every_for(steps)
        if not plans or plans[-1][1] != steps or done == steps:
            plans[:] = [*(each for each in plans if each[0] < done), [done, steps]]
        elif done > self._first_step:
            return
        if done == steps:
            warn_of_long_warmup(settings, steps)
        recorded = Pace.read(settings.pace, settings.minutes)
        pace = recorded if recorded.is_whole else Pace(settings.minutes, plans)
        self._logbook.amend(pace=str(pace), steps=steps, eval_every=state.eval_steps)
