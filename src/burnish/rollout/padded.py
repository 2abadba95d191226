"""Sampling for models that the fast path does not take: their own cache, through transformers' loop."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from burnish.model.language_model import LanguageModel
from burnish.model.locating import quiet
from burnish.rollout.draft import Draft, Sampling
from burnish.rollout.sampler import extend_drafts

MAX_ROWS = 32


class PaddedRollout:
    """As `Rollout`, but a step is a whole turn of every draft that can run, and keeps no cache."""

    def __init__(
        self, model: LanguageModel, drafts: list[list[Draft]], sampling: Sampling, pausing: bool
    ) -> None:
        self.drafts = drafts
        self._model, self._sampling, self._pausing = model, sampling, pausing
        self._running = [draft for group in drafts for draft in group]
        self._paused: set[Draft] = set()

    @property
    def finished(self) -> bool:
        return not (self._running or self._paused)

    @property
    def can_step(self) -> bool:
        return bool(self._running)

    def step(self) -> list[Draft]:
        drafts, self._running = self._running, []
        _take_turns(self._model, drafts, self._sampling)
        paused = [draft for draft in drafts if self._pausing and draft.ended]
        self._paused.update(paused)
        return paused

    def resume(self, draft: Draft, ids: Sequence[int]) -> None:
        self._paused.remove(draft)
        draft.take(ids)
        if not draft.done:
            self._running.append(draft)

    def finish(self, draft: Draft) -> None:
        self._paused.remove(draft)


def _take_turns(model: LanguageModel, running: list[Draft], sampling: Sampling) -> None:
    # Only texts of one length run together, since not every recurrent layer ignores padding on the left.
    by_length = defaultdict[int, list[Draft]](list)
    for draft in running:
        by_length[len(draft.before_turn)].append(draft)
    model.backbone.use_attention()
    # transformers fills whatever a call leaves unset from the checkpoint's generation config.
    checkpoints_own, model.module.generation_config = model.module.generation_config, GenerationConfig()
    try:
        for drafts in by_length.values():
            for start in range(0, len(drafts), MAX_ROWS):
                _generate(model, drafts[start : start + MAX_ROWS], sampling)
    finally:
        model.module.generation_config = checkpoints_own


def _generate(model: LanguageModel, drafts: list[Draft], sampling: Sampling) -> None:
    device = model.backbone.device

    def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
        running = [row for row, draft in enumerate(drafts) if not draft.done]
        extend_drafts([drafts[row] for row in running], logits[running, : model.head.width].float(), sampling)
        drawn = torch.tensor([[draft.last_id] for draft in drafts], device=device)
        return torch.zeros_like(logits).scatter_(1, drawn, 1.0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return torch.tensor([draft.done for draft in drafts], device=device)

    ids = torch.tensor([draft.before_turn for draft in drafts], device=device)
    longest = max(draft.cap - len(draft.ids) for draft in drafts)
    with quiet():
        model.module.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=GenerationConfig(max_new_tokens=longest, do_sample=False, use_cache=True),
            logits_processor=LogitsProcessorList([force_our_draw]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
