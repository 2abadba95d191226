"""Loads the models that a method asks for, and saves those that it trains."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from burnish.config.settings import Settings
from burnish.model.hub import load_weights, quiet
from burnish.model.language_model import LanguageModel


class Models:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.device = torch.device(settings.device)
        self._compute_dtype: torch.dtype = getattr(torch, settings.dtype)
        self._trained: dict[str, Any] = {}
        """By their folder within a checkpoint; the model that the user wants is at its top."""

    def policy(self) -> LanguageModel:
        """The model that is trained. Its weights are float32, so that no small update is rounded away."""
        module = self._trained[""] = self._load(self._settings.model)
        _make_generation_config_savable(module.generation_config)
        return LanguageModel(module, self._compute_dtype)

    def reference(self) -> LanguageModel:
        """The policy as it was before the first step."""
        return LanguageModel(self._load(self._settings.model).requires_grad_(False), self._compute_dtype)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{folder}/{name}".lstrip("/"): parameter
            for folder, module in self._trained.items()
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }

    def save(self, folder: Path) -> None:
        with quiet():
            for name, module in self._trained.items():
                module.save_pretrained(folder / name)

    def _load(self, name: str) -> Any:
        trusted = self._settings.trust_remote_code
        return load_weights(AutoModelForCausalLM, name, dtype=torch.float32, trust_remote_code=trusted).to(
            self.device
        )


def _make_generation_config_savable(config: Any) -> None:
    """transformers loads a temperature without `do_sample`, and then refuses to save the model."""
    try:
        config.validate(strict=True)
    except ValueError:
        config.do_sample = True
