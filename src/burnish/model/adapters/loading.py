"""Loads an adapter whole, on the kind of model that it was made for, and merges it."""

import warnings
from collections.abc import Collection
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from burnish.errors import InputError
from burnish.model import hub, vocabulary
from burnish.model.adapters.embeddings import fit_embeddings, is_saved_whole, part_tied_adapters
from burnish.model.adapters.shape import train_end_rows, wrap
from burnish.model.adapters.tensors import fill, plain, untouched_rows

# These take a part out of the base's weights that depends on chance or on data, and peft does not save it.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")


def load_merged(auto_class: Any, name: str, **options: Any) -> Any:
    """A plain model. If `name` is an adapter, its base with the adapter merged in."""
    if hub.load_adapter_config(name) is None:
        return hub.load_weights(auto_class, name, **options)
    merged = _merge(load_adapted(auto_class, name, **options), name)
    return hub.recast(merged, auto_class, name, **options)


def load_adapted(
    auto_class: Any, name: str, *, base: str | None = None, end_ids: Collection[int] = (), **options: Any
) -> Any:
    """The adapter `name`, ready to train, on `base` or else on the model that it names.

    Where it could never learn to draw one of `end_ids`, it gains that token's row.
    """
    config, tensors = _read_config(name), hub.load_adapter_tensors(name)
    base = base or hub.base_of(name)
    module = _load_base(auto_class, name, base, config, tensors, options)
    fit_embeddings(module, name, config, tensors)
    part_tied_adapters(module, config, tensors)
    has_rows = bool(config.trainable_token_indices)
    train_end_rows(config, module, end_ids, _adapted_ends(module, config, tensors))
    with hub.reading(name, "adapter"):
        wrapped = wrap(module, config)
    carried = fill(wrapped, name, tensors if has_rows else tensors | untouched_rows(wrapped))
    # They are saved again as they came: the model may round its own, and the file may be pruned.
    wrapped.carried = {key: each.clone().contiguous() for key, each in carried.items()}
    config.base_model_name_or_path = hub.absolute(base)
    return wrapped


def _read_config(name: str) -> Any:
    import peft

    with hub.reading(name, "adapter"):
        config: Any = peft.PeftConfig.from_pretrained(name)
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
    if config.revision:
        options = options | {"revision": config.revision}
    if config.task_type == "SEQ_CLS":
        if auto_class is not AutoModelForSequenceClassification:
            raise InputError(f"'{name}' is a classifier's adapter. Give a model that writes text.")
        head = {"new_head": False, "supplied": set(map(plain, tensors))}
        outputs = hub.outputs_of(tensors)
        return load_merged(auto_class, base, **options | head | ({"num_labels": outputs} if outputs else {}))
    made_for = AutoModelForCausalLM if config.task_type == "CAUSAL_LM" else auto_class
    if any(".language_model." in key for key in tensors):
        whole = hub.load_config(base, trust_remote_code=options.get("trust_remote_code", False))
        if type(whole) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            made_for = AutoModelForImageTextToText
    return load_merged(made_for, base, **options)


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
