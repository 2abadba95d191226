"""A checkpoint's list of its files and their hashes, by which damage is found before anything loads."""

import hashlib
import json
from pathlib import Path

MANIFEST = "manifest.json"


def write_manifest(folder: Path, format_number: int) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = {path.relative_to(folder).as_posix(): _hash(path) for path in files}
    text = json.dumps({"format": format_number, "sha256": hashes}, indent=2)
    (folder / MANIFEST).write_text(text, encoding="utf-8")


def find_damage(folder: Path) -> str | None:
    """The first thing wrong with a checkpoint, or None if it is as it was written."""
    try:
        hashes = dict(json.loads((folder / MANIFEST).read_bytes())["sha256"])
    except (FileNotFoundError, NotADirectoryError):
        return f"{MANIFEST} is missing"
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        hashes = {}
    if not hashes:
        return f"{MANIFEST} cannot be read"
    for name, expected in hashes.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        try:
            if _hash(folder / name) != expected:
                return f"{name} is not as it was written"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None


def foreign_files(folder: Path) -> list[Path]:
    """Those in a checkpoint that it was not written with. Hidden ones are a file manager's."""
    try:
        written = {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["sha256"]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return [path for path in files if path.relative_to(folder).as_posix() not in written]


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
