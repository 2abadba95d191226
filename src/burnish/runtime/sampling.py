"""Has the policy answer prompts, and rewards grade the answers: for training, or only for evaluation."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from burnish.config.settings import Settings
from burnish.data import Table
from burnish.groups import Completion, Group, completions_of
from burnish.methods.sample_metrics import record_completions, record_scores
from burnish.rewards import Rewards, Sample, Scores
from burnish.rollout import Request, Sampling
from burnish.runlog.estimate import RowScore
from burnish.runtime.models import Models
from burnish.training.method import Method

S = TypeVar("S", bound=Settings)

TRAINING_NOISE, EVALUATION_NOISE, MINIBATCH_NOISE = range(3)
_WORST = "worst_reward/"


class GradedMethod(Method[S]):
    def use_rewards(self, settings: Any) -> None:
        """`settings` has the flags of rewards. Their goals come before any others."""
        if not settings.reward:
            return
        self.rewards = Rewards(
            settings.reward,
            settings.reward_weights or None,
            trust_remote_code=settings.trust_remote_code,
            workers=settings.reward_workers,
            timeout=settings.reward_timeout,
        )
        self.required_columns = self.rewards.required_columns
        self.companions["rewards"] = list(self.rewards.models.values())
        parts = {f"rewards/{name}/mean": weight >= 0 for name, weight in self.rewards.weights.items()}
        self.goals = {"reward": True} | parts | self.goals

    def read(self, tables: Iterable[Table]) -> None:
        if self.rewards:
            self.rewards.add_labels(row.columns["answer"] for table in tables for row in table)

    def load(self, models: Models) -> None:
        if self.rewards:
            self.rewards.start(self.settings.device, self.settings.dtype)
        super().load(models)

    def close(self) -> None:
        if self.rewards:
            self.rewards.close()

    def recorded_settings(self) -> dict[str, Any]:
        if not self.rewards:
            return {}
        named = zip(self.rewards.references, self.rewards.names, strict=True)
        return {"reward": [reference or f"<{name}>" for reference, name in named]}

    def sampling(self, temperature: float) -> Sampling:
        raise NotImplementedError

    def sample(self, groups: list[Group], samples: int, temperature: float, noise: int) -> None:
        settings, sampling = self.settings, self.sampling(temperature)

        def generate(share: list[Group]) -> list[list[Completion]]:
            requests = [Request(each.prompt, samples, (settings.seed, noise, each.serial)) for each in share]
            return self.engine.generate(requests, sampling)

        with self.timer.phase("generate"):
            for share, sampled in self.share_out(
                groups, generate, tokens_to_come=samples * sampling.max_new_tokens
            ):
                for group, completions in zip(share, sampled, strict=True):
                    group.completions = completions
        record_completions(self.metrics, completions_of(groups))

    def score(self, groups: list[Group]) -> Scores | None:
        if not (rewards := self.rewards):
            return None
        key = (self.settings.seed, *((group.split, group.serial) for group in groups[:1]))
        places = {each: place for place, each in enumerate(completions_of(groups))}

        def score(share: list[Group]) -> Scores:
            samples = []
            for group in share:
                assert group.row
                begun = self.renderer.starts_in_reasoning(group.prompt, group.row)
                samples += [
                    Sample(group.row.columns, c.text, c.ids, places[c], begun) for c in group.completions
                ]
            return rewards.score(samples, self.state, key)

        with self.timer.phase("reward"):
            parts = self.share_out(groups, score)
        scores = Scores.joined([([places[c] for c in completions_of(share)], part) for share, part in parts])
        self._make_failures_worst(scores, rewards, remember=any(group.split == "train" for group in groups))
        rewards.note_unused(scores)
        for completion, index in places.items():
            completion.reward, completion.failed = scores.total[index], scores.failed[index]
            completion.rewards = {name: values[index] for name, values in scores.by_name.items()}
            completion.extras = {name: values[index] for name, values in scores.extras.items()}
        record_scores(self.metrics, groups, scores)
        return scores

    def reward_scores(self, groups: list[Group]) -> dict[str, list[RowScore]]:
        """Each group's part in every goal that rewards give. If all failed, nothing was measured."""
        if not self.rewards:
            return {}
        measured = not all(each.failed for each in completions_of(groups))

        def rows(name: str | None) -> list[RowScore]:
            values = ([each.rewards[name] if name else each.reward for each in g.completions] for g in groups)
            scored = ([value for value in row if measured and value is not None] for row in values)
            return [(sum(row), len(row)) for row in scored]

        return {"reward": rows(None)} | {f"rewards/{name}/mean": rows(name) for name in self.rewards.names}

    def graded_sample(self, completion: Completion) -> dict[str, Any]:
        """What samples.jsonl says of the rewards. A score that stands in for a failure is left out."""
        if not self.rewards:
            return {}
        rewards = completion.rewards | dict.fromkeys(completion.failed)
        if completion.failed:
            return {"reward": None, "rewards": rewards, "failed": list(completion.failed)}
        return {"reward": completion.reward, "rewards": rewards}

    def _make_failures_worst(self, scores: Scores, rewards: Rewards, remember: bool) -> None:
        """Left out, a sample would escape its score, and the policy would learn to make the reward fail."""
        known = {
            key.removeprefix(_WORST): float(v) for key, v in self.memory.items() if key.startswith(_WORST)
        }
        for name, value in scores.fill_failures(rewards.weights, known).items():
            if value and remember:
                self.memory[f"{_WORST}{name}"] = torch.tensor(value, dtype=torch.float64, device="cpu")
