"""GRPO (Shao et al., 2024), with the choices that DAPO, Dr. GRPO, GSPO and CISPO make differently."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from burnish.config.grpo import ESTIMATOR, GRPO, is_long
from burnish.groups import Batch, Group, all_equal, completions_of, rewards_of
from burnish.methods.advantages import assign_group_advantages
from burnish.methods.base.policy_gradient import PolicyGradientMethod
from burnish.methods.objectives import clipped_surrogate, clipped_weight, kl_estimate
from burnish.methods.step_size import StepSize, standing_out

LR_BOOST, OVERSAMPLE = 3.0, 2


class GRPOMethod(PolicyGradientMethod[GRPO]):
    default_lr: ClassVar[float] = 1e-5
    balances_experts: ClassVar[bool] = True
    lr_falls_by: ClassVar[float] = 0.54

    def quick_start(self) -> dict[str, Any]:
        settings = self.settings
        start: dict[str, Any] = {"lr_schedule": "settling", "adam_beta1": 0.5}
        # At a high temperature, entropy comes of babble, in which large steps can keep a policy.
        # In a game, large steps settle on a strategy before the better ones have been tried.
        if settings.temperature <= 1 and not settings.has_episodes:
            start["lr_boost"] = LR_BOOST
        # A CPU's time follows the tokens, where a GPU samples a few rows no sooner than many.
        if settings.minutes and settings.device == "cpu":
            start["adapt_batch"] = "batch_size" not in settings.model_fields_set
            if self._suits_oversampling:
                start["oversample"] = OVERSAMPLE
        return start

    @property
    def remarks(self) -> list[str]:
        settings, remarks = self.settings, []
        if (boost := settings.lr_boost) > 1:
            remarks.append(
                f"Where answers vary widely, the rate is raised up to {boost:g} times (--lr-boost)."
            )
        if settings.adapt_batch:
            remarks.append(
                f"Steps start with fewer rows and grow to {settings.most_rows}, "
                "but stay small where answers are long (--adapt-batch)."
            )
        if settings.oversample > 1:
            remarks.append(
                f"Long answers are sampled {settings.most_completions} to a row, "
                "and only those whose reward stands out are trained (--oversample)."
            )
        return remarks

    @property
    def lr_scale(self) -> float:
        return self._size.lr_scale

    @property
    def completions_a_row(self) -> int:
        return self._size.completions

    def gather(self, draw: Callable[..., list[Group]]) -> list[Group]:
        size, step = self._size, self.runtime.state.global_step + 1
        planned = size.rows(step)
        groups = self.roll_out(draw(planned))
        # A second draw decodes as long as the first, so it is only for a guess that was far out.
        if (rows := size.rows(step, self._useful(groups), len(groups))) >= 2 * planned:
            more = draw(rows - len(groups))
            groups += self.roll_out(more) if more else []
        wanted = len(groups)
        # DAPO's dynamic sampling: a group of equal rewards makes way for one that carries signal.
        for _ in range(self.settings.resample):
            useful = len(self._useful(groups))
            # As many as should make up the lack, at the share of useful groups that the step has seen.
            count = min(math.ceil((wanted - useful) * (len(groups) + 1) / (useful + 1)), wanted)
            if count <= 0 or not (more := draw(count)):
                break
            groups = sorted(groups + self.roll_out(more), key=self._carries_signal, reverse=True)
        with_signal = self._useful(groups)
        size.note(groups, with_signal, wanted)
        return self.collect(groups[: max(wanted, len(with_signal))])

    def collect(self, groups: list[Group]) -> list[Group]:
        assign_group_advantages(groups, self.settings.advantage_scale)
        has_surplus = self._size.has_surplus(groups)
        if self.settings.mask_truncated:
            groups = [
                group.keeping([each for each in group.completions if not each.truncated]) for group in groups
            ]
        counted = len(completions_of(groups))
        groups = list(map(standing_out, groups)) if has_surplus else groups
        if self.settings.oversample > 1:
            self.metrics.ratio("completions/dropped_ratio", counted - len(completions_of(groups)), counted)
        if self.reference:
            self.add_logps(groups, "reference_logp", self.reference)
        elif self.settings.skip_flat_groups:
            for group in groups:
                group.has_gradient = any(each.columns["advantage"] for each in group.completions)
        return groups

    def loss(self, batch: Batch) -> Tensor:
        settings, advantage = self.settings, batch["advantage"]
        logp, bonus = self.logps_and_bonus(batch)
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
        self._record_clipping(batch, ratio, advantage)
        loss = self.sampler_weight(batch) * loss
        return (batch.mean(loss) if settings.normaliser == "sequence" else loss).sum() - bonus

    def count(self, groups: list[Group]) -> float:
        completions = completions_of(groups)
        return {
            "token": sum(map(len, completions)),
            "sequence": len(completions),
            "constant": len(completions) * self.settings.max_new_tokens,
        }[self.settings.normaliser]

    def record_skipped(self, batch: Batch) -> None:
        advantage = batch["advantage"]
        self._record_clipping(batch, torch.ones_like(advantage), advantage)

    def _record_clipping(self, batch: Batch, ratio: Tensor, advantage: Tensor) -> None:
        below = (ratio < 1 - self.settings.clip_low) & (advantage < 0)
        above = (ratio > 1 + self.settings.clip_high) & (advantage > 0)
        self.metrics.mean("clip_ratio/low_mean", below)
        self.metrics.mean("clip_ratio/high_mean", above)
        self.metrics.mean("clip_ratio/region_mean", below | above)
        self.metrics.min("clip_ratio/low_min", batch.mean(below))
        self.metrics.max("clip_ratio/high_max", batch.mean(above))

    @property
    def _suits_oversampling(self) -> bool:
        """By default only where it was tried: one update, on the reward of single answers alone."""
        settings = self.settings
        has_more = settings.kl_coef or settings.entropy_coef or settings.passes * settings.minibatches > 1
        is_chosen = not settings.model_fields_set.isdisjoint(ESTIMATOR)
        return is_long(settings.max_new_tokens) and not (has_more or is_chosen or settings.has_episodes)

    @property
    def _size(self) -> StepSize:
        return StepSize(self.settings, self.memory)

    def _useful(self, groups: list[Group]) -> list[Group]:
        return list(filter(self._carries_signal, groups))

    def _carries_signal(self, group: Group) -> bool:
        masked = self.settings.mask_truncated and all(each.truncated for each in group.completions)
        return not (masked or all_equal(rewards_of([group])))
