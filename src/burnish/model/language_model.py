"""A causal language model as training sees it: groups in, log-probabilities out."""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.groups import Batch
from burnish.model.backbone import Backbone, agree
from burnish.model.head import Head, log_distribution
from burnish.model.kernel import accelerate


class LanguageModel:
    """Wraps a transformers causal LM. It stays in evaluation mode, so dropout is never on."""

    def __init__(self, module: Any, compute_dtype: torch.dtype = torch.float32) -> None:
        self.module = module.eval()
        accelerate(module)
        self.backbone = Backbone(module.base_model, compute_dtype)
        self.head = Head(module.get_output_embeddings(), self.backbone.config)
        if self._head_is_separable():
            self.backbone.admit()
        else:
            self.backbone, self.head = Backbone(module, compute_dtype), Head(None)
            self.backbone.say_padded("its head is more than a linear layer")

    def logps(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """The log-probability of each trainable token, under the distribution that it was sampled from."""
        support = batch.support

        def of_targets(logits: Tensor, tokens: slice) -> Tensor:
            distribution = log_distribution(logits, temperature, support and support[tokens])
            return distribution.gather(1, batch.targets[tokens, None])[:, 0]

        states = self.backbone.states(batch)
        with self.backbone.autocast():
            return self.head.reduce(states, of_targets)

    @torch.no_grad()
    def _head_is_separable(self) -> bool:
        if not isinstance(self.head.projection, nn.Linear) or self.module.base_model is self.module:
            return False
        self.backbone.use_attention()
        ids = torch.tensor([[5, 6, 7]], device=self.backbone.device)
        states = self.backbone.body(input_ids=ids, use_cache=False)[0][0]
        if states.shape[-1] != self.head.projection.in_features:
            return False
        logits, expected = self.head.logits(states), self.module(input_ids=ids, use_cache=False).logits[0]
        return logits.shape == expected.shape and agree(logits, expected.to(states.dtype))
