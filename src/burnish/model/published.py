"""Keeps a model as it was published: its class, the tensors that transformers skips, and its other files."""

import json
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from burnish.model import family, locating

log = logging.getLogger("burnish")

PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "chat_template.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SKIPPED = "model-untrained.safetensors"
# Older files also hold masks and rotary tables, which no reader wants.
_NO_WEIGHTS = (".attn.bias", ".masked_bias", ".inv_freq", ".position_ids")


class AutoModelForText:
    """As `AutoModelForCausalLM`, which would leave a multimodal model's towers behind."""

    @classmethod
    def from_pretrained(cls, name: str, **options: Any) -> Any:
        names = ("revision", "trust_remote_code")
        config = transformers.AutoConfig.from_pretrained(
            name, **{k: options[k] for k in names if k in options}
        )
        return cls._for(config).from_pretrained(name, **options)

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> Any:
        return cls._for(config).from_config(config, **options)

    @staticmethod
    def _for(config: Any) -> Any:
        is_whole = family.is_multimodal(config)
        return transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM


@dataclass
class Extras:
    """What a checkpoint has beyond what transformers saves. In memory, since its source may be pruned."""

    files: dict[str, bytes] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Such as the layers for speculative decoding, which servers load."""

    @classmethod
    def of(cls, module: Any, source: str) -> Self:
        parts = [each for each in module.modules() if isinstance(each, transformers.PreTrainedModel)]
        patterns = {pattern for each in parts for pattern in each._keys_to_ignore_on_load_unexpected or ()}
        tensors = {}
        for key, path in _files_by_key(source).items() if patterns and module.can_generate() else ():
            if any(re.search(pattern, key) for pattern in patterns) and not key.endswith(_NO_WEIGHTS):
                with safe_open(path, "pt") as file:
                    tensors[key] = file.get_tensor(key).clone()
        if any(each.itemsize == 1 for each in tensors.values()):
            log.warning("Left out: %s and the like, which transformers does not unpack.", min(tensors))
            tensors = {}
        return cls(processor_files(module, source), tensors)

    def add_to(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        files = {key: path.name for key, path in _files_by_key(str(folder)).items()} if self.tensors else {}
        if not (tensors := {key: each for key, each in self.tensors.items() if key not in files}):
            return
        if (folder / WEIGHTS).exists():  # It would be read in place of the index.
            files = dict.fromkeys(files, (folder / WEIGHTS).rename(folder / "model-00001.safetensors").name)
        save_file(tensors, folder / SKIPPED, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, SKIPPED)
        size = sum((folder / name).stat().st_size for name in set(files.values()))
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def processor_files(module: Any, source: str) -> dict[str, bytes]:
    names = PROCESSOR_FILES if family.is_multimodal(module.config) else ()
    files = {name: path.read_bytes() for name in names if (path := locating.find_file(source, name))}
    if names and not files and (found := locating.revision_of(source)) and found.failure:
        log.warning("The processor's files are missing. %s", found.failure)
    return files


def _files_by_key(name: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in locating.weight_files(name, [WEIGHTS, INDEX]):
        with safe_open(path, "pt") as file:
            found |= dict.fromkeys(file.keys(), path)
    return found
