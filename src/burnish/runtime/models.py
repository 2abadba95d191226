"""Loads the models that a method asks for, and saves those that it trains."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from safetensors.torch import load_model
from torch import nn
from transformers import AutoModelForSequenceClassification

from burnish import launcher
from burnish.config.settings import Settings
from burnish.data import Renderer
from burnish.distributed import processes
from burnish.model import adapters, family, frozen, hub, locating, published, vocabulary
from burnish.model.adapters.reference import MovingReference
from burnish.model.backbone import Backbone
from burnish.model.device import tensor_dtype
from burnish.model.heap import return_freed_memory
from burnish.model.kernel import compact
from burnish.model.language_model import LanguageModel
from burnish.model.published import AutoModelForText
from burnish.model.scorer import Scorer
from burnish.runlog.run import RESUME
from burnish.runtime.model_files import save_module

if TYPE_CHECKING:
    from burnish.distributed.sharded import Shards

M = TypeVar("M", bound=nn.Module)

MAIN = ""
ADAPTER = "adapter"


@dataclass
class Part:
    module: Any
    lr: float


class Models:
    """Trained weights are float32, so that no small update is rounded away."""

    def __init__(
        self, settings: Settings, checkpoint: Path | None = None, renderer: Renderer | None = None
    ) -> None:
        """Trained parts start from `checkpoint`, if there is one. Frozen ones never do.

        Every model must be able to read the ids that `renderer` gives.
        """
        self._settings = settings
        self._renderer = renderer
        self.is_compared = False
        """Whether a reference or a frozen model has been loaded."""
        self._checkpoint = checkpoint
        self.device = torch.device(settings.device)
        self._compute_dtype = tensor_dtype(settings.dtype)
        self._options: dict[str, Any] = {
            "dtype": torch.float32,
            "trust_remote_code": settings.trust_remote_code,
        }
        self._parts: dict[str, Part] = {}
        self._extras = published.Extras()
        self.backbones: dict[Backbone, bool] = {}
        """All that are loaded, and whether each is trained."""
        self._large: list[nn.Module] = []
        """What is worth sharding. Heads and a method's own modules stay whole, and in float32."""
        self._is_sharded = settings.shard and launcher.count() > 1
        self.shards: Shards | None = None

    def policy(self) -> LanguageModel:
        name, saved = self._settings.model, self._saved(MAIN)
        adapter = name if self._settings.lora_rank and hub.load_adapter_config(name) else None
        module = self._train(AutoModelForText, hub.base_of(name) if adapter else name, MAIN, saved or adapter)
        make_generation_config_savable(module.generation_config)
        if self._settings.lora_rank:
            published.processor_files(module, hub.base_of(name))  # So that an export needs no Hub.
        else:
            self._extras = published.Extras.of(module, saved or hub.base_of(name))
        with frozen.widened(module):
            self._policy = LanguageModel(module, self._compute_dtype)
        self._place(MAIN, self._policy.backbone, module)
        return self._policy

    def reference(self) -> LanguageModel:
        """The policy as it was before the first step. Under LoRA it shares the policy's weights."""
        name, self.is_compared = self._settings.model, True
        if self._settings.moves_reference:
            return self._policy.within(lambda: self.moving_reference.in_place())
        # Its weights are rounded just as the policy's are, so that the two agree exactly at the start.
        dtype = self._compute_dtype if self._is_sharded else torch.float32
        if not self._settings.lora_rank:
            return _compacted(self._frozen(name, dtype))
        start = name if hub.load_adapter_config(name) else None
        return self._policy.within(
            adapters.starting_point(self._parts[MAIN].module, start, self.device, dtype)
        )

    @cached_property
    def moving_reference(self) -> MovingReference:
        """It starts at the policy's weights as they are when this is first read, once they are sharded."""
        return MovingReference(self._parts[MAIN].module)

    def judge(self, name: str) -> LanguageModel:
        """A frozen model that reads text with its own tokenizer."""
        return _compacted(self._frozen(name, self._compute_dtype, reads_our_ids=False))

    def frozen(self, name: str) -> LanguageModel:
        self.is_compared = True
        model = _compacted(self._frozen(name, self._compute_dtype))
        model.head.fix()
        return model

    def for_sampling(self, name: str) -> LanguageModel:
        """Not compacted, since widening the weights again for each token takes longer than using them."""
        return self._frozen(name, self._compute_dtype, self._settings.quantize)

    def scorer(self, name: str, part: str = MAIN, lr: float | None = None) -> Scorer:
        """A trained model with one output. A model that has no such head gets a new one."""
        saved = self._saved(part)
        if saved and part == MAIN and self._settings.lora_rank:
            saved = str(Path(saved) / ADAPTER)
        module = self._train(AutoModelForSequenceClassification, name, part, saved, lr, **_SCORER)
        with frozen.widened(module):
            scorer = Scorer(module, self._compute_dtype)
        self._place(part, scorer.backbone, module.base_model)
        return scorer

    def module(self, part: str, module: M, lr: float | None = None) -> M:
        """Train a module of the method's own beside the model."""
        if saved := self._saved(part):
            load_model(module, f"{saved}.safetensors")
        self._add(part, module.to(self.device), lr)
        return module

    def parameters(self) -> dict[str, tuple[nn.Parameter, float]]:
        """Each trained parameter, with its peak learning rate."""
        with self.apart():
            return {
                f"{part}/{name}".lstrip("/"): (parameter, each.lr)
                for part, each in self._parts.items()
                for name, parameter in each.module.named_parameters()
                if parameter.requires_grad
            }

    def shard(self) -> None:
        """Once all are loaded, and if the settings ask for it."""
        if self._is_sharded:
            from burnish.distributed.sharded import Shards

            self.shards = Shards(self._large, self.device, self._compute_dtype)
            return_freed_memory()
            self.shards.gather()

    def apart(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the modules hold the weights that train, and not a gathered copy."""
        return self.shards.apart() if self.shards else contextlib.nullcontext()

    def rebase(self, places: dict[str, str]) -> None:
        """Have adapters name their base where the run keeps it."""
        for part in self._parts.values():
            for config in getattr(part.module, "peft_config", {}).values():
                base = config.base_model_name_or_path
                config.base_model_name_or_path = places.get(base, base)

    def save(self, folder: Path) -> None:
        """The model that the user wants."""
        module = self._parts[MAIN].module
        # transformers cannot tell a classifier's outputs from an adapter, so it gets the merged model too.
        is_merged = self._settings.lora_rank and not module.can_generate()
        with self.apart():
            save_module(module, folder / ADAPTER if is_merged else folder)
        if is_merged:
            processes.first(lambda: self._save_merged(module, folder))
        else:
            processes.first(lambda: self._extras.add_to(folder))

    def save_others(self, checkpoint: Path) -> None:
        for part, each in self._parts.items():
            if part != MAIN:
                with self.apart():
                    save_module(each.module, checkpoint / RESUME / part)

    def _save_merged(self, module: Any, folder: Path) -> None:
        with torch.random.fork_rng([]):
            options = self._options | _SCORER
            whole = adapters.load_merged(AutoModelForSequenceClassification, str(folder / ADAPTER), **options)
        whole.config.get_text_config().pad_token_id = module.config.get_text_config().pad_token_id
        with locating.quiet():
            whole.save_pretrained(folder)

    def _frozen(
        self, name: str, dtype: torch.dtype, bits: str | None = None, reads_our_ids: bool = True
    ) -> LanguageModel:
        adapter = hub.load_adapter_config(name)
        bits = bits or (adapter or {}).get("quantize")
        options: dict[str, Any] = self._options | {"bits": bits, "held_in": dtype}
        options["dtype"] = torch.float32 if bits else dtype
        # Merged into narrow weights, an adapter's small changes would be rounded away.
        if adapter and (bits or dtype != torch.float32):
            module = adapters.load_adapted(AutoModelForText, name, **options).get_base_model()
        else:
            module = adapters.load_as_base(AutoModelForText, name, **options)
        if reads_our_ids:
            self._require_rows(module, name)
        with frozen.widened(module):
            model = LanguageModel(module.requires_grad_(False), self._compute_dtype)
        frozen.narrow(module, self._compute_dtype)
        frozen.move(module, self.device, self._compute_dtype)
        model.backbone.device, self.backbones[model.backbone] = self.device, False
        return model

    def _place(self, part: str, backbone: Backbone, large: nn.Module) -> None:
        """Models load in main memory, and reach the device only narrowed or, layer by layer, sharded."""
        self.backbones[backbone] = True
        self._large.append(large)
        backbone.device, module = self.device, self._parts[part].module
        if self._is_sharded:
            for parameter in set(module.parameters()) - set(large.parameters()):
                parameter.data = parameter.data.to(self.device)
        else:
            frozen.narrow(large, self._compute_dtype)
            frozen.move(module, self.device, self._compute_dtype)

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
                for parameter in family.tower_parameters(module):
                    parameter.requires_grad_(False)
            else:
                trained = self._adapted(auto_class, name, part, start, options)
                module = trained.get_base_model()
        self._require_rows(module, name)
        self._add(part, trained, lr)
        return module

    def _adapted(
        self, auto_class: Any, base: str, part: str, start: str | None, options: dict[str, Any]
    ) -> Any:
        settings = self._settings
        # A checkpoint's adapter keeps its shape, which the optimiser's state has too.
        end_ids = self._renderer.end_ids if self._renderer and not self._checkpoint else frozenset()
        # FSDP shards only weights of one type.
        held_in = torch.float32 if self._is_sharded else self._compute_dtype
        options = options | {"held_in": held_in, "bits": settings.quantize}
        if start:
            return adapters.load_adapted(auto_class, start, base=base, end_ids=end_ids, **options)
        module = adapters.load_as_base(auto_class, base, **options)
        # A critic has a head of its own in that place, which trains whole.
        targets = [each for each in settings.lora_target if part == MAIN or each != "lm_head"]
        assert settings.lora_rank
        shape = (settings.lora_rank, settings.lora_alpha, targets)
        return adapters.add_adapter(module, *shape, base=base, end_ids=end_ids)

    def _require_rows(self, module: Any, name: str) -> None:
        if self._renderer:
            vocabulary.require_rows(module, name, self._renderer.tokenizer, self._renderer.end_ids)

    def _add(self, part: str, module: nn.Module, lr: float | None) -> None:
        assert self._settings.lr is not None
        self._parts[part] = Part(module, self._settings.lr if lr is None else lr)


_SCORER = {"new_head": True, "num_labels": 1}


def _compacted(model: LanguageModel) -> LanguageModel:
    compact(model.module)
    return_freed_memory()
    return model


def make_generation_config_savable(config: Any) -> None:
    """transformers loads a temperature without `do_sample`, and then refuses to save the model."""
    try:
        config.validate(strict=True)
    except ValueError:
        config.do_sample = True
