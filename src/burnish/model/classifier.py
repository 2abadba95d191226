"""A loaded sequence classifier whose outputs do not depend on what else is in the batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from burnish.errors import InputError
from burnish.model import adapters, frozen, vocabulary
from burnish.model.kernel import accelerate, int16

_TOKENS_PER_BATCH = 2048
_MOST_PADDING = 0.1


class Network:
    def __init__(self, name: str, tokenizer: Any, *, trust_remote_code: bool) -> None:
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
        try:
            model = adapters.load_merged(AutoModelForSequenceClassification, name, **options)
        except InputError as error:
            if "lacks weights" not in str(error):
                raise
            raise InputError(f"{error} A reward model with no trained head would score at random.") from None
        vocabulary.require_rows(model, name, tokenizer)
        self._model = model.eval().requires_grad_(False)
        accelerate(self._model)
        self._device = "cpu"
        self._config = model.config.get_text_config()
        self._config.use_cache = False
        self._pad_id: int | None = getattr(self._config, "pad_token_id", None)
        if self._pad_id is not None and self._pad_id < 0:
            self._pad_id = None
        self._most_padding = _MOST_PADDING if self._ignores_padding(tokenizer) else 0.0

    def move(self, device: str, dtype: torch.dtype) -> None:
        """A decoder's layers compute in `dtype`. The head stays in float32, or close scores would tie."""
        if dtype != torch.float32 and hasattr(self._model, "score"):
            body = self._model.base_model
            frozen.narrow(body, dtype)
            body.forward = torch.autocast(torch.device(device).type, dtype)(body.forward)
        self._model.to(device)
        self._device = device

    @property
    def reserved_positions(self) -> int:
        """RoBERTa and its relatives start counting positions after the pad id."""
        embeddings = getattr(self._model.base_model, "embeddings", None)
        pad_id = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return 0 if pad_id is None else pad_id + 1

    def logits(self, sequences: Sequence[list[int]]) -> torch.Tensor:
        """[sequences, outputs]. A sequence that repeats, as is common in a group, is computed once."""
        distinct = sorted(dict.fromkeys(map(tuple, sequences)), key=len, reverse=True)
        with int16.multiplying(False):  # Its rounding would tell equal samples of two batches apart.
            outputs = torch.cat([self._forward(batch) for batch in self._batches(distinct)])
        place = {sequence: row for row, sequence in enumerate(distinct)}
        return outputs[[place[tuple(sequence)] for sequence in sequences]]

    def _batches(self, longest_first: Sequence[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
        batch: list[Sequence[int]] = []
        for sequence in longest_first:
            if batch:
                padded = (len(batch) + 1) * len(batch[0])
                padding = padded - sum(map(len, batch)) - len(sequence)
                if padded > _TOKENS_PER_BATCH or padding > self._most_padding * padded:
                    yield batch
                    batch = []
            batch.append(sequence)
        yield batch

    @torch.inference_mode()
    def _forward(self, batch: Sequence[Sequence[int]], extra_padding: int = 0) -> torch.Tensor:
        # A decoder's head reads the last token that is not the config's pad id, whatever the tokenizer
        # pads with. A model that has none reads the very last, so it borrows an id that ends no sequence.
        pad_id = self._pad_id
        if pad_id is None:
            endings = {sequence[-1] for sequence in batch}
            pad_id = next(token for token in itertools.count() if token not in endings)
        self._config.pad_token_id = pad_id

        width = max(map(len, batch)) + extra_padding
        ids = [[*sequence, *[pad_id] * (width - len(sequence))] for sequence in batch]
        mask = [[1] * len(sequence) + [0] * (width - len(sequence)) for sequence in batch]
        output = self._model(
            input_ids=torch.tensor(ids, device=self._device),
            attention_mask=torch.tensor(mask, device=self._device),
        )
        return output.logits.float().cpu()

    def _ignores_padding(self, tokenizer: Any) -> bool:
        probe = tokenizer("A short text.")["input_ids"]
        alone, padded = self._forward([probe]), self._forward([probe], extra_padding=3)
        return torch.allclose(alone, padded, rtol=1e-4, atol=1e-5)
