"""Writes a checkpoint as a model that needs nothing of burnish or of peft."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from burnish.config.target import Target
from burnish.data import Renderer
from burnish.inference.card import model_card
from burnish.model import adapters, hub
from burnish.runlog.files import appearing, explained_writing
from burnish.training.models import make_generation_config_savable


def write_model(target: Target, out: Path, trust_remote_code: bool) -> None:
    tokenizer = hub.load_tokenizer(target.model, trust_remote_code=trust_remote_code)
    auto_class = (
        AutoModelForSequenceClassification if target.method == "reward-model" else AutoModelForCausalLM
    )
    model = adapters.load_merged(
        auto_class, target.model, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    if model.can_generate():
        _stop_as_in_training(model.generation_config, Renderer(tokenizer).end_ids)
        make_generation_config_savable(model.generation_config)
    with explained_writing(out), hub.quiet():
        out.parent.mkdir(parents=True, exist_ok=True)
        with appearing(out) as draft:
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            card = model_card(target, out.name, has_template=bool(tokenizer.chat_template))
            (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")


def _stop_as_in_training(config: Any, end_ids: frozenset[int]) -> None:
    """A base model that was taught to chat would otherwise run on past the end of its turn."""
    own = [] if config.eos_token_id is None else config.eos_token_id
    own = [own] if isinstance(own, int) else own
    if missing := sorted(end_ids - set(own)):
        config.eos_token_id = [*own, *missing]
