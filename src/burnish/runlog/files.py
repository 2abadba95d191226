"""Writes that a crash or a power cut leaves either whole or undone."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

UNFINISHED = ".unfinished"


def write_atomically(path: Path, text: str) -> None:
    with appearing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which takes the name `path` once it is all on disk."""
    draft = _unfinished(path)
    _delete(draft)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            sync(written)
        if path.is_dir():
            remove(path)
        draft.replace(path)
        sync(path.parent)
    finally:
        _delete(draft)


def remove(folder: Path) -> None:
    """Rename first, so that a half-deleted folder is never taken for a whole one."""
    doomed = _unfinished(folder.with_name(f"{folder.name}.old"))
    _delete(doomed)
    folder.rename(doomed)
    _delete(doomed)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _unfinished(path: Path) -> Path:
    return path.with_name(f".{path.name}{UNFINISHED}")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
