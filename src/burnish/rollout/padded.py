"""Sampling for models that the fast path does not take: their own cache, through transformers' loop."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from burnish.model.hub import quiet
from burnish.model.language_model import LanguageModel
from burnish.rollout.draft import Draft, Sampling
from burnish.rollout.sampler import extend_drafts

MAX_ROWS = 32


def generate_padded(model: LanguageModel, groups: list[list[Draft]], sampling: Sampling) -> None:
    # Only prompts of one length run together, since not every recurrent layer ignores padding on the left.
    by_length = defaultdict[int, list[Draft]](list)
    for group in groups:
        by_length[len(group[0].prompt)] += group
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

    ids = torch.tensor([draft.prompt for draft in drafts], device=device)
    with quiet():
        model.module.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=GenerationConfig(max_new_tokens=drafts[0].cap, do_sample=False, use_cache=True),
            logits_processor=LogitsProcessorList([force_our_draw]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
