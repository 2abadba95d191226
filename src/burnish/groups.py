"""What every method trains on: groups of completions, and the flat view of them that a loss sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from burnish.data import Row
from burnish.episodes import Episode
from burnish.errors import BurnishError


@dataclass(eq=False)
class Completion:
    """Token ids that follow a prompt, and what is known about them."""

    ids: list[int]
    trainable: list[bool] | None = None
    """Which ids are scored; all of them if None. The others, such as a user's turn, are only context."""
    truncated: bool = False
    columns: dict[str, Tensor | float] = field(default_factory=dict)
    """One value for each trainable token, or one number that stands for all of them."""
    temperature: float = 1.0
    """That at which it was sampled, and 1 if it is greedy or given."""
    support: list[Tensor] | None = None
    """Under top-k or top-p, the ids that each token was drawn from. Log-probs normalise over these."""
    text: str = ""
    reward: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    failed: tuple[str, ...] = ()
    """The rewards that failed on it. It then has the worst score yet."""
    extras: dict[str, object] = field(default_factory=dict)
    episode: Episode | None = None
    """If there is one, `text` is only its last turn."""

    @property
    def scored(self) -> list[int]:
        """The places in `ids` of the trainable tokens."""
        places = range(len(self.ids))
        return list(places if self.trainable is None else compress(places, self.trainable))

    @property
    def own_ids(self) -> list[int]:
        return self.ids if self.trainable is None else list(compress(self.ids, self.trainable))

    def __len__(self) -> int:
        return len(self.ids) if self.trainable is None else sum(self.trainable)

    def __getitem__(self, name: str) -> Tensor:
        values = self.columns[name]
        return values if isinstance(values, Tensor) else torch.full((len(self),), float(values), device="cpu")

    def __setitem__(self, name: str, values: Tensor | float) -> None:
        self.columns[name] = values

    def __getstate__(self) -> dict[str, Any]:
        """Between processes the supports travel as one tensor. Each alone would take its whole step along."""
        packed = self.support and (torch.cat(self.support), [len(each) for each in self.support])
        return vars(self) | {"support": packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state["support"]
        vars(self).update(state, support=packed and list(packed[0].split(packed[1])))


@dataclass(eq=False)
class Group:
    """One prompt, of at least one token, and its completions: one for SFT, two for a pair, N for RL."""

    prompt: list[int]
    completions: list[Completion] = field(default_factory=list)
    row: Row | None = None
    serial: int = 0
    """How many rows were drawn before this one. Sampling noise derives from it."""
    split: str = "train"
    """Or the evaluation set that it is from, as `eval` or `eval_NAME`."""
    has_gradient: bool = True
    """A group whose gradient is exactly zero is counted but not computed."""

    def keeping(self, completions: list[Completion]) -> "Group":
        return replace(self, completions=completions)


def completions_of(groups: list[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


def summed_entropy(completions: list[Completion]) -> float:
    """Over their tokens, as the sampler measured it."""
    return sum(float(each["entropy"].sum()) for each in completions)


def all_equal(rewards: Sequence[float]) -> bool:
    """Equal up to float32 rounding, which dividing by the spread would blow up into a signal."""
    return math.isclose(min(rewards, default=0), max(rewards, default=0), rel_tol=2.5e-7, abs_tol=1e-9)


def rewards_of(groups: list[Group]) -> list[float]:
    return [each.reward for each in completions_of(groups) if each.reward is not None]


class Batch:
    """Groups that go through the model together. Per-token tensors are flat: one entry a trainable token.

    `batch["name"]` reads that column of every completion, and assigning to it stores one.
    """

    def __init__(self, groups: list[Group], device: torch.device, token_budget: float = math.inf) -> None:
        self.groups = groups
        self.device = device
        self.token_budget = token_budget
        """A pass over more tokens than this computes some layers twice, to keep less."""
        self.replayed: Tensor | None = None
        """Which tokens the policy's pass took over from the sampler's, if it could take any."""
        self.completions = completions_of(groups)
        self._sizes = [len(completion) for completion in self.completions]
        self.lengths = self.tensor(self._sizes)
        self.targets = self.tensor([token for each in self.completions for token in each.own_ids])

    def tensor(self, values: list[int] | list[float]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def __contains__(self, name: str) -> bool:
        return all(name in completion.columns for completion in self.completions)

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat([completion[name] for completion in self.completions]).to(self.device)

    def __setitem__(self, name: str, values: Tensor) -> None:
        for completion, part in zip(self.completions, values.detach().cpu().split(self._sizes), strict=True):
            completion[name] = part

    def sum(self, per_token: Tensor) -> Tensor:
        """One sum for each completion."""
        return torch.stack([part.sum() for part in per_token.contiguous().split(self._sizes)])

    def mean(self, per_token: Tensor) -> Tensor:
        """One mean for each completion."""
        return self.sum(per_token) / self.lengths

    def by_group(self, values: Tensor) -> Tensor:
        """One sum for each group, of values for each token, each completion or each group."""
        if len(values) == len(self.groups):
            return values
        per_completion = values if len(values) == len(self.completions) else self.sum(values)
        sizes = [len(group.completions) for group in self.groups]
        return torch.stack([part.sum() for part in per_completion.split(sizes)])

    def per_completion(self, name: str) -> Tensor:
        """A column that holds one number for each completion."""
        return self.tensor([float(completion.columns[name]) for completion in self.completions])

    def pick(self, over_vocabulary: Tensor, tokens: slice) -> Tensor:
        """From one row for each of these tokens, the entry of the token itself."""
        return over_vocabulary.gather(1, self.targets[tokens, None])[:, 0]

    def spread(self, per_completion: Tensor) -> Tensor:
        """Give every token its completion's value."""
        return per_completion.repeat_interleave(self.lengths, output_size=len(self.targets))

    @cached_property
    def originals(self) -> list[int]:
        """For each trainable token, the first that has the same id after the same ids in its group."""
        originals: list[int] = []
        for group in self.groups:
            nodes, firsts = dict[tuple[int, int], int](), dict[int, int]()
            for completion in group.completions:
                node = -1
                path = [node := nodes.setdefault((node, token), len(nodes)) for token in completion.ids]
                for place in completion.scored:
                    originals.append(firsts.setdefault(path[place], len(originals)))
        return originals

    @property
    def temperature(self) -> float:
        temperature, *others = {completion.temperature for completion in self.completions}
        if others:
            raise BurnishError("These completions were sampled at several temperatures. Give logps one.")
        return temperature

    @property
    def support(self) -> list[Tensor] | None:
        supports = [completion.support for completion in self.completions]
        return None if None in supports else [ids for support in supports for ids in support or ()]
