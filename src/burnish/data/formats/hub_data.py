"""Notes which files of the cache hold a Hub data set's split, so that it can be read without the Hub.

The cache alone cannot tell a whole split from some of its shards, nor which split a name stood for.
"""

import contextlib
import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from burnish import revisions
from burnish.errors import InputError
from burnish.json_values import json_in
from burnish.runlog.files import write_atomically


@dataclass
class Split:
    """One that is on this machine."""

    copies: list[str]
    names: list[str]
    """Those of the files that were copied, if they are text. Otherwise the copies are Arrow files."""
    siblings: list[str]
    """The names of all the splits."""
    commit: str | None = None


def resolve(place: str, choices: list[str]) -> revisions.Revision | None:
    """None for a folder."""
    if not (named := revisions.split(place)):
        return None
    cached = _noted(place, choices)
    return revisions.resolve(*named, "dataset", cached.commit if cached else None)


def recalled(revision: revisions.Revision, choices: list[str]) -> Split | None:
    split = _noted(str(revision), choices)
    if not split and revision.failure:
        raise InputError(revision.failure)
    return split


def note(split: Split, place: str, revision: revisions.Revision, choices: list[str]) -> None:
    split.commit = revision.commit
    with contextlib.suppress(OSError):  # A cache that others share may be read-only.
        for name in {place, str(revision)}:
            _path(name, choices).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(_path(name, choices), json.dumps(asdict(split)))


def _noted(place: str, choices: list[str]) -> Split | None:
    path = _path(place, choices)
    stored = json_in(path.read_bytes()) if path.is_file() else None
    split = Split(**stored) if isinstance(stored, dict) else None
    return split if split and all(Path(each).is_file() for each in split.copies) else None


def _path(place: str, choices: list[str]) -> Path:
    from huggingface_hub import constants

    key = hashlib.sha256(json.dumps([place, *choices]).encode()).hexdigest()[:32]
    return Path(constants.HF_ASSETS_CACHE, "burnish", f"{key}.json")
