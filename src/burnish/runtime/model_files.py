"""Saves a trained module as its own library would. Every process calls this, and the first writes."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_model
from torch import Tensor
from transformers import PreTrainedModel

from burnish.distributed import processes
from burnish.distributed.slices import is_sharded, whole_pieces
from burnish.model import adapters, locating

WEIGHTS = "model.safetensors"
# Writing a file may hold up every thread, the heartbeat too.
LARGEST_FILE = "2GB"


def save_module(module: Any, path: Path) -> None:
    with locating.quiet():
        if hasattr(module, "peft_config") and not isinstance(module, PreTrainedModel):
            pieces = whole_pieces(adapters.own_state(module))
            state = {name: each for piece in pieces for name, each in piece.items()}
            processes.first(lambda: adapters.save_adapter(module, path, state))
        elif not isinstance(module, PreTrainedModel):
            processes.first(lambda: save_model(module, f"{path}.safetensors"))
        elif any(map(is_sharded, module.parameters())):
            _save_in_pieces(module, path)
        else:
            processes.first(lambda: module.save_pretrained(path, max_shard_size=LARGEST_FILE))


def _save_in_pieces(module: Any, folder: Path) -> None:
    """transformers saves each piece as if it were the model, and an index then joins them."""
    tied = dict(module.named_parameters(remove_duplicate=False)).keys() - dict(module.named_parameters())
    state = {name: each for name, each in module.state_dict().items() if name not in tied}
    files: dict[str, str] = {}

    def save(number: int, piece: dict[str, Tensor]) -> None:
        module.save_pretrained(folder, state_dict=dict(piece))
        path = (folder / WEIGHTS).rename(folder / f"model-{number:05}.safetensors")
        with safe_open(path, "pt") as saved:
            files.update(dict.fromkeys(saved.keys(), path.name))

    def join() -> None:
        if len(names := set(files.values())) == 1:
            (folder / names.pop()).rename(folder / WEIGHTS)
            return
        size = sum(each.numel() * each.element_size() for each in state.values())
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    for number, piece in enumerate(whole_pieces(state), 1):
        processes.first(partial(save, number, piece))
    processes.first(join)
