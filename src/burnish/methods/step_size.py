"""How many rows and completions a GRPO step takes, which of them it trains on, and how far it moves."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from burnish.config.grpo import GRPO, MOST_BATCHES, is_long
from burnish.groups import Group, completions_of, summed_entropy

# A run's first steps gain as much from few rows as from many. Later ones are limited by noise, and many
# rows share what a step costs however small it is. So it takes half a batch for this many steps, and
# from then on the rows double in as many.
GROWTH_STEPS = 8
STEP_TOKENS, FEWEST_ROWS = 2048, 2
# Of a group's root mean square. Below 1, so that two sides of equal size both stand out.
STANDS_OUT = 0.9

TOKENS_A_ROW, VARIETY = "tokens_a_row", "variety"
LEAST_ENTROPY, SAMPLES_RATIO = "least_entropy", "samples_ratio"


@dataclass(frozen=True)
class StepSize:
    """It goes by what earlier steps sampled and never by the clock, so that a run can be repeated."""

    settings: GRPO
    memory: dict[str, Tensor]

    def rows(self, step: int, useful: list[Group] | None = None, drawn: int = 0) -> int:
        """For this step, counted from 1. Or again, once `drawn` rows have brought those `useful` groups."""
        settings = self.settings
        if not settings.adapt_batch:
            return settings.batch_size
        doublings = min(max(step / GROWTH_STEPS - 2, -1), math.log2(MOST_BATCHES))
        grown = settings.batch_size * 2**doublings
        tokens = self._expected_tokens if useful is None else self._tokens_a_row(useful, drawn)
        fewest = max(min(FEWEST_ROWS, settings.batch_size), settings.minibatches / settings.group_size)
        return math.ceil(max(min(grown, round(STEP_TOKENS / max(tokens, 1))), fewest))

    @property
    def completions(self) -> int:
        """Of each row."""
        settings = self.settings
        variety = self._recall(VARIETY, settings.max_new_tokens)
        return settings.most_completions if is_long(variety) else settings.group_size

    @property
    def lr_scale(self) -> float:
        """A step changes a policy that is sure of its tokens more than one that spreads over many.

        And Adam's rate goes with the root of the samples, where noise is most of the gradient.
        """
        boost = min(max(self._recall(LEAST_ENTROPY, 1), 1), self.settings.lr_boost)
        return boost * math.sqrt(self._recall(SAMPLES_RATIO, 1))

    def has_surplus(self, groups: list[Group]) -> bool:
        """Whether these were oversampled, and have turned out long and varied."""
        is_wide = any(len(group.completions) > self.settings.group_size for group in groups)
        return self.settings.oversample > 1 and is_wide and is_long(_variety(groups))

    def note(self, groups: list[Group], useful: list[Group], rows: int) -> None:
        """All that a step has sampled, those of them whose rewards differ, and the rows that it planned."""
        settings = self.settings
        seen = self._tokens_a_row(useful, len(groups))
        self._remember(TOKENS_A_ROW, (self._recall(TOKENS_A_ROW, seen) + seen) / 2)
        ratio = max(rows / settings.batch_size, 1) * (settings.oversample if self.has_surplus(groups) else 1)
        self._remember(SAMPLES_RATIO, ratio)
        if not (completions := completions_of(groups)):
            return
        if settings.oversample > 1:
            self._remember(VARIETY, _variety(groups))
        if settings.lr_boost > 1:
            # Only the least counts. Steps that are too large raise the entropy, and must not grow with it.
            entropy = summed_entropy(completions) / sum(map(len, completions))
            self._remember(LEAST_ENTROPY, min(entropy, self._recall(LEAST_ENTROPY, math.inf)))

    @property
    def _expected_tokens(self) -> float:
        return self._recall(TOKENS_A_ROW, self.settings.group_size * self.settings.max_new_tokens)

    def _tokens_a_row(self, useful: list[Group], drawn: int) -> float:
        """Without what oversampling adds, which is not trained."""
        return self.settings.group_size * sum(_mean_length([group]) for group in useful) / max(drawn, 1)

    def _recall(self, name: str, default: float) -> float:
        return float(self.memory.get(name, default))

    def _remember(self, name: str, value: float) -> None:
        self.memory[name] = torch.tensor(value, dtype=torch.float64, device="cpu")


def standing_out(group: Group) -> Group:
    """Without the completions of small advantage, which cost as much to train and teach far less."""
    sizes = [abs(float(each.columns["advantage"])) for each in group.completions]
    least = STANDS_OUT * math.hypot(*sizes) / math.sqrt(max(len(sizes), 1))
    return group.keeping([each for each, size in zip(group.completions, sizes, strict=True) if size >= least])


def _variety(groups: list[Group]) -> float:
    """A completion's mean tokens, or its nats if those are fewer. Certain tokens make no two differ."""
    completions = completions_of(groups)
    return min(_mean_length(groups), summed_entropy(completions) / len(completions))


def _mean_length(groups: list[Group]) -> float:
    return fmean(map(len, completions_of(groups)))
