"""A model in another run's folder is pruned or replaced when that run goes on, so a run keeps its own."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from burnish.data.exposure import inherited_by
from burnish.runlog.files import appearing
from burnish.runlog.manifest import MANIFEST
from burnish.runlog.run import MODELS, RESUME, Run, run_holding


def places_for(models: Iterable[str], run: Run) -> dict[str, str]:
    """From the path of each model that another run holds to where this run keeps it. Both are absolute."""
    places: dict[str, str] = {}
    for path in dict.fromkeys(Path(model).resolve() for model in models):
        if (lender := run_holding(path)) and lender.folder != run.folder.resolve():
            place = run.folder.resolve() / MODELS / f"{lender.folder.name}-{path.name}"
            places[str(path)] = f"{place}-{len(places)}" if str(place) in places.values() else str(place)
    return places


def keep(places: dict[str, str]) -> None:
    for source, place in places.items():
        Path(place).parent.mkdir(exist_ok=True)
        with appearing(Path(place)) as draft:
            shutil.copytree(
                source, draft, ignore=shutil.ignore_patterns(RESUME, MANIFEST), copy_function=_share
            )
            inherited_by(source).write(draft)


def _share(source: str, target: str) -> None:
    """Linked weights take no room for as long as both runs have them."""
    if source.endswith(".safetensors"):
        with contextlib.suppress(OSError):
            os.link(source, target)
    if not Path(target).exists():
        shutil.copyfile(source, target)
