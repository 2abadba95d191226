"""Loads a model's config, tokenizer, weights and adapter, and refuses those that cannot serve."""

import contextlib
import copy
import inspect
import json
import re
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from burnish import revisions
from burnish.errors import InputError
from burnish.model.family import is_causal
from burnish.model.locating import absolute, explain, find_file, hub_failure, reading, source_of, weight_files

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
QUANTISATION = "base_quantization.json"
"""Beside an adapter that was trained on a quantised base. peft's own file has no place for that."""
_CLASSIFIER_HEAD = re.compile(r"\.(score|classifier|classif\w+\.out_proj)\.weight$")
_moved: ContextVar[tuple[str, str] | None] = ContextVar("moved", default=None)


def load_adapter_config(name: str) -> dict[str, Any] | None:
    """None unless `name` is a peft adapter."""
    path = find_file(name, "adapter_config.json")
    with reading(name, "config"):
        adapter = json.loads(path.read_bytes()) if path else None
        if adapter and (path := find_file(name, QUANTISATION)):
            adapter["quantize"] = json.loads(path.read_bytes())["quantize"]
    if adapter and (adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path")):
        raise InputError(f"'{name}' is no LoRA adapter that names its base. Merge it into that model first.")
    if adapter and adapter.get("revision") and revisions.split(adapter["base_model_name_or_path"]):
        adapter["base_model_name_or_path"] += f"@{adapter['revision']}"
    if adapter and (moved := _moved.get()) and moved[0] == absolute(name):
        adapter["base_model_name_or_path"] = moved[1]
    return adapter


@contextlib.contextmanager
def trained_from(checkpoint: str, model: str) -> Iterator[None]:
    """Meanwhile the adapter `checkpoint` loads on the base of a run that starts from `model`.

    That holds whatever base it names itself. A checkpoint of whole weights is not affected.
    """
    moved = None
    if load_adapter_config(checkpoint):
        # With `model` gone, the base that the checkpoint names may still be there.
        with contextlib.suppress(InputError):
            moved = (absolute(checkpoint), base_of(model))
    token = _moved.set(moved)
    try:
        yield
    finally:
        _moved.reset(token)


def base_of(name: str) -> str:
    """The model that an adapter goes on. Any other model is its own base."""
    adapter = load_adapter_config(name)
    if adapter is None:
        return name
    base = adapter["base_model_name_or_path"]
    is_gone = Path(base).is_absolute() and not Path(base).exists()
    if is_gone or absolute(base) == absolute(name):
        raise InputError(
            f"The adapter '{name}' names '{base}' as its base, which is {'gone' if is_gone else 'itself'}. "
            "Put the base's folder in base_model_name_or_path, in the adapter's adapter_config.json."
        )
    return base


def load_adapter_tensors(name: str) -> dict[str, Tensor]:
    import peft

    if not (files := weight_files(name, ADAPTER_FILES)):
        raise InputError(explain(name, "adapter", FileNotFoundError(f"it has no {ADAPTER_FILES[0]}.")))
    with reading(name, "adapter"):
        return peft.load_peft_weights(str(files[0].parent), device="cpu")


def outputs_of(tensors: dict[str, Tensor]) -> int | None:
    """Those of the classifier's head among an adapter's tensors."""
    return next((len(each) for key, each in tensors.items() if _CLASSIFIER_HEAD.search(key)), None)


def load_config(name: str, *, trust_remote_code: bool = False) -> Any:
    adapter = load_adapter_config(name)
    if adapter is None:
        config = _pretrained(transformers.AutoConfig, name, "config", trust_remote_code=trust_remote_code)
        _unpacking(name, config)
        return config
    config = load_config(base_of(name), trust_remote_code=trust_remote_code)
    if adapter.get("task_type") == "SEQ_CLS" and (outputs := outputs_of(load_adapter_tensors(name))):
        config.num_labels, config.architectures = outputs, ["PeftModelForSequenceClassification"]
    return config


def load_causal_config(name: str, *, trust_remote_code: bool = False) -> Any:
    config = load_config(name, trust_remote_code=trust_remote_code)
    if not is_causal(config):
        raise InputError(
            f"'{name}' is a {config.model_type} model. Give a causal language model, one that writes text."
        )
    return config


def require_one_output(name: str, config: Any) -> Any:
    """Pass a model that has a head with one output or can be given one. A trained head is never replaced."""
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"transformers has no classifier for {config.model_type} models such as '{name}'.")
    if config.num_labels != 1 and any("SequenceClassif" in each for each in config.architectures or []):
        raise InputError(
            f"'{name}' has a trained head with {config.num_labels} outputs, and a score needs one. "
            "Give the model that it was trained from."
        )
    return config


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    adapter = load_adapter_config(name)
    if adapter and not find_file(name, "tokenizer_config.json"):
        return load_tokenizer(base_of(name), trust_remote_code=trust_remote_code)
    tokenizer = _pretrained(
        transformers.AutoTokenizer, name, "tokenizer", trust_remote_code=trust_remote_code
    )
    # Given no tokenizer files, transformers builds an empty tokenizer for the architecture.
    if not tokenizer.encode("a", add_special_tokens=False):
        absent = f"The model '{name}' has no tokenizer. Save its tokenizer beside the weights."
        raise InputError(hub_failure(name) or absent)
    return tokenizer


def require_same_tokens(theirs: Any, ours: Any, role: str) -> None:
    if differing := theirs.get_vocab().items() ^ ours.get_vocab().items():
        token, _ = min(differing, key=lambda each: (each[1], each[0]))
        raise InputError(
            f"The {role} '{theirs.name_or_path}' has another tokenizer than the model: they disagree on the "
            f"token {token!r}, for one. It reads the model's token ids, so give a {role} of the same family."
        )


def load_weights(
    auto_class: Any, name: str, *, new_head: bool = False, supplied: Collection[str] = (), **options: Any
) -> Any:
    """Load a model whole. The checkpoint may lack only a `new_head`, and what an adapter has `supplied`."""
    config = load_config(name, trust_remote_code=options.get("trust_remote_code", False))
    unpacking = _unpacking(name, config)
    module, report = _pretrained(auto_class, name, "weights", **options | unpacking, output_loading_info=True)
    if unpacking:
        # Or transformers 5.17 would pack the weights again on saving, under a config that says not.
        vars(module).pop("_weight_conversions", None)
    return _require_whole(module, name, set(report["missing_keys"]) - set(supplied), new_head)


def _pretrained(kind: Any, name: str, part: str, **options: Any) -> Any:
    place, revision = source_of(name)
    with reading(name, part):
        return kind.from_pretrained(place, **revision, **options)


def _unpacking(name: str, config: Any) -> dict[str, Any]:
    """The options under which a checkpoint that is quantised already loads as plain weights."""
    stored = getattr(config, "quantization_config", None)
    if not (stored := stored or getattr(config.get_text_config(), "quantization_config", None)):
        return {}
    method = stored.get("quant_method", "bitsandbytes")
    kind: Any = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    if not kind or "dequantize" not in inspect.signature(kind).parameters:
        raise InputError(
            f"'{name}' is quantised with {method}, whose layers burnish can neither train nor merge into. "
            "Give the model that it was made from. To hold that in less memory, add --quantize 4bit."
        )
    return {"quantization_config": kind.from_dict(stored | {"dequantize": True})}


def recast(
    module: Any,
    auto_class: Any,
    name: str,
    *,
    new_head: bool = False,
    supplied: Collection[str] = (),
    **options: Any,
) -> Any:
    """The model `name`, which is in memory, as `load_weights` would give it had it been saved."""
    with reading(name, "weights"):
        if auto_class is not transformers.AutoModelForSequenceClassification and module.can_generate():
            return module
        config = copy.deepcopy(module.config)
        config.num_labels = options.get("num_labels", config.num_labels)
        with torch.device("meta"):
            empty = auto_class.from_config(config, trust_remote_code=options.get("trust_remote_code"))
        if type(empty) is type(module):
            return module
        other, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=module.state_dict(),
            dtype=module.dtype,
            output_loading_info=True,
        )
    return _require_whole(other, name, set(report["missing_keys"]) - set(supplied), new_head)


def _require_whole(module: Any, name: str, lacking: set[str], new_head: bool) -> Any:
    missing = sorted(lacking)
    if new_head:
        missing = [key for key in missing if key.startswith(f"{module.base_model_prefix}.")]
    if missing:
        raise InputError(
            f"The model '{name}' lacks weights that {type(module).__name__} needs, such as {missing[0]}. "
            "Give a model that was saved as this kind."
        )
    return module
