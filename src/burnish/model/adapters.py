"""LoRA, through peft. Adapters go into the model's own layers, so the fast path and the kernel serve them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model import hub
from burnish.model.kernel import accelerate

REFERENCE = "reference"


def load_merged(auto_class: Any, name: str, **options: Any) -> Any:
    """A plain model. If `name` is an adapter, its base with the adapter merged in."""
    adapter = hub.load_adapter_config(name)
    if adapter is None:
        return hub.load_weights(auto_class, name, **options)
    base = load_merged(auto_class, adapter["base_model_name_or_path"], **options)
    return load_adapter(base, name).merge_and_unload()


def add_adapter(module: Any, rank: int, alpha: float, targets: Sequence[str], base: str) -> Any:
    """Wrap `module` in a new adapter on its body's linear layers. A classifier's head trains whole."""
    import peft

    body = module.base_model
    linear = {name: each for name, each in body.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    known = sorted({name.rpartition(".")[2] for name in linear})
    if unknown := set(targets) - set(known):
        raise InputError(f"--lora-target {min(unknown)} names no layer. This model has: {', '.join(known)}.")
    is_classifier = not module.can_generate()
    heads = [name for name, each in module.named_children() if each is not body and list(each.parameters())]
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if is_classifier else "CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules=list(targets or known),
        fan_in_fan_out=all(isinstance(each, Conv1D) for each in linear.values()),
        modules_to_save=heads if is_classifier else None,
    )
    wrapped = peft.get_peft_model(module, config)
    config.base_model_name_or_path = hub.absolute(base)
    return wrapped


def load_adapter(module: Any, name: str, *, trainable: bool = False) -> Any:
    import peft

    with hub.reading(name, "adapter"):
        config = peft.PeftConfig.from_pretrained(name)
        if config.task_type == "CAUSAL_LM" and not module.can_generate():
            config.task_type = None
        wrapped = peft.PeftModel.from_pretrained(
            module, name, config=config, is_trainable=trainable, torch_device="cpu"
        )
    config.base_model_name_or_path = hub.absolute(str(config.base_model_name_or_path))
    return wrapped


def save_adapter(wrapped: Any, folder: Path, state: dict[str, Any]) -> None:
    wrapped.save_pretrained(
        folder, selected_adapters=["default"], save_embedding_layers=False, state_dict=state
    )
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card


def starting_point(wrapped: Any, start: str | None) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context in which the model is what it was at the start: the base, or it with the adapter `start`."""
    if start is not None:
        with hub.reading(start, "adapter"):
            wrapped.load_adapter(start, REFERENCE, is_trainable=False, torch_device="cpu")
        accelerate(wrapped.eval())

    @contextlib.contextmanager
    def as_at_start() -> Iterator[None]:
        with torch.no_grad(), contextlib.ExitStack() as stack:
            if start is None:
                stack.enter_context(wrapped.disable_adapter())
            else:
                wrapped.set_adapter(REFERENCE)
                stack.callback(wrapped.set_adapter, "default")
            yield

    return as_at_start
