"""How the weights that never train are held: as the arithmetic would round them anyway, or quantised."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model import family, quantised
from burnish.model.heap import drop_pages, return_freed_memory
from burnish.model.quantised import QuantisedLinear


def narrowable(module: Any) -> list[torch.Tensor]:
    """The weights of the text's products. Embeddings are not rounded, and routers compute in float32."""
    whole = {each.weight for each in module.modules() if isinstance(each, nn.Embedding)}
    whole |= set(family.tower_parameters(module))
    weights = [
        *(layer.weight for layer in _products(module).values()),
        *family.fused_experts(module).values(),
    ]
    return [each for each in weights if each not in whole]


def quantisable(module: Any) -> dict[str, nn.Linear]:
    """The linear layers of the text's blocks. bitsandbytes has no format for fused experts."""
    inside = {each for block in family.blocks_of(family.text_body(module)) for each in block.modules()}
    layers = _products(module).items()
    return {name: each for name, each in layers if each in inside and type(each) is nn.Linear}


def narrow(module: Any, dtype: torch.dtype) -> None:
    for weight in narrowable(module):
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)


def hold_as_base(module: Any, dtype: torch.dtype, bits: str | None) -> None:
    """Leaves the model as if it had been loaded in float32 and narrowed, without ever holding that."""
    layers = quantisable(module) if bits else {}
    if bits and not layers:
        raise _nothing_to_quantise(module)
    while bits and layers:
        name, layer = layers.popitem()
        module.set_submodule(name, QuantisedLinear(layer.weight, layer.bias, bits))
        drop_pages(layer.weight)
        return_freed_memory()  # Packing's temporaries leave holes that glibc does not always fill again.
    # A classifier's head trains, and an adapter on the head or a tie to the embeddings reads it in float32.
    head = module.get_output_embeddings()
    narrowed = set(narrowable(module)) & set(module.base_model.parameters())
    narrowed -= set(head.parameters() if head else ())
    for each in (*module.parameters(), *module.buffers()):
        if each.is_floating_point():
            each.data = each.data.to(dtype if each in narrowed else torch.float32)
    for layer in module.modules():
        if hasattr(layer, "scalar_embed_scale"):  # Its tensor was made, and rounded, in the type of loading.
            layer.embed_scale.fill_(layer.scalar_embed_scale)
    for config in (module.config, module.config.get_text_config()):
        config.dtype = torch.float32
    return_freed_memory()


@contextlib.contextmanager
def widened(module: Any) -> Iterator[None]:
    """Meanwhile a model that `hold_as_base` has narrowed computes in float32, a block at a time."""
    held: dict[nn.Parameter, torch.Tensor] = {}

    def widen(part: nn.Module, *_: Any) -> None:
        for each in part.parameters():
            held[each], each.data = each.data, each.data.float()

    def put_back(*_: Any) -> None:
        for each, narrow_data in held.items():
            each.data = narrow_data
        held.clear()

    blocks = family.blocks_of(module)
    inside = {each for block in blocks for each in block.modules()}
    parts = [*blocks, *(each for each in _products(module).values() if each not in inside)]
    with contextlib.ExitStack() as hooks:
        for part in parts if next(module.get_input_embeddings().parameters()).dtype == torch.float32 else ():
            hooks.enter_context(part.register_forward_pre_hook(widen))
            hooks.enter_context(part.register_forward_hook(put_back, always_call=True))
        yield


def restore(module: nn.Module) -> None:
    """Puts plain layers in the place of quantised ones."""
    for name, layer in quantised.layers_of(module).items():
        module.set_submodule(name, layer.restored())


def move(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """No other kernel could stand in for one that unpacks wrongly, so the run is refused."""
    first = next(iter(quantised.layers_of(module).values()), None)
    if first and device.type != "cpu" and not quantised.unpacks_alike(first, device, dtype):
        raise InputError(f"bitsandbytes unpacks weights wrongly on {device}. Upgrade it, or drop --quantize.")
    module.to(device)


def _products(module: nn.Module) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and not isinstance(layer, QuantisedLinear)
        and not family.is_router(module, name)
    }


def _nothing_to_quantise(module: Any) -> InputError:
    return InputError(f"A {module.config.model_type} model has no plain linear layers. Drop --quantize.")
