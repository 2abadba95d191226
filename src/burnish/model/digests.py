"""Knows a model by its weights, since a folder or a name on the Hub can come to hold other ones."""

import hashlib
import re
from pathlib import Path

from burnish.errors import InputError
from burnish.model import hub, locating

_MODEL_FILES = [
    f"{name}{index}" for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]


def digest_of(name: str) -> str:
    """The same for a model on the Hub and for a copy of it. An adapter's covers its base."""
    adapter = hub.load_adapter_config(name)
    parts = [digest_of(adapter["base_model_name_or_path"])] if adapter else []
    files = locating.weight_files(name, hub.ADAPTER_FILES if adapter else _MODEL_FILES)
    with locating.reading(name, "weights"):
        parts += [_sha256(file.resolve()) for file in files]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def require_same_weights(name: str, role: str, recorded: str | None, found: str | None = None) -> None:
    if recorded and recorded != (found or digest_of(name)):
        raise InputError(
            f"The {role} '{name}' no longer has the weights that the run was trained with. Put those back, "
            f"or set {role} in the run's config.toml to where they lie now: a folder, or NAME@COMMIT."
        )


def _sha256(path: Path) -> str:
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # The Hub's cache names a large file by this very hash.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
