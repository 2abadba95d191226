"""The training loop."""

import logging
import math
import time
from dataclasses import asdict
from pathlib import Path

import torch

from burnish.data import Order, prompt_text
from burnish.display.live import Display
from burnish.display.summary import Outcome, Summary
from burnish.groups import Group
from burnish.runlog.files import appearing
from burnish.runlog.metrics import Metrics
from burnish.runlog.run import Run, checkpoint_path, metrics_path
from burnish.training.checkpoints import prune, write_training_state
from burnish.training.evaluation import Result, evaluate, split_name
from burnish.training.job import Job
from burnish.training.models import RESUME, Models
from burnish.training.optimizer import Optimizer, lr_factor
from burnish.training.record import Record

log = logging.getLogger("burnish")


class Trainer:
    def __init__(self, job: Job, models: Models, display: Display) -> None:
        self.job, self.method, self.settings = job, job.method, job.settings
        self.models = models
        self.display = display
        self.run = Run(job.settings.out)
        self.state = job.method.state
        self.record = Record(self.run, self.state)
        self.order = Order(len(job.train), job.settings.seed)
        self.optimizer = Optimizer(models.parameters(), job.settings)
        self.before: dict[str, Result] = {}
        self.latest: dict[str, Result] = {}
        self.steps_with_gradient = 0

    def train(self) -> Summary:
        settings, state, started = self.settings, self.state, time.monotonic()
        assert settings.eval_every
        self._plan()
        self._evaluate()
        self.before = dict(self.latest)
        self.display.begin(state.global_step, state.max_steps)
        while state.global_step < state.max_steps:
            self._step()
            last = state.global_step == state.max_steps
            if last or state.global_step % settings.log_every == 0:
                self._log()
            is_best = (last or state.global_step % settings.eval_every == 0) and self._evaluate()
            if last or is_best or state.global_step % settings.save_every == 0:
                self._checkpoint()
        with appearing(self.run.final) as folder:
            self._save_model(folder)
        return self._summary(time.monotonic() - started)

    def _plan(self) -> None:
        settings, state = self.settings, self.state
        state.max_steps, state.train_batch_size = self.job.steps, settings.batch_size
        state.num_train_epochs = math.ceil(
            state.max_steps / math.ceil(len(self.job.train) / settings.batch_size)
        )
        state.logging_steps, state.save_steps = settings.log_every, settings.save_every
        state.eval_steps = settings.eval_every or 0
        self.record.write_state()

    def _step(self) -> None:
        method, state, drawn = self.method, self.state, list[Group]()
        method.timer.lap()

        def draw() -> list[Group]:
            serial = self.order.position
            rows = [self.job.train[index] for index in self.order.take(self.settings.batch_size)]
            groups = self.job.encoder.encode(rows, "train", serial)
            drawn.extend(groups)
            return groups

        with torch.no_grad():
            groups = method.gather(draw)
        norms = [self._update(update) for update in method.updates(groups)]
        self.steps_with_gradient += any(norms)
        state.global_step += 1
        state.epoch = self.order.epoch
        state.num_input_tokens_seen += sum(
            len(g.prompt) + len(each.ids) for g in drawn for each in g.completions
        )
        samples = list(method.samples(drawn))
        self.record.keep_samples("train", samples)

        phases = method.timer.lap()
        phases["training_step"] = sum(phases.values())
        for phase, seconds in phases.items():
            method.metrics.sum(f"timer/{phase}", seconds)
        method.metrics.sum("steps", 1)
        figures = method.metrics.result()
        shown = {label: figures[key] for label, key in method.shown.items() if key in figures}
        sample = samples[0] | {"prompt_text": prompt_text(samples[0]["prompt"])} if samples else None
        self.display.stepped(state.global_step, shown, sample)

    def _update(self, groups: list[Group]) -> float:
        """One optimiser step. Returns the norm of the gradient that it applied."""
        method, count = self.method, self.method.count(groups)
        if not count:
            method.metrics.sum("empty_updates", 1)
            return 0.0
        loss = 0.0
        with method.timer.phase("forward_backward"):
            for batch in method.batches([group for group in groups if group.has_gradient]):
                part = method.loss(batch).sum() / count
                part.backward()
                loss += part.item()
        with method.timer.phase("optimizer"):
            norm = self.optimizer.gradient_norm()
            finite = math.isfinite(loss) and math.isfinite(norm)
            if finite:
                self.optimizer.step(self._lr_factor(self.state.global_step), norm)
            else:
                log.warning(
                    "Step %d: the loss or gradient is not finite, so the update is skipped.",
                    self.state.global_step + 1,
                )
            self.optimizer.clear_gradients()
        method.metrics.mean("loss", loss)
        method.metrics.mean("grad_norm", norm)
        return norm if finite else 0.0

    def _lr_factor(self, steps_done: int) -> float:
        return lr_factor(self.settings.lr_schedule, steps_done, self.settings.warmup_steps, self.job.steps)

    def _log(self) -> None:
        figures, self.method.metrics = self.method.metrics.result(), Metrics()
        steps = figures.pop("steps")
        figures |= {key: seconds / steps for key, seconds in figures.items() if key.startswith("timer/")}
        figures["step_time"] = figures["timer/training_step"]
        figures["learning_rate"] = (self.settings.lr or 0) * self._lr_factor(self.state.global_step - 1)
        figures["num_tokens"] = self.state.num_input_tokens_seen
        self.record.log(figures)

    def _evaluate(self) -> bool:
        """Returns whether these are the best trained weights so far."""
        state, is_best = self.state, False
        for name in self.job.held_out:
            self.display.busy("evaluating")
            self.latest[name], figures, samples = evaluate(self.job, name)
            self.record.log(figures)
            self.record.keep_samples(split_name(name), samples)
            value = figures.get(self.settings.best or "", math.nan)
            sign = 1 if self.job.higher_is_better else -1
            to_beat = -math.inf if state.best_metric is None else sign * state.best_metric
            if state.global_step and sign * value > to_beat:
                state.best_metric, state.best_global_step, is_best = value, state.global_step, True
                state.best_model_checkpoint = str(checkpoint_path(self.run, state.global_step))
        return is_best

    def _checkpoint(self) -> None:
        self.display.busy("saving")
        progress = {
            "rows_drawn": self.order.position,
            "steps_with_gradient": self.steps_with_gradient,
            "unlogged_metrics": self.method.metrics.tallies,
            "before": {name: asdict(result) for name, result in self.before.items()},
        }
        with appearing(checkpoint_path(self.run, self.state.global_step)) as folder:
            self._save_model(folder)
            (folder / RESUME).mkdir()
            self.models.save_others(folder)
            write_training_state(folder, self.state, self.optimizer.state(), progress)
        self.record.write_state()
        prune(self.run, self.settings.keep, self.state.best_global_step)

    def _save_model(self, folder: Path) -> None:
        self.models.save(folder)
        self.method.renderer.tokenizer.save_pretrained(folder)

    def _summary(self, seconds: float) -> Summary:
        steps, (goal, higher) = self.state.global_step, next(iter(self.method.goals.items()))
        outcomes = [
            Outcome(
                f"Held-out {goal}{f' on {name}' if name else ''}",
                higher,
                result.scores,
                self.latest[name].scores,
            )
            for name, result in self.before.items()
        ]
        example = {}
        if (name := next(iter(self.before), None)) is not None and self.before[name].example:
            before, after = self.before[name].example, self.latest[name].example
            example = {
                "prompt": prompt_text(before["prompt"]),
                "before": before["completion"],
                "after": after["completion"],
            }
        remarks = []
        if self.steps_with_gradient < steps / 2:
            advice = self.method.no_gradient_advice
            remarks.append(f"Only {self.steps_with_gradient} of {steps} steps had a gradient. {advice}")
        paths = {"model": self.run.final}
        if self.state.best_global_step not in (None, steps):
            paths["best"] = Path(str(self.state.best_model_checkpoint))
        return Summary(steps, seconds, outcomes, example, remarks, paths | {"log": metrics_path(self.run)})
