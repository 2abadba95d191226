"""Writes a checkpoint as a model that needs nothing of burnish or of peft."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, GenerationConfig

from burnish.config.target import Target
from burnish.data import Renderer
from burnish.inference.card import model_card
from burnish.model import adapters, hub, locating
from burnish.model.family import declared_end_ids
from burnish.model.published import AutoModelForText, Extras
from burnish.runlog.files import appearing, explained_writing


def write_model(target: Target, out: Path, trust_remote_code: bool, caution: str) -> None:
    tokenizer = hub.load_tokenizer(target.model, trust_remote_code=trust_remote_code)
    auto_class = AutoModelForSequenceClassification if target.method == "reward-model" else AutoModelForText
    model = adapters.load_merged(
        auto_class, target.model, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    if model.can_generate():
        model.generation_config = _as_in_training(model, Renderer(tokenizer).end_ids)
    extras = Extras.of(model, hub.base_of(target.model))
    with explained_writing(out), locating.quiet():
        out.parent.mkdir(parents=True, exist_ok=True)
        with appearing(out) as draft:
            model.save_pretrained(draft)
            extras.add_to(draft)
            tokenizer.save_pretrained(draft)
            card = model_card(target, out.name, has_template=bool(tokenizer.chat_template), caution=caution)
            (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")


def _as_in_training(model: Any, end_ids: frozenset[int]) -> Any:
    """Only the special tokens are inherited: the model was trained and scored with no penalty or filter.

    A base model that was taught to chat would run on past the end of its turn without `end_ids`.
    """
    inherited = model.generation_config
    pad = inherited.pad_token_id
    return GenerationConfig(
        bos_token_id=inherited.bos_token_id,
        eos_token_id=list(dict.fromkeys([*declared_end_ids(model), *sorted(end_ids)])) or None,
        # transformers loads a negative one, and refuses to save it.
        pad_token_id=pad if pad is not None and pad >= 0 else None,
    )
