"""Resolves a name on the Hugging Face Hub to a commit, with one request that is never repeated.

Every later read names that commit, or the cache if the Hub gave no answer. So a branch that moves cannot mix
two versions, and an outage costs none of the client's minutes of backing off.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.errors import InputError

_NAME = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?")
_COMMIT = re.compile("[0-9a-f]{40}")
_SECONDS_BEFORE_THE_CACHE = 5


Asked = tuple[str, str | None, str]
"""A repository, a revision, and the kind of repository."""


@dataclass(frozen=True)
class Revision:
    repo: str
    commit: str
    failure: str | None = None
    """Why the Hub cannot be used. The cache then serves what it has."""

    def __str__(self) -> str:
        return f"{self.repo}@{self.commit}"


_resolved: dict[Asked, Revision] = {}


def split(name: str) -> tuple[str, str | None] | None:
    """The repository and the revision, unless `name` is a path."""
    found = None if Path(name).exists() else _NAME.fullmatch(name)
    return (found["repo"], found["revision"]) if found else None


def without_commits(value: Any) -> Any:
    """A setting as it was before its names were resolved."""
    if isinstance(value, list):
        return list(map(without_commits, value))
    return re.sub(f"@{_COMMIT.pattern}", "", value) if isinstance(value, str) else value


def forget() -> None:
    """Before each command, so that a Python session sees a branch move."""
    _resolved.clear()


def commits() -> dict[Asked, str]:
    """Of all that this process has resolved."""
    return {asked: found.commit for asked, found in _resolved.items()}


def require_same(by_process: Sequence[dict[Asked, str]]) -> None:
    """A process that got no answer from the Hub has taken what its cache had."""
    first: dict[Asked, str] = {}
    for asked, commit in (each for found in by_process for each in found.items()):
        if first.setdefault(asked, commit) != commit:
            raise InputError(
                f"The processes have different commits of '{asked[0]}', {first[asked]} and {commit}. "
                f"Give one of them, as {asked[0]}@COMMIT."
            )


def keep_to(repo: str, commit: str) -> None:
    """Has a model's bare name stand for this commit, wherever its branch is now."""
    _resolved[repo, None, "model"] = resolve(repo, commit, "model", commit)


def resolve(repo: str, revision: str | None, kind: str, cached: str | None) -> Revision:
    """`kind` is model or dataset. `cached` is the commit that the cache has for this revision."""
    if (repo, revision, kind) not in _resolved:
        found = _resolved[repo, revision, kind] = _ask(repo, revision, kind, cached)
        _resolved.setdefault((repo, found.commit, kind), found)
    return _resolved[repo, revision, kind]


def _ask(repo: str, revision: str | None, kind: str, cached: str | None) -> Revision:
    import huggingface_hub as client
    from huggingface_hub.errors import RemoteEntryNotFoundError

    file = "config.json" if kind == "model" else "README.md"
    place: dict[str, Any] = {"repo_type": kind, "revision": revision}
    seconds = _SECONDS_BEFORE_THE_CACHE if cached else client.constants.HF_HUB_ETAG_TIMEOUT
    try:
        try:
            commit = client.get_hf_file_metadata(
                client.hf_hub_url(repo, file, **place), timeout=seconds
            ).commit_hash
        except RemoteEntryNotFoundError as error:
            commit = error.response.headers.get("X-Repo-Commit")
        if not _COMMIT.fullmatch(commit or ""):
            raise ConnectionError("the answer names no commit")
        if commit not in (cached, revision):  # Only a download tells the cache where a branch points.
            with contextlib.suppress(RemoteEntryNotFoundError):
                client.hf_hub_download(repo, file, **place)
    except Exception as error:  # The client passes on those of its HTTP library, which varies.
        failure = _explain(repo, revision, "model" if kind == "model" else "data set", error)
        if not cached:
            raise InputError(failure) from error
        return Revision(repo, cached, failure)
    return Revision(repo, str(commit))


def _explain(repo: str, revision: str | None, kind: str, error: Exception) -> str:
    from huggingface_hub import errors

    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return (
            f"The {kind} '{repo}' is gated. Ask for access on its page on the Hugging Face Hub, "
            "and run `hf auth login` with that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The {kind} '{repo}' has no revision '{revision}'. After @, give a branch, a tag or a commit."
    if isinstance(error, errors.HFValidationError) or status in (400, 401, 403, 404):
        return (
            f"Cannot find the {kind} '{repo}': it is no folder here, and the Hugging Face Hub has none of "
            "that name. Check the spelling, and run `hf auth login` if it is private."
        )
    missing = f"Cannot find the {kind} '{repo}': it is no folder here, the cache does not have all of it, and"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{missing} HF_HUB_OFFLINE is set. Unset that once, to download it."
    cause = f"status {status}" if status else type(error).__name__
    return f"{missing} the Hugging Face Hub cannot be reached ({cause}). Check the network, or try later."
