"""DPO (Rafailov et al., 2023), with the losses of IPO, SLiC's hinge, SimPO and ORPO."""

import zlib
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from burnish.config.offline import DPO
from burnish.groups import Batch, Group
from burnish.methods.base.pairs import SIDES, PairMethod
from burnish.model.kernel import token_logps
from burnish.model.language_model import LanguageModel
from burnish.training.method import Needs

REFERENCE_FREE = ("simpo", "orpo")


class DPOMethod(PairMethod[DPO]):
    balances_experts: ClassVar[bool] = True
    default_lr: ClassVar[float] = 1e-5
    lr_falls_by: ClassVar[float] = 0.54

    @property
    def needs(self) -> Needs:
        return replace(super().needs, reference=self.settings.loss not in REFERENCE_FREE)

    def collect(self, groups: list[Group]) -> list[Group]:
        chosen_tokens = sum(len(group.completions[0]) for group in groups)
        for group in groups:
            # The SFT term is a mean over chosen tokens, inside a loss that is a mean over pairs.
            chosen, rejected = group.completions
            chosen["sft_share"], rejected["sft_share"] = len(groups) / chosen_tokens, 0.0
        if self.reference and groups:
            self.add_reference_logps(groups, self.reference)
        return groups

    def loss(self, batch: Batch) -> Tensor:
        settings = self.settings
        token_logp, mean_logit = self.logps(batch)
        logp = batch.sum(token_logp)
        if self.reference:
            log_ratio = logp - batch.per_completion("reference_logp")
            reward = settings.beta * log_ratio
        else:
            log_ratio = logp
            reward = settings.beta * logp / batch.lengths
        margin = self.compare(batch, reward)
        per_token = log_ratio / batch.lengths

        if settings.loss == "ipo":
            loss = (per_token[0::2] - per_token[1::2] - 1 / (2 * settings.beta)).square()
        elif settings.loss == "hinge":
            loss = (1 - margin).relu()
        elif settings.loss == "orpo":
            # A certain answer has infinite odds.
            log_odds = per_token - (-per_token.clamp(max=-1e-7).expm1()).log()
            loss = -settings.beta * logsigmoid(log_odds[0::2] - log_odds[1::2])
        else:
            lead = margin - settings.simpo_gamma if settings.loss == "simpo" else margin
            wrong = settings.label_smoothing
            loss = -(1 - wrong) * logsigmoid(lead) - wrong * logsigmoid(-lead)

        self.record(batch, logp, mean_logit, reward, margin)
        return loss - settings.sft_coef * batch.by_group(batch["sft_share"] * token_logp)

    def add_reference_logps(self, groups: list[Group], reference: LanguageModel) -> None:
        """Computed when a row is first used, and kept for as long as the row comes to the same tokens."""

        def fill(batch: Batch) -> None:
            for each, logp in zip(batch.completions, batch.sum(reference.logps(batch)).tolist(), strict=True):
                each["reference_logp"] = logp

        key = f"reference_logps/{groups[0].split}"
        places = {group: (group.row.index, _checksum(group)) for group in groups if group.row}
        # One line a row: the checksum, then each side's log-prob. A run can be resumed on changed data.
        known = self.memory.get(key, torch.empty(0, 3, dtype=torch.float64, device="cpu"))
        if (missing := max(places.values())[0] + 1 - len(known)) > 0:
            known = self.memory[key] = pad(known, (0, 0, 0, missing), value=-1)
        new = [group for group, (row, checksum) in places.items() if known[row, 0] != checksum]
        self.annotate(new, fill, "reference")
        for group in new:
            row, checksum = places[group]
            logps = [each.columns["reference_logp"] for each in group.completions]
            known[row] = known.new_tensor([checksum, *logps])
        for group, (row, _) in places.items():
            for each, logp in zip(group.completions, known[row, 1:].tolist(), strict=True):
                each["reference_logp"] = logp

    def logps(self, batch: Batch) -> tuple[Tensor, ...]:
        """Each token's log-probability, and the mean of its logits."""

        def logp_and_mean(logits: Tensor, tokens: slice) -> Tensor:
            # As the reference computes them, so that an untrained policy ties exactly and not by rounding.
            return torch.stack([token_logps(logits, batch.targets[tokens]), logits.detach().mean(-1)], 1)

        return self.policy.reduce(batch, logp_and_mean).unbind(1)

    def record(self, batch: Batch, logp: Tensor, mean_logit: Tensor, reward: Tensor, margin: Tensor) -> None:
        logits = batch.sum(mean_logit.detach())
        for start, side in enumerate(SIDES):
            self.metrics.mean(f"logps/{side}", logp[start::2])
            self.metrics.mean(f"rewards/{side}", reward[start::2])
            self.metrics.ratio(
                f"logits/{side}", float(logits[start::2].sum()), int(batch.lengths[start::2].sum())
            )
        self.metrics.mean("rewards/margins", margin)
        self.metrics.mean("rewards/accuracies", margin > 0)


def _checksum(group: Group) -> int:
    sides = [(each.ids, each.trainable) for each in group.completions]
    return zlib.crc32(repr((group.prompt, sides)).encode())
