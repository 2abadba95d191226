"""Finds a model's files on the Hub or in a folder, and says what to fix if they cannot be read."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from burnish import revisions
from burnish.errors import InputError

_CONFIGS = ("config.json", "adapter_config.json")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' progress bars and load reports; callers check what those would have said."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def absolute(name: str) -> str:
    """A local path in full; a name on the Hub as it is."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def pinned(name: str) -> str:
    """A name that stands for the same files from any directory and at any time."""
    return str(revision_of(name) or absolute(name))


def keep_to_cache(name: str) -> None:
    """For a name that a run recorded without its commit. The cache has the one that was last downloaded."""
    if revisions.split(name) == (name, None) and (cached := _cached_folder(name, None)):
        revisions.keep_to(name, cached.name)


def revision_of(name: str) -> revisions.Revision | None:
    """None for a path."""
    if not (named := revisions.split(name)):
        return None
    cached = _cached_folder(*named)
    return revisions.resolve(*named, "model", cached.name if cached else None)


def source_of(name: str) -> tuple[str, dict[str, Any]]:
    """What to give `from_pretrained`. Only a folder keeps all of transformers away from the network."""
    if not (found := revision_of(name)):
        return name, {}
    if found.failure:
        return str(_cached_folder(found.repo, found.commit)), {}
    return found.repo, {"revision": found.commit}


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    files = (try_to_load_from_cache(repo, each, revision=revision) for each in _CONFIGS)
    return next((Path(each).parent for each in files if isinstance(each, str)), None)


def find_file(name: str, file: str) -> Path | None:
    place, options = source_of(name)
    with reading(name, "config" if file in _CONFIGS else file):
        path = cached_file(place, file, _raise_exceptions_for_missing_entries=False, **options)
    return Path(path) if path else None


def weight_files(name: str, candidates: Collection[str]) -> list[Path]:
    """The first of these files that the model has. If that is an index, the files that it lists."""
    first = next(filter(None, (find_file(name, each) for each in candidates)), None)
    if not first or first.suffix != ".json":
        return [first] if first else []
    with reading(name, "weights"):
        shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
        place, options = source_of(name)
        return [Path(str(cached_file(place, shard, **options))) for shard in shards]


@contextlib.contextmanager
def reading(name: str, part: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except InputError:
        raise
    except Exception as error:  # The loaders raise anything from KeyError to a bare Exception.
        raise InputError(explain(name, part, error)) from error


def hub_failure(name: str) -> str | None:
    found = revision_of(name)
    return found.failure if found else None


def explain(name: str, part: str, error: Exception) -> str:
    path, detail = Path(name), next(iter(str(error).strip().splitlines()), type(error).__name__)
    if "trust_remote_code" in str(error):
        return f"The model '{name}' brings its own code. Read it, then pass --trust-remote-code to run it."
    if (path / "config.toml").is_file():
        return f"'{name}' is a run's folder. Give its model: {path / 'final'}, or one of its checkpoints."
    if path.is_dir() and not any((path / file).is_file() for file in _CONFIGS):
        return f"The folder '{name}' holds no config.json. Give the folder that save_pretrained wrote."
    if isinstance(error, OSError) and (failure := hub_failure(name)):
        return failure
    if not (path.is_dir() or revisions.split(name)):
        return (
            f"Cannot find the model '{name}': it is no folder here, and no name on the Hub. Check the path."
        )
    return f"Cannot load the {part} of '{name}': {detail}"
