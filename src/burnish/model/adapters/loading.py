"""Loads an adapter whole, on the kind of model that it was made for, and merges it."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from burnish.errors import InputError
from burnish.model import family, frozen, hub, locating, vocabulary
from burnish.model.adapters.embeddings import fit_embeddings, is_saved_whole, part_tied_adapters
from burnish.model.adapters.shape import name_base, train_end_rows, wrap
from burnish.model.adapters.tensors import fill, plain, untouched_rows
from burnish.model.published import AutoModelForText

# These take a part out of the base's weights that depends on chance or on data, and peft does not save it.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")
_OF_A_TEXT_CLASS = ("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head.")
# The others change the base's weights as the adapter is put on.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def load_merged(auto_class: Any, name: str, **options: Any) -> Any:
    """A plain model. If `name` is an adapter, its base with the adapter merged in."""
    if hub.load_adapter_config(name) is None:
        return hub.load_weights(auto_class, name, **options)
    merged = _merge(load_adapted(auto_class, name, **options), name)
    return hub.recast(merged, auto_class, name, **options)


def load_as_base(auto_class: Any, name: str, held_in: torch.dtype, bits: str | None, **options: Any) -> Any:
    """As `load_merged`, for frozen weights. Those of its products are `held_in` a type, or in `bits`."""
    if held_in == options.get("dtype", torch.float32) and not bits:
        return load_merged(auto_class, name, **options)
    config = hub.load_config(name, trust_remote_code=options.get("trust_remote_code", False))
    if config.dtype == torch.bfloat16 and not hub.load_adapter_config(name):
        options |= {"dtype": torch.bfloat16}
    module = load_merged(auto_class, name, **options)
    frozen.hold_as_base(module, held_in, bits)
    return module


def load_adapted(
    auto_class: Any,
    name: str,
    *,
    base: str | None = None,
    end_ids: Collection[int] = (),
    held_in: torch.dtype | None = None,
    bits: str | None = None,
    **options: Any,
) -> Any:
    """The adapter `name`, ready to train, on `base` or else on the model that it names.

    That is quantised to `bits`, or else as it was when the adapter was trained.
    Where it could never learn to draw one of `end_ids`, it gains that token's row.
    """
    config, tensors = _read_config(name), hub.load_adapter_tensors(name)
    base = base or hub.base_of(name)
    bits = bits or (hub.load_adapter_config(name) or {}).get("quantize")
    if config.init_lora_weights not in _PLAIN_INITS:
        if bits:
            raise InputError(
                f"The adapter '{name}' began with {config.init_lora_weights}, which changes its base's "
                "weights. Drop --quantize, or export it and quantise that."
            )
        held_in = None
    holding = {"held_in": held_in or options.get("dtype", torch.float32), "bits": bits}
    module = _load_base(auto_class, name, base, config, tensors, options | holding)
    fit_embeddings(module, name, config, tensors)
    part_tied_adapters(module, config, tensors)
    has_rows = bool(config.trainable_token_indices)
    train_end_rows(config, module, end_ids, _adapted_ends(module, config, tensors))
    with locating.reading(name, "adapter"):
        wrapped = wrap(module, config)
    carried = fill(wrapped, name, tensors if has_rows else tensors | untouched_rows(wrapped))
    # They are saved again as they came: the model may round its own, and the file may be pruned.
    wrapped.carried = {key: each.clone().contiguous() for key, each in carried.items()}
    name_base(config, base)
    return wrapped


def _read_config(name: str) -> Any:
    import peft

    path = locating.find_file(name, "adapter_config.json")
    with locating.reading(name, "adapter"):
        config: Any = peft.PeftConfig.from_pretrained(str(path and path.parent))
    if str(config.init_lora_weights).startswith(_UNREPEATABLE_INITS):
        raise InputError(
            f"The adapter '{name}' began with {config.init_lora_weights}, which changed its base's weights "
            "in a way that cannot be repeated. Save it as plain LoRA, with peft's "
            "path_initial_model_for_weight_conversion, or merge it where it was trained."
        )
    if config.alora_invocation_tokens:
        raise InputError(
            f"'{name}' is an activated LoRA, which acts only after its invocation tokens, and burnish "
            "applies an adapter to every token. Give its base, or a plain LoRA adapter."
        )
    if config.layer_replication:
        raise InputError(
            f"The adapter '{name}' repeats layers of its base, and those share weights that merging would "
            "change for all. Save a base that has the layers in full, and name it in adapter_config.json in "
            "place of layer_replication."
        )
    config.inference_mode = False
    return config


def _load_base(
    auto_class: Any, name: str, base: str, config: Any, tensors: dict[str, Tensor], options: dict[str, Any]
) -> Any:
    if config.task_type == "SEQ_CLS":
        if auto_class is not AutoModelForSequenceClassification:
            raise InputError(f"'{name}' is a classifier's adapter. Give a model that writes text.")
        head: dict[str, Any] = {"new_head": False, "supplied": set(map(plain, tensors))}
        if outputs := hub.outputs_of(tensors):
            head["num_labels"] = outputs
        return load_as_base(auto_class, base, **options | head)
    made_for = AutoModelForText if config.task_type == "CAUSAL_LM" else auto_class
    whole = hub.load_config(base, trust_remote_code=options.get("trust_remote_code", False))
    if family.is_multimodal(whole) and all(plain(key).startswith(_OF_A_TEXT_CLASS) for key in tensors):
        made_for = AutoModelForCausalLM
    elif family.is_multimodal(whole):
        made_for = AutoModelForText
    return load_as_base(made_for, base, **options)


def _adapted_ends(module: Any, config: Any, tensors: dict[str, Tensor]) -> list[str]:
    """Which of the embeddings and the head the adapter trains."""
    layers = vocabulary.layer_names(module)
    adapted = [
        layer
        for layer in layers
        if is_saved_whole(layer, config) or any(plain(key).startswith(f"{layer}.lora_") for key in tensors)
    ]
    return layers if adapted and config.ensure_weight_tying and vocabulary.is_tied(module) else adapted


def _merge(wrapped: Any, name: str) -> Any:
    module = wrapped.get_base_model()
    frozen.restore(module)
    # Merged into one matrix, what was added to the head would reach the embeddings too.
    may_part = vocabulary.is_tied(module) and vocabulary.is_adapted(module)
    if may_part:
        vocabulary.untie(module)
    try:
        with warnings.catch_warnings(action="ignore"):
            merged = wrapped.merge_and_unload()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"The adapter '{name}' cannot be merged into its base: {error} Use it as an adapter, with peft."
        ) from error
    if may_part:
        vocabulary.tie_if_equal(merged)
    return merged
