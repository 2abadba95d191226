"""Chooses what a new adapter trains."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model import locating, vocabulary
from burnish.model.family import MAMBAS, fused_experts, is_router, text_body


def add_adapter(
    module: Any, rank: int, alpha: float, targets: Sequence[str], *, base: str, end_ids: Collection[int]
) -> Any:
    """Wrap `module` in a new adapter. A classifier's head trains whole."""
    import peft

    layers, experts = _choose(module, targets)
    names = {_last(name) for name in layers}
    namesakes = [name for name, _ in module.named_modules() if _last(name) in names and name not in layers]
    is_classifier = not module.can_generate()
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if is_classifier else "CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules=sorted(names),
        exclude_modules=namesakes or None,
        target_parameters=sorted({".".join(name.split(".")[-2:]) for name in experts}) or None,
        fan_in_fan_out=any(isinstance(module.get_submodule(name), Conv1D) for name in layers),
        modules_to_save=_heads(module) if is_classifier else None,
    )
    train_end_rows(config, module, end_ids, adapted=layers)
    try:
        wrapped = wrap(module, config)
    except ValueError as error:
        raise InputError(
            f"peft cannot adapt '{base}': {error} Name other layers with --lora-target."
        ) from error
    name_base(config, base)
    return wrapped


def name_base(config: Any, base: str) -> None:
    found = locating.revision_of(base)
    named = (found.repo, found.commit) if found else (locating.absolute(base), None)
    config.base_model_name_or_path, config.revision = named


def wrap(module: Any, config: Any) -> Any:
    import peft

    # peft warns of merging tied weights and of a base under another name, which are both seen to here.
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(module, config)


def train_end_rows(config: Any, module: Any, end_ids: Collection[int], adapted: Collection[str]) -> None:
    """Have the adapter train the head's row of each end token that could otherwise never be drawn."""
    if not end_ids or not module.can_generate() or config.trainable_token_indices:
        return
    embeddings, head = vocabulary.layer_names(module)
    if head not in adapted and (ids := vocabulary.untrained(module.get_output_embeddings().weight, end_ids)):
        # peft has a tied head follow the embeddings' rows, so the two stay one matrix.
        stays_tied = vocabulary.is_tied(module) and embeddings not in adapted
        config.trainable_token_indices = {embeddings if stays_tied else head: ids}


def _choose(module: Any, targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """The full names of the linear layers and of the fused experts to adapt."""
    linear, experts = _linear_layers(module), list(fused_experts(module))
    if not targets:
        return [name for name in linear if not is_router(module, name)], experts
    if module.can_generate():
        linear.append(vocabulary.layer_names(module)[1])
    known = sorted(set(map(_last, [*linear, *experts])))
    if unknown := set(targets) - set(known):
        raise InputError(f"--lora-target {min(unknown)} names no layer. This model has: {', '.join(known)}.")
    return [name for name in linear if _last(name) in targets], [e for e in experts if _last(e) in targets]


def _linear_layers(module: Any) -> list[str]:
    """Those below the head that text passes through, and so none of a tower for images or sound."""
    inside = set(text_body(module).modules()) - {module.get_output_embeddings()}
    never_called = ["out_proj"] if module.config.model_type in MAMBAS else []
    return [
        name
        for name, layer in module.named_modules()
        if layer in inside and isinstance(layer, nn.Linear | Conv1D) and _last(name) not in never_called
    ]


def _heads(module: Any) -> list[str]:
    body = module.base_model
    return [name for name, each in module.named_children() if each is not body and list(each.parameters())]


def _last(name: str) -> str:
    return name.rpartition(".")[2]
