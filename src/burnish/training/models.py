"""Loads the models that a method asks for, and saves those that it trains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_model, save_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from burnish.config.settings import Settings
from burnish.model import adapters, hub
from burnish.model.device import return_freed_memory
from burnish.model.kernel import compact
from burnish.model.language_model import LanguageModel
from burnish.model.scorer import Scorer

M = TypeVar("M", bound=nn.Module)

MAIN = ""
RESUME = "resume"
"""A checkpoint's folder for what only training needs, where no loader of the model will come across it."""
ADAPTER = "adapter"


@dataclass
class Part:
    module: Any
    lr: float


class Models:
    """Trained weights are float32, so that no small update is rounded away."""

    def __init__(self, settings: Settings, checkpoint: Path | None = None) -> None:
        """Trained parts start from `checkpoint`, if there is one. Frozen ones never do."""
        self._settings = settings
        self._checkpoint = checkpoint
        self.device = torch.device(settings.device)
        self._compute_dtype: torch.dtype = getattr(torch, settings.dtype)
        self._token_budget = settings.token_budget or torch.inf
        self._options = {"dtype": torch.float32, "trust_remote_code": settings.trust_remote_code}
        self._parts: dict[str, Part] = {}

    def policy(self) -> LanguageModel:
        name, saved = self._settings.model, self._saved(MAIN)
        adapter = hub.load_adapter_config(name) if self._settings.lora_rank else None
        base = adapter["base_model_name_or_path"] if adapter else name
        module = self._train(AutoModelForCausalLM, base, MAIN, saved or (name if adapter else None))
        _make_generation_config_savable(module.generation_config)
        self._policy = LanguageModel(module, self._compute_dtype, self._token_budget)
        return self._policy

    def reference(self) -> LanguageModel:
        """The policy as it was before the first step. Under LoRA it shares the policy's weights."""
        name = self._settings.model
        if not self._settings.lora_rank:
            return self.frozen(name)
        start = name if hub.load_adapter_config(name) else None
        return self._policy.within(adapters.starting_point(self._parts[MAIN].module, start))

    def frozen(self, name: str) -> LanguageModel:
        module = adapters.load_merged(AutoModelForCausalLM, name, **self._options)
        model = LanguageModel(module.requires_grad_(False).to(self.device), self._compute_dtype)
        compact(module)
        return_freed_memory()
        return model

    def scorer(self, name: str, part: str = MAIN, lr: float | None = None) -> Scorer:
        """A trained model with one output. A model that has no such head gets a new one."""
        saved = self._saved(part)
        if saved and part == MAIN and self._settings.lora_rank:
            saved = str(Path(saved) / ADAPTER)
        module = self._train(AutoModelForSequenceClassification, name, part, saved, lr, **_SCORER)
        return Scorer(module, self._compute_dtype, self._token_budget)

    def module(self, part: str, module: M, lr: float | None = None) -> M:
        """Train a module of the method's own beside the model."""
        if saved := self._saved(part):
            load_model(module, f"{saved}.safetensors")
        self._add(part, module, lr)
        return module

    def parameters(self) -> dict[str, tuple[nn.Parameter, float]]:
        """Each trained parameter, with its peak learning rate."""
        return {
            f"{part}/{name}".lstrip("/"): (parameter, each.lr)
            for part, each in self._parts.items()
            for name, parameter in each.module.named_parameters()
            if parameter.requires_grad
        }

    def save(self, folder: Path) -> None:
        """The model that the user wants."""
        module = self._parts[MAIN].module
        if not self._settings.lora_rank or module.can_generate():
            _save(module, folder)
            return
        # transformers cannot tell a classifier's outputs from an adapter, so it gets the merged model too.
        _save(module, folder / ADAPTER)
        with torch.random.fork_rng([]):
            options = self._options | _SCORER
            whole = adapters.load_merged(AutoModelForSequenceClassification, str(folder / ADAPTER), **options)
        whole.config.get_text_config().pad_token_id = module.config.get_text_config().pad_token_id
        _save(whole, folder)

    def save_others(self, checkpoint: Path) -> None:
        for part, each in self._parts.items():
            if part != MAIN:
                _save(each.module, checkpoint / RESUME / part)

    def _saved(self, part: str) -> str | None:
        if self._checkpoint is None:
            return None
        return str(self._checkpoint if part == MAIN else self._checkpoint / RESUME / part)

    def _train(
        self,
        auto_class: Any,
        name: str,
        part: str,
        start: str | None,
        lr: float | None = None,
        **options: Any,
    ) -> Any:
        """Load `name` for training, with its trained weights from `start` if that is given."""
        settings, options = self._settings, self._options | options
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)
            if not settings.lora_rank:
                module = trained = adapters.load_merged(auto_class, start or name, **options)
                module.requires_grad_(True)
            else:
                module = adapters.load_merged(auto_class, name, **options)
                shape = (settings.lora_rank, settings.lora_alpha, settings.lora_target)
                trained = (
                    adapters.load_adapter(module, start, trainable=True)
                    if start
                    else adapters.add_adapter(module, *shape, base=name)
                )
        self._add(part, trained, lr)
        return module

    def _add(self, part: str, module: nn.Module, lr: float | None) -> None:
        assert self._settings.lr is not None
        self._parts[part] = Part(module.to(self.device), self._settings.lr if lr is None else lr)


_SCORER = {"new_head": True, "num_labels": 1}


def _save(module: Any, path: Path) -> None:
    with hub.quiet():
        if isinstance(module, PreTrainedModel):
            module.save_pretrained(path)
        elif hasattr(module, "peft_config"):
            adapters.save_adapter(module, path)
        else:
            save_model(module, f"{path}.safetensors")


def _make_generation_config_savable(config: Any) -> None:
    """transformers loads a temperature without `do_sample`, and then refuses to save the model."""
    try:
        config.validate(strict=True)
    except ValueError:
        config.do_sample = True
