"""Reads configs, tokenizers and weights from the Hub or a folder, with errors that say what to fix."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from burnish.errors import InputError

NO_CONTEXT_LIMIT = 2**31


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' progress bars and load reports; callers check what those would have said."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def absolute(name: str) -> str:
    """A local path in full; a name on the Hub as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def load_adapter_config(name: str) -> dict[str, Any] | None:
    """None unless `name` is a peft adapter."""
    with reading(name, "config"):
        path = find_adapter_config_file(name)
        adapter = json.loads(Path(path).read_bytes()) if path else None
    if adapter and (adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path")):
        raise InputError(f"'{name}' is no LoRA adapter that names its base. Merge it into that model first.")
    return adapter


def load_config(name: str, *, trust_remote_code: bool = False) -> Any:
    if adapter := load_adapter_config(name):
        return load_config(adapter["base_model_name_or_path"], trust_remote_code=trust_remote_code)
    with reading(name, "config"):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def is_causal(config: Any) -> bool:
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    brings_its_own = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    # BERT and its kin load as causal models, and then see the very tokens that they predict.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return (known or brings_its_own) and not (sees_ahead and not getattr(config, "is_decoder", False))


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


def context_of(config: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return positions if positions > 0 else NO_CONTEXT_LIMIT


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    adapter = load_adapter_config(name)
    if adapter and not cached_file(
        name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
    ):
        return load_tokenizer(adapter["base_model_name_or_path"], trust_remote_code=trust_remote_code)
    with reading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Given no tokenizer files, transformers builds an empty tokenizer for the architecture.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"The model '{name}' has no tokenizer. Save its tokenizer beside the weights.")
    return tokenizer


def require_same_tokens(theirs: Any, ours: Any, role: str) -> None:
    if differing := theirs.get_vocab().items() ^ ours.get_vocab().items():
        token, _ = min(differing, key=lambda each: (each[1], each[0]))
        raise InputError(
            f"The {role} '{theirs.name_or_path}' has another tokenizer than the model: they disagree on the "
            f"token {token!r}, for one. It reads the model's token ids, so give a {role} of the same family."
        )


def load_weights(auto_class: Any, name: str, *, new_head: bool = False, **options: Any) -> Any:
    """Load a model whole: a weight that the checkpoint lacks is an error, unless it is in a `new_head`."""
    with reading(name, "weights"):
        module, report = auto_class.from_pretrained(name, output_loading_info=True, **options)
    missing = sorted(report["missing_keys"])
    if new_head:
        missing = [key for key in missing if key.startswith(f"{module.base_model_prefix}.")]
    if missing:
        raise InputError(
            f"The model '{name}' lacks weights that {type(module).__name__} needs, such as {missing[0]}. "
            "Give a model that was saved as this kind."
        )
    return module


@contextlib.contextmanager
def reading(name: str, part: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:  # The loaders raise anything from KeyError to a bare Exception.
        raise InputError(_explain(name, part, error)) from error


def _explain(name: str, part: str, error: Exception) -> str:
    path, detail = Path(name), next(iter(str(error).strip().splitlines()), type(error).__name__)
    if "trust_remote_code" in str(error):
        return f"The model '{name}' brings its own code. Read it, then pass --trust-remote-code to run it."
    if (path / "config.toml").is_file():
        return f"'{name}' is a run's folder. Give its model: {path / 'final'}, or one of its checkpoints."
    if path.is_dir() and not any((path / file).is_file() for file in ("config.json", "adapter_config.json")):
        return f"The folder '{name}' holds no config.json. Give the folder that save_pretrained wrote."
    if part == "config" and not path.is_dir() and isinstance(error, OSError):
        return (
            f"Cannot find the model '{name}': it is no folder here, and the Hugging Face Hub did not "
            "serve it. Check the spelling and the network, and run `hf auth login` if it is private."
        )
    return f"Cannot load the {part} of '{name}': {detail}"
