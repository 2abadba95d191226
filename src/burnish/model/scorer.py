"""A sequence classifier with one output, as a reward model or a critic."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.groups import Batch, Completion
from burnish.model.backbone import Backbone
from burnish.model.family import is_causal
from burnish.model.kernel import accelerate


class Scorer:
    def __init__(self, module: Any, compute_dtype: torch.dtype = torch.float32) -> None:
        self.module = module.eval()
        accelerate(module)
        self.backbone = Backbone(module.base_model, compute_dtype)
        self.scores_tokens = is_causal(module.config) and hasattr(module, "score")
        if self.scores_tokens:
            self.backbone.admit()
        else:
            self.backbone.say_padded("it reads a whole text at once")

    def values(self, batch: Batch) -> Tensor:
        """The score of the text before each trainable token."""
        return self.module.score(self.backbone.states(batch).float())[:, 0]

    def scores(self, batch: Batch) -> Tensor:
        """The score of each prompt and completion, as the transformers classifier gives it."""
        if not self.scores_tokens:
            return self._padded_scores(batch)
        # The state at a text's last token is the one that would predict a further token.
        extended = [
            group.keeping([Completion([*c.ids, 0], [False] * len(c.ids) + [True]) for c in group.completions])
            for group in batch.groups
        ]
        return self.values(Batch(extended, batch.device, batch.token_budget + len(batch.completions)))

    def _padded_scores(self, batch: Batch) -> Tensor:
        rows = [batch.tensor(group.prompt + each.ids) for group in batch.groups for each in group.completions]
        ids = pad_sequence(rows, batch_first=True, padding_value=self.backbone.config.pad_token_id or 0)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        with self.backbone.autocast():
            return self.module(input_ids=ids, attention_mask=mask).logits[:, 0].float()
