"""A Bradley-Terry reward model: the chosen side wins with probability sigmoid(its score - the other's)."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.config.offline import RewardModel
from burnish.data import Row
from burnish.data.chat.targets import Marked, exchange_ids, shared_length
from burnish.data.messages import Prompt
from burnish.errors import InputError
from burnish.groups import Batch, Group
from burnish.methods.base.pairs import PairMethod, is_plain_text
from burnish.model import hub
from burnish.runtime.models import Models


class RewardModelMethod(PairMethod[RewardModel]):
    default_lr: ClassVar[float] = 5e-5
    lr_falls_by: ClassVar[float] = 0.54

    @property
    def max_length(self) -> int:
        # RoBERTa and its kin have more positions than they read tokens, and only the tokenizer says so.
        return min(super().max_length, int(self.runtime.renderer.tokenizer.model_max_length))

    @classmethod
    def load_config(cls, name: str, trust_remote_code: bool) -> Any:
        return hub.require_one_output(name, hub.load_config(name, trust_remote_code=trust_remote_code))

    def load(self, models: Models) -> None:
        self.scorer = self.runtime.model = models.scorer(self.settings.model)
        tokenizer = self.runtime.renderer.tokenizer
        # The saved classifier finds a text's last token by this id, which `mark` keeps off the end.
        self.scorer.backbone.config.pad_token_id = tokenizer.pad_token_id
        if self.settings.raw_prompts:
            # Whoever loads the model would put its template around texts that were trained without it.
            tokenizer.chat_template = None

    def mark(self, prompt: Prompt, reply: Prompt, row: Row) -> Marked:
        renderer = self.runtime.renderer
        if self.settings.raw_prompts and not (isinstance(prompt, str) and isinstance(reply, str)):
            raise InputError(
                f"{row.where} holds messages, which need the chat template, and with --raw-prompts the "
                "reward model is saved without one. Drop --raw-prompts."
            )
        if is_plain_text(row):
            ids, asked = (
                renderer.text_ids(renderer.checked_text(f"{prompt}{reply}", row)),
                renderer.text_ids(str(prompt)),
            )
        else:
            ids, asked = (
                exchange_ids(renderer, prompt, reply, row),
                renderer.prompt_as_ids(prompt, row),
            )
        while len(ids) > 1 and ids[-1] == renderer.tokenizer.pad_token_id:
            ids.pop()
        start = shared_length(asked, ids[:-1])
        return Marked(ids, [place >= start for place in range(len(ids))])

    def loss(self, batch: Batch) -> Tensor:
        scores = self.scorer.scores(batch)
        margin = self.compare(batch, scores)
        self.metrics.mean("margin", margin)
        for kind in ("min", "mean", "max"):
            getattr(self.metrics, kind)(f"{kind}_reward", scores)
        return -logsigmoid(margin) + self.settings.center_coef * (scores[0::2] + scores[1::2]).square()

    def samples(self, groups: list[Group]) -> Iterator[dict[str, Any]]:
        return self.given_samples([group for group in groups if group.split != "train"] or groups[:1])
