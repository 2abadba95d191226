"""Reads configs, tokenizers and weights from the Hub or a folder, with errors that say what to fix."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import logging as transformers_logging

from burnish.errors import InputError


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


def load_config(name: str, *, trust_remote_code: bool = False) -> Any:
    with _reading(name, "config"):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def load_causal_config(name: str, *, trust_remote_code: bool = False) -> Any:
    config = load_config(name, trust_remote_code=trust_remote_code)
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    brings_its_own = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    # BERT and its kin load as causal models, and then see the very tokens that they predict.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    if sees_ahead or not (known or brings_its_own):
        raise InputError(
            f"'{name}' is a {config.model_type} model. Give a causal language model, one that writes text."
        )
    return config


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    with _reading(name, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Given no tokenizer files, transformers builds an empty tokenizer for the architecture.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"The model '{name}' has no tokenizer. Save its tokenizer beside the weights.")
    return tokenizer


def load_weights(auto_class: Any, name: str, *, new_head: bool = False, **options: Any) -> Any:
    """Load a model whole: a weight that the checkpoint lacks is an error, unless it is in a `new_head`."""
    with _reading(name, "weights"):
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
def _reading(name: str, part: str) -> Iterator[None]:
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
    if path.is_dir() and not (path / "config.json").is_file():
        return f"The folder '{name}' holds no config.json. Give the folder that save_pretrained wrote."
    if part == "config" and not path.is_dir() and isinstance(error, OSError):
        return (
            f"Cannot find the model '{name}': it is no folder here, and the Hugging Face Hub did not "
            "serve it. Check the spelling and the network, and run `hf auth login` if it is private."
        )
    return f"Cannot load the {part} of '{name}': {detail}"
