"""Imports what an optional extra installs, or says how to install it."""

import importlib
import importlib.util
from typing import Any

from burnish.errors import InputError


def require_extra(module: str, extra: str, who: str) -> None:
    """For a module that is slow to import, or that another process will import."""
    if importlib.util.find_spec(module) is None:
        raise _missing(module, extra, who)


def import_extra(module: str, extra: str, who: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if error.name and module.startswith(error.name):
            raise _missing(module, extra, who) from error
        raise InputError(f"{who} needs {module}, which fails to import: {error}. Reinstall it.") from error


def _missing(module: str, extra: str, who: str) -> InputError:
    package = module.partition(".")[0].replace("_", "-")
    return InputError(
        f"{who} needs {package}, of burnish's extra '{extra}'. Install it: pip install {package}"
    )
