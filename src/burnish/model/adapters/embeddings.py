"""Fits a base's embeddings and head to an adapter that brings rows of its own."""

import re
from typing import Any

import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.model import locating, vocabulary
from burnish.model.adapters.tensors import plain


@torch.no_grad()
def fit_embeddings(module: Any, name: str, config: Any, tensors: dict[str, Tensor]) -> None:
    """Resize them to the adapter's vocabulary, and put in the matrices that it carries."""
    layers = vocabulary.layer_names(module)
    whole = {layer: _carried(layer, config, tensors) for layer in layers}
    _resize(module, name, config, tensors)
    matrices = [each for each in whole.values() if each is not None]
    if len(matrices) == 2 and vocabulary.is_tied(module) and not torch.equal(*matrices):
        vocabulary.untie(module)
    for layer, matrix in whole.items():
        weight = module.get_submodule(layer).weight
        # Any other shape is refused when the adapter's tensors go in.
        if matrix is not None and matrix.shape == weight.shape:
            weight.copy_(matrix)


def part_tied_adapters(module: Any, config: Any, tensors: dict[str, Tensor]) -> None:
    """Have low-rank weights that the embeddings and the head share train as two.

    peft ties them only by their memory. That parts on another device, and a checkpoint would then lose one.
    """
    head = vocabulary.layer_names(module)[-1]
    is_tied = config.ensure_weight_tying and vocabulary.is_tied(module)
    if not is_tied or f"{head}.lora_A.weight" not in map(plain, tensors):
        return
    config.target_modules_to_tie = None
    targets, config.ensure_weight_tying = config.target_modules, False
    config.target_modules = f"{targets}|{re.escape(head)}" if isinstance(targets, str) else {*targets, head}


def is_saved_whole(layer: str, config: Any) -> bool:
    """Whether the adapter trains a copy of the layer in its place."""
    return any(_names(each, layer) for each in config.modules_to_save or [])


def _carried(layer: str, config: Any, tensors: dict[str, Tensor]) -> Tensor | None:
    """The layer's frozen matrix, if the file has it."""
    if is_saved_whole(layer, config):
        return None
    return next((each for key, each in tensors.items() if plain(key) == f"{layer}.weight"), None)


def _resize(module: Any, name: str, config: Any, tensors: dict[str, Tensor]) -> None:
    layers, rows = vocabulary.layer_names(module), vocabulary.rows(module)
    shapes = {plain(key): each.shape for key, each in tensors.items()}
    tokens = {layer: _trained_tokens(layer, layers[0], config) for layer in layers}
    axes = {"weight": 0, "lora_B.weight": 0, "lora_embedding_A": 1}
    sizes = [
        shapes[key][axis]
        for layer in layers
        for end, axis in axes.items()
        if (key := f"{layer}.{end}") in shapes
    ]
    wanted = max(sizes, default=max([rows, *(token + 1 for ids in tokens.values() for token in ids)]))
    if wanted == rows:
        return
    new = set(range(rows, wanted))
    bare = [layer for layer in layers if f"{layer}.weight" not in shapes and new - set(tokens[layer])]
    # One matrix that serves both layers needs its rows from either, but not from a copy that trains apart.
    is_shared = vocabulary.is_tied(module) and not any(is_saved_whole(layer, config) for layer in layers)
    if bare and not (is_shared and len(bare) == 1):
        raise InputError(
            f"The adapter '{name}' was trained with {wanted} tokens and its base has {rows}, but it lacks "
            f"the new rows of {bare[0]}. Save the resized base and name it in adapter_config.json, or save "
            "the adapter with its embeddings and head."
        )
    with locating.quiet():
        module.resize_token_embeddings(wanted, mean_resizing=False)


def _trained_tokens(layer: str, embeddings: str, config: Any) -> list[int]:
    given = config.trainable_token_indices or []
    by_layer = given if isinstance(given, dict) else {embeddings: given}
    return [token for key, ids in by_layer.items() if _names(key, layer) for token in ids]


def _names(ending: str, layer: str) -> bool:
    return f".{layer}".endswith(f".{ending}")
