"""Writes that a crash or a power cut leaves either whole or undone."""

import contextlib
import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from burnish.errors import BurnishError

UNFINISHED = ".unfinished"
REPLACED = ".replaced"
# These differ from one saving to the next, whether or not anyone has touched them.
_WRITTEN_ANEW = re.compile(
    r"(adapter/)?((adapter_)?model(-[-0-9of]+)?\.safetensors(\.index\.json)?|(adapter|tokenizer)_config\.json)"
    r"|resume/.*|manifest\.json|trainer_state\.json"
)


def write_atomically(path: Path, text: str) -> None:
    with appearing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


@contextlib.contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which takes the name `path` once it is all on disk."""
    draft, old = _hidden(path, UNFINISHED), _hidden(path, REPLACED)
    _delete(draft)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            sync(written)
        if path.is_dir():
            _delete(old)
            path.rename(old)
        draft.replace(path)
        sync(path.parent)
        _delete(old)
    finally:
        _delete(draft)


def keep_users_files(old: Path, draft: Path) -> None:
    """Carry into the draft of a model's folder whatever the user has added to the old one or edited there."""
    for path in sorted(old.rglob("*")):
        name, new = path.relative_to(old), draft / path.relative_to(old)
        if _WRITTEN_ANEW.fullmatch(name.as_posix()) or (path.is_dir() and not path.is_symlink()):
            continue
        if new.is_file():
            if filecmp.cmp(path, new, shallow=False):
                continue
            names = (f"{name}.old-{number}" for number in itertools.count(1))
            new = draft / next(each for each in names if not (old / each).exists())
        new.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, new, follow_symlinks=False)


@contextlib.contextmanager
def explained_writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # For a full disk, safetensors and tokenizers raise types of their own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        cause = getattr(error, "strerror", None) or error
        fix = "Check its permissions" if isinstance(error, PermissionError) else "Make room there"
        raise BurnishError(f"Cannot write to {folder}: {cause}. {fix}.") from error


def was_left_unfinished(path: Path) -> bool:
    return _hidden(path, UNFINISHED).exists()


def remove(folder: Path) -> None:
    """Rename first, so that a half-deleted folder is never taken for a whole one."""
    doomed = _hidden(folder, UNFINISHED)
    _delete(doomed)
    folder.rename(doomed)
    _delete(doomed)


def recover(folder: Path) -> None:
    """Clear away what a crash left half done, and put back what it left without its replacement."""
    for old in folder.glob(f".*{REPLACED}"):
        path = old.with_name(old.name[1:].removesuffix(REPLACED))
        if not path.exists():
            old.rename(path)
        _delete(old)
    for draft in folder.glob(f".*{UNFINISHED}"):
        _delete(draft)


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
