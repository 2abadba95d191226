"""GRPO (Shao et al., 2024), with the choices that DAPO, Dr. GRPO, GSPO and CISPO make differently."""

from collections.abc import Callable, Iterator
from typing import ClassVar

from torch import Tensor

from burnish.config.grpo import GRPO
from burnish.groups import Batch, Group, completions_of
from burnish.methods.advantages import all_equal, assign_group_advantages, rewards_of
from burnish.methods.objectives import clipped_surrogate, clipped_weight, kl_estimate
from burnish.methods.online import OnlineMethod
from burnish.training.models import Models


class GRPOMethod(OnlineMethod[GRPO]):
    no_gradient_advice: ClassVar[str] = (
        "A group teaches only if its rewards differ. Read samples.jsonl to see whether the task is too hard, "
        "too easy or cut off by --max-new-tokens; then try a larger --group-size, or --resample."
    )

    def load(self, models: Models) -> None:
        super().load(models)
        self.reference = models.reference() if self.settings.kl_coef else None

    def gather(self, draw: Callable[[], list[Group]]) -> list[Group]:
        groups = self.roll_out(draw())
        wanted = len(groups)
        # DAPO's dynamic sampling: a group of equal rewards makes way for one that carries signal.
        for _ in range(self.settings.resample):
            if sum(map(self._carries_signal, groups)) >= wanted:
                break
            groups = sorted(groups + self.roll_out(draw()), key=self._carries_signal, reverse=True)
        return self.collect(groups[:wanted])

    def collect(self, groups: list[Group]) -> list[Group]:
        assign_group_advantages(groups, self.settings.advantage_scale)
        if self.settings.mask_truncated:
            groups = [
                group.keeping([each for each in group.completions if not each.truncated]) for group in groups
            ]
        # Judged on whole groups: a part that one pass skipped would have no old log-probs in the next.
        self._with_advantage = {
            group.serial for group in groups if any(each.columns["advantage"] for each in group.completions)
        }
        if self.reference:
            self.annotate(groups, "reference_logp", self.reference)
        return groups

    def loss(self, batch: Batch) -> Tensor:
        settings, advantage = self.settings, batch["advantage"]
        logp = self.policy.logps(batch, settings.temperature)
        log_ratio = self.log_ratio(batch, logp)
        ratio = (log_ratio if settings.ratio_level == "token" else batch.spread(batch.mean(log_ratio))).exp()
        if settings.clipping == "objective":
            loss = clipped_surrogate(ratio, advantage, settings.clip_low, settings.clip_high)
        else:
            loss = clipped_weight(ratio, advantage, logp, settings.clip_low, settings.clip_high)
        if self.reference:
            kl = kl_estimate(logp, batch["reference_logp"])
            loss = loss + settings.kl_coef * (kl * log_ratio.exp() if settings.kl_times_ratio else kl)
            self.metrics.mean("kl", kl)
        self.record_clipping(batch, ratio, advantage, settings.clip_low, settings.clip_high)
        return batch.mean(loss).sum() if settings.normaliser == "sequence" else loss.sum()

    def count(self, groups: list[Group]) -> float:
        completions = completions_of(groups)
        return {
            "token": sum(map(len, completions)),
            "sequence": len(completions),
            "constant": len(completions) * self.settings.max_new_tokens,
        }[self.settings.normaliser]

    def has_gradient(self, group: Group) -> bool:
        flat = group.serial not in self._with_advantage
        return not (flat and self.settings.skip_flat_groups and not self.reference)

    def updates(self, groups: list[Group]) -> Iterator[list[Group]]:
        self.metrics.mean("frac_groups_skipped", [not self.has_gradient(group) for group in groups])
        for update in super().updates(groups):
            # With no advantage nothing is clipped, but the tokens still count in the shares.
            for batch in self.batches([group for group in update if not self.has_gradient(group)]):
                self.record_clipping(batch, batch["advantage"] + 1, batch["advantage"], 0, 0)
            yield update

    def _carries_signal(self, group: Group) -> bool:
        masked = self.settings.mask_truncated and all(each.truncated for each in group.completions)
        return not (masked or all_equal(rewards_of([group])))
