"""Supervised fine-tuning: the likelihood of the assistant's tokens."""

from typing import ClassVar

import torch
from torch import Tensor

from burnish.config.offline import SFT
from burnish.groups import Batch
from burnish.methods.base.offline import OfflineMethod
from burnish.model.kernel import token_logps


class SFTMethod(OfflineMethod[SFT]):
    balances_experts: ClassVar[bool] = True
    default_lr: ClassVar[float] = 3e-4
    lr_falls_by: ClassVar[float] = 0.68
    shown: ClassVar[dict[str, str]] = {"loss": "loss", "token accuracy": "mean_token_accuracy"}

    def loss(self, batch: Batch) -> Tensor:
        def logp_and_hit(logits: Tensor, tokens: slice) -> Tensor:
            hit = batch.pick(logits, tokens) == logits.detach().amax(-1)
            return torch.stack([token_logps(logits, batch.targets[tokens]), hit], 1)

        logp, hit = self.policy.reduce(batch, logp_and_hit).unbind(1)
        self.metrics.mean("mean_token_accuracy", hit)
        return -logp
