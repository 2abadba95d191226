"""The two layers that have a row for each token: the embeddings and the head."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from burnish.errors import InputError

# Distances, as shares of the rows' median distance from their mean. In SmolLM2-135M, <|im_end|> lies 0.02
# from the nearest other row before instruction tuning, and 0.2 after it.
TWIN, FAINT = 0.1, 0.3
_TEXT_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def layer_names(module: Any) -> list[str]:
    """Of the embeddings, and of the head if the model writes text."""
    names = {layer: name for name, layer in module.named_modules()}
    return [names[layer] for layer in _layers(module)]


def rows(module: Any) -> int:
    return len(_stock(module.get_input_embeddings()).weight)


def has_adapter(layer: nn.Module | None) -> bool:
    return hasattr(layer, "active_adapters")


def is_adapted(module: Any) -> bool:
    return any(map(has_adapter, _layers(module)))


def is_tied(module: Any) -> bool:
    layers = _layers(module)
    return len(layers) == 2 and _stock(layers[0]).weight is _stock(layers[1]).weight


def untie(module: Any) -> None:
    head = _stock(module.get_output_embeddings())
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    _declare_tied(module, False)


def tie_if_equal(module: Any) -> None:
    embeddings, head = _layers(module)
    if torch.equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
        _declare_tied(module, True)


def require_rows(module: Any, name: str, tokenizer: Any, end_ids: Collection[int] = ()) -> None:
    """Refuse a tokenizer that gives ids for which the model `name` has no embedding."""
    count = rows(module)
    # Text models such as Gemma 3 1B share a tokenizer with siblings that also read images.
    roles = tokenizer.special_tokens_map.items()
    placeholders = [token for role, token in roles if role not in _TEXT_ROLES]
    beyond = sorted(
        (index, token)
        for token, index in tokenizer.get_vocab().items()
        if index >= count and (token not in placeholders or index in end_ids)
    )
    if beyond:
        (index, token), needed = beyond[0], beyond[-1][0] + 1
        raise InputError(
            f"The model '{name}' has embeddings for {count} tokens, but the tokenizer has {needed}: "
            f"{token!r} is number {index}. Give the model its own tokenizer, or call "
            f"resize_token_embeddings({needed}) on it and save it again."
        )


@torch.no_grad()
def untrained(head: Tensor, ids: Collection[int]) -> list[int]:
    """Those of `ids` whose row is about that of another token, the mean of all, or zero.

    Tokens that pretraining never saw are all pushed the same way, and added ones start at the mean or near
    zero. No state gives such a row the highest logit by a margin.
    """
    mean = head.mean(0, keepdim=True)
    spread = _distances(head, mean).median()
    found = []
    for token in sorted(each for each in ids if each < len(head)):
        row = head[token : token + 1]
        others = _distances(head, row)
        others[token] = torch.inf
        if others.min() <= TWIN * spread or min((row - mean).norm(), row.norm()) <= FAINT * spread:
            found.append(token)
    return found


def _distances(matrix: Tensor, row: Tensor) -> Tensor:
    """In pieces, since the difference is as large as the matrix."""
    return torch.cat([(piece - row).norm(dim=1) for piece in matrix.split(4096)])


def _layers(module: Any) -> list[Any]:
    head = module.get_output_embeddings() if module.can_generate() else None
    return [each for each in (module.get_input_embeddings(), head) if each is not None]


def _stock(layer: Any) -> Any:
    """The model's own layer, from under whatever an adapter has wrapped it in."""
    if hasattr(layer, "original_module"):
        return layer.original_module
    return layer.get_base_layer() if has_adapter(layer) else layer


def _declare_tied(module: Any, tied: bool) -> None:
    for config in (module.config, module.config.get_text_config()):
        config.tie_word_embeddings = tied
