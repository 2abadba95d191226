"""Has the policy answer prompts, and rewards grade the answers: for training, or only for evaluation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish import launcher
from burnish.config.online import OnlineSettings
from burnish.data import Row
from burnish.distributed import processes
from burnish.environments.director import Played
from burnish.groups import Completion, Group, all_equal, completions_of, rewards_of, summed_entropy
from burnish.rewards import Rewards, Sample, Scores
from burnish.rollout import Request, Sampling
from burnish.runlog.estimate import RowScore
from burnish.runlog.metrics import OUR_KEYS, Metrics
from burnish.runlog.samples import record_episodes, record_length_correlation, record_repetition
from burnish.runtime.inputs import UnusableRow
from burnish.runtime.runtime import Runtime

TRAINING_NOISE, EVALUATION_NOISE, MINIBATCH_NOISE = range(3)
_WORST = "worst_reward/"


class Sampler:
    def __init__(self, runtime: Runtime[Any]) -> None:
        self.runtime, self._rewards = runtime, runtime.rewards

    @property
    def goals(self) -> dict[str, bool]:
        """The measures that the rewards give, and whether higher is better."""
        if not self._rewards:
            return {}
        parts = {f"rewards/{name}/mean": weight >= 0 for name, weight in self._rewards.weights.items()}
        return {"reward": True} | parts

    def encode(self, row: Row) -> Group:
        """The row's prompt, which awaits its answers."""
        director, context = self.runtime.director, self.runtime.context
        prompt = self.runtime.renderer.prompt_ids(director.asked(row) if director else row)
        if len(prompt) >= context:
            raise UnusableRow(f"has a prompt of {len(prompt)} tokens, and the model's context is {context}")
        return Group(prompt, row=row)

    def sampling(self, temperature: float) -> Sampling:
        given = self.runtime.settings
        if not isinstance(given, OnlineSettings):
            return Sampling(given.max_new_tokens, temperature)
        return Sampling(given.max_new_tokens, temperature, given.top_k or None, given.top_p, given.stop)

    def sample(self, groups: list[Group], samples: int, temperature: float, noise: int) -> None:
        runtime, seed, sampling = self.runtime, self.runtime.settings.seed, self.sampling(temperature)

        def generate(share: list[Group]) -> list[Played]:
            requests = [Request(each.prompt, samples, (seed, noise, each.serial)) for each in share]
            # A sharded model samples from a copy that is gathered anew.
            to_train = noise == TRAINING_NOISE and not runtime.settings.shard
            if director := runtime.director:
                # Each episode may hold a process, so an evaluation has no more at once than a step has.
                most = runtime.settings.batch_size * getattr(runtime.settings, "group_size", 8)
                rows, size = [each.row for each in share if each.row], max(most // samples, 1)
                parts = (slice(start, start + size) for start in range(0, len(rows), size))
                play = partial(director.play, runtime.engine, sampling=sampling, to_train=to_train)
                return [played for part in parts for played in play(rows[part], requests[part])]
            sampled = runtime.engine.generate(requests, sampling, to_train=to_train)
            return [(each.prompt, completions) for each, completions in zip(share, sampled, strict=True)]

        with runtime.timer.phase("generate"):
            parts = runtime.share_out(groups, generate, tokens_to_come=samples * sampling.max_new_tokens)
        if runtime.rounds_alike:  # They were kept only so that the first step needs as much memory as any.
            runtime.forget_products()
        for share, sampled in parts:
            for group, (prompt, completions) in zip(share, sampled, strict=True):
                group.prompt, group.completions = prompt, completions
        _record_completions(runtime.metrics, completions_of(groups))
        if runtime.director:
            episodes = [each.episode for each in completions_of(groups) if each.episode]
            record_episodes(runtime.metrics, episodes, runtime.director.toolbox.has_tools)

    def score(self, groups: list[Group], memory: dict[str, Tensor]) -> Scores | None:
        """`memory` keeps each reward's worst score in training, which a failure then gets."""
        runtime, rewards = self.runtime, self._rewards
        if not rewards:
            return None
        key = (runtime.settings.seed, *((group.split, group.serial) for group in groups[:1]))
        places = {each: place for place, each in enumerate(completions_of(groups))}

        whole = rewards.see_whole_batches if launcher.count() > 1 else set()

        def scored(some: list[Group], names: set[str]) -> tuple[list[int], Scores]:
            samples = [
                self.as_sample(group, each, places[each]) for group in some for each in group.completions
            ]
            return [places[c] for c in completions_of(some)], rewards.score(
                samples, runtime.state, key, names
            )

        def score(share: list[Group]) -> list[tuple[list[int], Scores]]:
            unshared = [scored(groups, whole)] if whole and processes.is_first() else []
            return [scored(share, set(rewards.names) - whole), *unshared]

        with runtime.timer.phase("reward"):
            parts = runtime.share_out(groups, score)
        scores = Scores.joined([each for _, found in parts for each in found], rewards.weights)
        _make_failures_worst(scores, rewards, memory, any(group.split == "train" for group in groups))
        rewards.note_unused(scores)
        for completion, index in places.items():
            completion.reward, completion.failed = scores.total[index], scores.failed[index]
            completion.rewards = {name: values[index] for name, values in scores.by_name.items()}
            completion.extras = {name: values[index] for name, values in scores.extras.items()}
        _record_scores(runtime.metrics, groups, scores)
        return scores

    def as_sample(self, group: Group, completion: Completion, place: int | None = None) -> Sample:
        assert group.row
        if episode := completion.episode:
            begun = episode.starts_in_reasoning
        else:
            begun = self.runtime.renderer.starts_in_reasoning(group.prompt, group.row)
        return Sample(group.row.columns, completion.text, completion.own_ids, place, begun, episode)

    def reward_scores(self, groups: list[Group]) -> dict[str, list[RowScore]]:
        """Each group's part in every goal that rewards give. If all failed, nothing was measured."""
        if not self._rewards:
            return {}
        measured = not all(each.failed for each in completions_of(groups))

        def rows(name: str | None) -> list[RowScore]:
            values = ([each.rewards[name] if name else each.reward for each in g.completions] for g in groups)
            scored = ([value for value in row if measured and value is not None] for row in values)
            return [(sum(row), len(row)) for row in scored]

        return {"reward": rows(None)} | {f"rewards/{name}/mean": rows(name) for name in self._rewards.names}


def sample_row(group: Group, completion: Completion, prompt: Any) -> dict[str, Any]:
    """What every row of samples.jsonl starts with. A score that stands in for a failure is left out."""
    assert group.row
    row = {
        "row": group.row.index,
        "prompt": prompt,
        "completion": completion.text,
        "length": len(completion),
        "truncated": completion.truncated,
    }
    if episode := completion.episode:
        row |= {"prompt": episode.prompt, "messages": episode.messages, "ended": episode.ended}
    if completion.failed:
        rewards = completion.rewards | dict.fromkeys(completion.failed)
        return row | {"reward": None, "rewards": rewards, "failed": list(completion.failed)}
    return row | {"reward": completion.reward, "rewards": completion.rewards} if completion.rewards else row


def _make_failures_worst(scores: Scores, rewards: Rewards, memory: dict[str, Tensor], remember: bool) -> None:
    """Left out, a sample would escape its score, and the policy would learn to make the reward fail."""
    known = {key.removeprefix(_WORST): float(v) for key, v in memory.items() if key.startswith(_WORST)}
    for name, value in scores.fill_failures(rewards.weights, known).items():
        if value and remember:
            memory[f"{_WORST}{name}"] = torch.tensor(value, dtype=torch.float64, device="cpu")


def _record_completions(metrics: Metrics, completions: list[Completion]) -> None:
    lengths = [len(each) for each in completions]
    terminated = [len(each) for each in completions if not each.truncated]
    for kind in ("min", "mean", "max"):
        getattr(metrics, kind)(f"completions/{kind}_length", lengths)
        getattr(metrics, kind)(f"completions/{kind}_terminated_length", terminated)
        metrics.otherwise(f"completions/{kind}_terminated_length", 0.0)
    metrics.mean("completions/clipped_ratio", [each.truncated for each in completions])
    record_repetition(metrics, (each.own_ids for each in completions))
    metrics.ratio("entropy", summed_entropy(completions), sum(lengths))


def _record_scores(metrics: Metrics, groups: list[Group], scores: Scores) -> None:
    metrics.mean("reward", scores.total)
    metrics.std("reward_std", scores.total)
    metrics.mean("frac_reward_zero_std", [all_equal(rewards_of([group])) for group in groups])
    record_length_correlation(metrics, ([(len(c), c.reward) for c in g.completions] for g in groups))
    metrics.sum("reward_failures", scores.failures)
    for name, values in scores.by_name.items():
        metrics.mean(f"rewards/{name}/mean", values)
        metrics.std(f"rewards/{name}/std", values)
    for name, logged in scores.metrics.items():
        metrics.mean(f"logged/{name}" if OUR_KEYS.fullmatch(name) else name, logged)
