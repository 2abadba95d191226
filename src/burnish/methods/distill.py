"""On-policy distillation (Agarwal et al., 2024): the student samples, and a teacher scores every token."""

from typing import ClassVar

import torch
from torch import Tensor

from burnish.config.distill import Distill
from burnish.groups import Batch, Completion, Group, rewards_of
from burnish.methods.advantages import centred
from burnish.methods.base.online import OnlineMethod
from burnish.methods.objectives import divergence
from burnish.model.chunked import Sloped
from burnish.model.head import restricted
from burnish.model.kernel import kl_leaving_slopes, token_logps
from burnish.runlog.estimate import RowScore
from burnish.runtime.models import Models
from burnish.training.method import Needs


class DistillMethod(OnlineMethod[Distill]):
    default_lr: ClassVar[float] = 5e-5
    lr_falls_by: ClassVar[float] = 0.54
    shown: ClassVar[dict[str, str]] = {"reverse KL": "reverse_kl"} | OnlineMethod.shown
    no_gradient_advice: ClassVar[str] = "The teacher gives every token the student's own probability."

    @property
    def needs(self) -> Needs:
        return Needs({"reverse_kl": False} | super().needs.goals, frozen={"teacher": self.settings.teacher})

    def load(self, models: Models) -> None:
        super().load(models)
        self.teacher = models.frozen(self.settings.teacher)
        self.policy.share_vocabulary(self.teacher)

    def collect(self, groups: list[Group]) -> list[Group]:
        for group in groups:
            advantages = centred(rewards_of([group])) or [0.0] * len(group.completions)
            for completion, advantage in zip(group.completions, advantages, strict=True):
                completion["task_advantage"] = advantage
        if self.settings.estimator == "sampled":
            self.add_logps(groups, "teacher_logp", self.teacher, phase="teacher")
        return groups

    def loss(self, batch: Batch) -> Tensor:
        if self.settings.estimator == "sampled":
            logp, apart = self.policy.logps(batch), None
        else:
            logp, apart = self.logps_and_divergence(batch)
        reverse_kl = logp.detach() - batch["teacher_logp"]
        # The gradient of the reverse KL at a token is that of a policy whose advantage is minus the KL.
        batch["advantage"] = advantage = batch["task_advantage"] - reverse_kl
        weight = self.log_ratio(batch, logp).exp() * self.sampler_weight(batch)
        self.metrics.mean("reverse_kl", reverse_kl)
        self.metrics.mean("advantage", advantage)
        self.metrics.mean("importance_weight", weight)
        return -weight * advantage if apart is None else apart - weight * batch["task_advantage"]

    def logps_and_divergence(self, batch: Batch) -> tuple[Tensor, Tensor]:
        settings, support = self.settings, batch.support
        with self.runtime.timer.phase("teacher"), torch.no_grad():
            teacher_logits = self.teacher.head.reading_ahead(self.teacher.backbone.states(batch))

        def compare(logits: Tensor, tokens: slice) -> Tensor:
            taught = teacher_logits(tokens)
            apart = divergence(logits, taught, batch.temperature, settings.divergence, settings.jsd_beta)
            # Only a task's advantage takes a gradient through the sampled token.
            both = (logits if self.runtime.rewards else logits.detach(), taught)
            kept = (restricted(each, support and support[tokens]) for each in both)
            logps = (token_logps(each, batch.targets[tokens], batch.temperature) for each in kept)
            return torch.stack([apart, *logps], 1)

        def leaving_slopes(logits: Tensor, tokens: slice) -> Tensor | None:
            inputs = logits, teacher_logits(tokens), batch.targets[tokens], batch.temperature
            return kl_leaving_slopes(*inputs, is_reverse=settings.divergence == "reverse")

        is_plain_kl = batch.targets.is_cpu and settings.divergence != "jsd" and not support
        reduction = Sloped(compare, leaving_slopes) if is_plain_kl else compare
        apart, logp, batch["teacher_logp"] = self.policy.reduce(batch, reduction).unbind(1)
        return logp, apart

    def evaluate(self, groups: list[Group]) -> dict[str, list[RowScore]]:
        rewards = super().evaluate(groups)
        self.add_logps(groups, "teacher_logp", self.teacher, phase="teacher")
        rows: list[RowScore] = [(sum(map(_reverse_kl, g.completions)), self.count([g])) for g in groups]
        return {"reverse_kl": rows} | rewards


def _reverse_kl(completion: Completion) -> float:
    return float((completion["sampler_logp"] - completion["teacher_logp"]).sum())
