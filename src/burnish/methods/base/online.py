"""What the methods that train on their own samples share: sampling, rewards, ratios and their metrics."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from burnish.config.online import OnlineSettings
from burnish.data import Row
from burnish.errors import BurnishError
from burnish.groups import Batch, Group, completions_of
from burnish.model.language_model import LanguageModel
from burnish.rewards import Scores
from burnish.runlog.estimate import RowScore
from burnish.runtime.sampling import EVALUATION_NOISE, MINIBATCH_NOISE, TRAINING_NOISE, sample_row
from burnish.training.method import Method

S = TypeVar("S", bound=OnlineSettings)

MAX_FAILING_BATCHES = 3


class OnlineMethod(Method[S]):
    """A method whose groups hold the policy's own samples, each with its `reward`."""

    Settings: ClassVar[type[OnlineSettings]] = OnlineSettings
    shown: ClassVar[dict[str, str]] = {"reward": "reward", "length": "completions/mean_length", "kl": "kl"}
    no_gradient_advice: ClassVar[str] = (
        "A group teaches only if its rewards differ. Read samples.jsonl to see whether the task is too hard, "
        "too easy or cut off by --max-new-tokens; then try a larger --group-size."
    )

    def encode(self, row: Row) -> Group:
        return self._sampler.encode(row)

    @property
    def completions_a_row(self) -> int:
        return self.settings.group_size

    def roll_out(self, groups: list[Group]) -> list[Group]:
        """Sample and score. Returns the groups without the completions that got no score."""
        self._sampler.sample(groups, self.completions_a_row, self.settings.temperature, TRAINING_NOISE)
        scores = self._sampler.score(groups, self.memory)
        if scores is None:
            return groups
        self._halt_if_rewards_keep_failing(scores)
        if scores.failures == len(scores.total):
            return [group.keeping([]) for group in groups]
        return [
            group.keeping([each for each in group.completions if each.reward is not None]) for group in groups
        ]

    def evaluate(self, groups: list[Group]) -> dict[str, list[RowScore]]:
        # Every evaluation has the same noise, so that a change in the score is a change in the model.
        settings = self.settings
        self._sampler.sample(groups, settings.eval_samples, settings.eval_temperature, EVALUATION_NOISE)
        self._sampler.score(groups, self.memory)
        return self._sampler.reward_scores(groups)

    def add_logps(
        self,
        groups: list[Group],
        column: str,
        model: LanguageModel,
        temperature: float | None = None,
        phase: str = "reference",
    ) -> None:
        """Store a frozen model's log-probabilities of the sampled tokens."""

        def fill(batch: Batch) -> None:
            batch[column] = model.logps(batch, temperature)

        self.annotate(groups, fill, phase)

    @torch.no_grad()
    def add_old_logps(self, groups: list[Group]) -> None:
        def fill(batch: Batch) -> None:
            self.set_old_logps(batch, self.policy.logps(batch))

        self.annotate(groups, fill, "forward_backward")

    def set_old_logps(self, batch: Batch, logp: Tensor) -> None:
        """Keep the trainer's log-probs under the sampling weights, and measure the sampler against them."""
        assert not any("old_logp" in each.columns for each in batch.completions)
        batch["old_logp"] = logp
        gap = torch.cat([each["old_logp"] - each["sampler_logp"] for each in batch.completions])
        per_sequence = self.settings.sampler_correction == "sequence"
        ratio = (batch.sum(gap) if per_sequence else gap).double().exp()
        if batch.replayed is not None:
            # Those tokens agree with the sampler by construction, and would only dilute the measure.
            gap = gap[~batch.replayed]
        for kind in ("mean", "max"):
            getattr(self.metrics, kind)(f"sampling/sampling_logp_difference/{kind}", gap.abs())
        for kind in ("min", "mean", "max"):
            getattr(self.metrics, kind)(f"sampling/importance_sampling_ratio/{kind}", ratio)
        self.metrics.mean("sampling/frac_weights_cut", ratio > self._largest_weight)

    def sampler_weight(self, batch: Batch) -> Tensor:
        """Each token's truncated importance weight: the trainer's probability over the sampler's."""
        gap = batch["old_logp"] - batch["sampler_logp"]
        if self.settings.sampler_correction == "none":
            return torch.ones_like(gap)
        if self.settings.sampler_correction == "sequence":
            gap = batch.spread(batch.sum(gap))
        return gap.exp().clamp(max=self._largest_weight)

    @property
    def _largest_weight(self) -> float:
        return (self.settings.sampler_correction != "none" and self.settings.sampler_weight_cap) or math.inf

    def log_ratio(self, batch: Batch, logp: Tensor) -> Tensor:
        """Log of the policy's probability now over what it was when the batch was sampled."""
        if "old_logp" not in batch:
            self.set_old_logps(batch, logp.detach())
        return logp - batch["old_logp"]

    def updates(self, groups: list[Group]) -> Iterator[list[Group]]:
        settings, step = self.settings, self.runtime.state.global_step
        for group in groups if settings.router_coef else ():
            group.has_gradient = True
        self.metrics.mean("frac_groups_skipped", [not group.has_gradient for group in groups])
        groups = [group for group in groups if group.completions]
        for number in range(settings.passes):
            order = np.random.default_rng([settings.seed, MINIBATCH_NOISE, step, number])
            parts = minibatches_of(groups, settings.minibatches, order)
            # The first update sees the sampling weights itself. The later ones must look now.
            later = (group for part in parts[1:] for group in part if group.has_gradient)
            self.add_old_logps([group for group in later if "old_logp" not in group.completions[0].columns])
            for part in parts:
                if skipped := [group for group in part if not group.has_gradient]:
                    self.record_skipped(Batch(skipped, self.policy.backbone.device))
                yield part

    def record_skipped(self, batch: Batch) -> None:
        """Count groups with no gradient in the metrics that `loss` records, as training them would."""

    def samples(self, groups: list[Group]) -> Iterator[dict[str, Any]]:
        for group in groups:
            assert group.row
            for each in group.completions:
                yield sample_row(group, each, group.row.columns["prompt"]) | {
                    "advantage": float(each["advantage"].mean()) if "advantage" in each.columns else None,
                    **({"extra": each.extras} if each.extras else {}),
                }

    def _halt_if_rewards_keep_failing(self, scores: Scores) -> None:
        failing = scores.failures > len(scores.total) / 2
        streak = int(self.memory.get("failing_batches", 0)) + 1 if failing else 0
        self.memory["failing_batches"] = torch.tensor(streak, device="cpu")
        if streak >= min(MAX_FAILING_BATCHES, self.runtime.state.max_steps or MAX_FAILING_BATCHES):
            raise BurnishError(
                f"{'Tools or rewards' if self.runtime.director else 'Rewards'} failed on most samples of "
                f"{streak} batches in a row. {str(scores.first_failure).rstrip('.')}. Mend that."
            )


def minibatches_of(groups: list[Group], parts: int, order: np.random.Generator) -> list[list[Group]]:
    """Minibatches of equal size. Groups are shuffled whole, so that most still share their prompt."""
    if parts == 1:
        return [groups]
    shuffled, total = [groups[index] for index in order.permutation(len(groups))], len(completions_of(groups))
    minibatches: list[list[Group]] = [[] for _ in range(parts)]
    seen = 0
    for group in shuffled:
        places = [(seen + index) * parts // total for index in range(len(group.completions))]
        for part in dict.fromkeys(places):
            kept = [each for each, place in zip(group.completions, places, strict=True) if place == part]
            minibatches[part].append(group.keeping(kept))
        seen += len(places)
    return minibatches
