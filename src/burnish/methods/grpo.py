"""GRPO (Shao et al., 2024), with the choices that DAPO, Dr. GRPO, GSPO and CISPO make differently."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from burnish.config.grpo import GRPO
from burnish.groups import Batch, Group, all_equal, completions_of, rewards_of
from burnish.methods.advantages import assign_group_advantages
from burnish.methods.base.policy_gradient import PolicyGradientMethod
from burnish.methods.objectives import clipped_surrogate, clipped_weight, kl_estimate

STEP_TOKENS, FEWEST_ROWS = 2048, 2
LR_BOOST = 3.0
TOKENS_A_ROW, LEAST_ENTROPY = "tokens_a_row", "least_entropy"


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
        is_free = settings.minutes and "batch_size" not in settings.model_fields_set
        # A CPU's time follows the tokens, where a GPU samples a few rows no sooner than many.
        if is_free and settings.device == "cpu":
            start["step_tokens"] = STEP_TOKENS
        return start

    @property
    def lr_boost(self) -> float:
        """A step changes a policy that is sure of its tokens more than one that spreads over many."""
        return min(max(float(self.memory.get(LEAST_ENTROPY, 1)), 1), self.settings.lr_boost)

    def gather(self, draw: Callable[..., list[Group]]) -> list[Group]:
        groups = self._within_step_tokens(draw) if self.settings.step_tokens else self.roll_out(draw())
        wanted = len(groups)
        # DAPO's dynamic sampling: a group of equal rewards makes way for one that carries signal.
        for _ in range(self.settings.resample):
            useful = sum(map(self._carries_signal, groups))
            # As many as should make up the lack, at the share of useful groups that the step has seen.
            count = min(math.ceil((wanted - useful) * (len(groups) + 1) / (useful + 1)), wanted)
            if count <= 0 or not (more := draw(count)):
                break
            groups = sorted(groups + self.roll_out(more), key=self._carries_signal, reverse=True)
        if self.settings.lr_boost > 1:
            self._note_entropy(groups)
        return self.collect(groups[: max(wanted, sum(map(self._carries_signal, groups)))])

    def collect(self, groups: list[Group]) -> list[Group]:
        assign_group_advantages(groups, self.settings.advantage_scale)
        if self.settings.mask_truncated:
            groups = [
                group.keeping([each for each in group.completions if not each.truncated]) for group in groups
            ]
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

    def _within_step_tokens(self, draw: Callable[..., list[Group]]) -> list[Group]:
        """As many rows as should bring that many tokens in groups whose rewards differ."""
        settings = self.settings

        def rows_for(tokens_a_row: float) -> int:
            fewest = max(FEWEST_ROWS, math.ceil(settings.minibatches / settings.group_size))
            return min(max(round(settings.step_tokens / max(tokens_a_row, 1)), fewest), settings.batch_size)

        def tokens_a_row(groups: list[Group]) -> float:
            useful = [group for group in groups if self._carries_signal(group)]
            return sum(map(len, completions_of(useful))) / max(len(groups), 1)

        expected = float(self.memory.get(TOKENS_A_ROW, settings.group_size * settings.max_new_tokens))
        groups = self.roll_out(draw(rows_for(expected)))
        # A second draw decodes as long as the first, so it is only for a guess that was far out.
        if (rows := rows_for(tokens_a_row(groups))) >= 2 * len(groups) and (more := draw(rows - len(groups))):
            groups += self.roll_out(more)
        seen = tokens_a_row(groups)
        mean = (expected + seen) / 2 if TOKENS_A_ROW in self.memory else seen
        self.memory[TOKENS_A_ROW] = torch.tensor(mean, dtype=torch.float64, device="cpu")
        return groups

    def _note_entropy(self, groups: list[Group]) -> None:
        """Only the least counts. Steps that are too large raise the entropy, and must not grow with it."""
        if completions := completions_of(groups):
            mean = sum(float(each["entropy"].sum()) for each in completions) / sum(map(len, completions))
            least = min(mean, float(self.memory.get(LEAST_ENTROPY, math.inf)))
            self.memory[LEAST_ENTROPY] = torch.tensor(least, dtype=torch.float64, device="cpu")

    def _record_clipping(self, batch: Batch, ratio: Tensor, advantage: Tensor) -> None:
        below = (ratio < 1 - self.settings.clip_low) & (advantage < 0)
        above = (ratio > 1 + self.settings.clip_high) & (advantage > 0)
        self.metrics.mean("clip_ratio/low_mean", below)
        self.metrics.mean("clip_ratio/high_mean", above)
        self.metrics.mean("clip_ratio/region_mean", below | above)
        self.metrics.min("clip_ratio/low_min", batch.mean(below))
        self.metrics.max("clip_ratio/high_max", batch.mean(above))

    def _carries_signal(self, group: Group) -> bool:
        masked = self.settings.mask_truncated and all(each.truncated for each in group.completions)
        return not (masked or all_equal(rewards_of([group])))
