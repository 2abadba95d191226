"""Moves an adapter's tensors between its file and the model, and loses none either way."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.model import hub, quantised

NAME = "default"
"""What peft calls a model's only adapter."""
PREFIX = "base_model.model."
_WRAPPERS = ("base_layer", "original_module", "token_adapter", "modules_to_save")


def plain(key: str) -> str:
    """A tensor's name in the model without an adapter."""
    return ".".join(part for part in key.removeprefix(PREFIX).split(".") if part not in _WRAPPERS)


def own_state(wrapped: Any) -> dict[str, Tensor]:
    """The adapter's weights, and those of the base that it trains, such as biases."""
    state = wrapped.state_dict(keep_vars=True)
    return {key: each for key, each in state.items() if each.requires_grad or NAME in key.split(".")}


def fill(wrapped: Any, name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Put the tensors of the adapter `name` in the model. Returns those that replace frozen weights."""
    import peft

    state, own = wrapped.state_dict(keep_vars=True), own_state(wrapped)
    frozen = state.keys() - own.keys()
    tensors = _placed(wrapped, tensors, {plain(key): key for key in frozen})
    try:
        report: Any = peft.set_peft_model_state_dict(wrapped, tensors)
    except KeyError as error:
        raise _misfit(name, f"its file lacks {plain(str(error.args[0]))}") from error
    except (RuntimeError, ValueError) as error:
        raise _misfit(name, _first_mismatch(error)) from error
    if report.unexpected_keys:
        raise _misfit(name, f"the model has no place for its {_some(report.unexpected_keys)}")
    # A tied weight has several names, and is filled under any one.
    filled = {id(state[key]) for key in state.keys() - set(report.missing_keys)}
    if empty := [key for key, each in own.items() if id(each) not in filled]:
        raise _misfit(name, f"its file lacks {_some(empty)}")
    return {key: each for key, each in tensors.items() if key in frozen}


def untouched_rows(wrapped: Any) -> dict[str, Tensor]:
    """The rows of the trainable tokens as the base has them, under their keys in an adapter's file."""
    return {
        f"{name}.trainable_tokens_delta": layer.trainable_tokens_original[NAME]
        for name, layer in wrapped.named_modules()
        if name.endswith(".token_adapter") and not layer.tied_adapter
    }


def save_adapter(wrapped: Any, folder: Path, state: dict[str, Tensor]) -> None:
    """`state` is `own_state`, whole and in main memory."""
    wrapped.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
    if layer := next(iter(quantised.layers_of(wrapped).values()), None):
        (folder / hub.QUANTISATION).write_text(json.dumps({"quantize": layer.bits}), encoding="utf-8")
    if carried := vars(wrapped).get("carried"):
        path = folder / "adapter_model.safetensors"
        tensors = carried | safetensors.torch.load(path.read_bytes())
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


def _placed(wrapped: Any, tensors: dict[str, Tensor], frozen: dict[str, str]) -> dict[str, Tensor]:
    """Gives weights of the base the keys that they have under this adapter, and drops repeated tensors.

    peft saves embeddings with all that wraps them, so their trained weights stand in its file twice.
    """
    import peft

    expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    placed = {key: each for key, each in tensors.items() if key in expected}
    trained = list(placed.values())
    for key, each in tensors.items():
        is_wrapped = ".modules_to_save." in key or key.endswith(".trainable_tokens_delta")
        if key not in expected and not (is_wrapped and any(torch.equal(each, other) for other in trained)):
            placed[key if is_wrapped else frozen.get(plain(key), key)] = each
    return placed


def _first_mismatch(error: Exception) -> str:
    found = re.search(r"size mismatch for (\S+): .*?(\[.*?\]).*?(\[.*?\])", str(error))
    if not found:
        return " ".join(str(error).split()).rstrip(".")
    return f"its {_some([found[1]])} has the shape {found[2]}, and the model needs {found[3]}"


def _some(keys: list[str]) -> str:
    first = plain(min(keys)).replace(f".{NAME}", "")
    return first if len(keys) == 1 else f"{first} and {len(keys) - 1} more"


def _misfit(name: str, cause: str) -> InputError:
    return InputError(
        f"The adapter '{name}' does not load whole: {cause}. Check that its adapter_config.json is the one "
        "saved with these weights and names the base that they were trained on, or merge it where it was "
        "trained and give the merged model."
    )
