"""Tells whether a reward function is still the one that gave a run's earlier scores."""

import ast
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.config.references import is_installed


def version_of(function: Any) -> str:
    """A digest of its code and of the user's modules that it reaches. Comments and paths play no part."""
    return hashlib.sha256(repr(list(_parts(function, set()))).encode("utf-8", "replace")).hexdigest()[:16]


def _parts(found: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(found, str | int | float | None):
        yield repr(found)
        return
    if id(found) in seen:
        return
    seen.add(id(found))
    if source := _own_source(found if inspect.ismodule(found) else sys.modules.get(_module_of(found))):
        module, text = source
        yield getattr(found, "__qualname__", "")
        if id(module) not in seen or module is found:
            seen.add(id(module))
            yield text
            reached = [each for each in vars(module).values() if inspect.ismodule(each) or callable(each)]
            yield from (part for each in reached for part in _parts(each, seen))
    for each in _held_by(found, with_code=not source):
        yield from _parts(each, seen)


def _held_by(found: Any, with_code: bool) -> list[Any]:
    """Lists and dicts are left out, since they are how a function keeps its state."""
    if isinstance(found, tuple):
        return list(found)
    if isinstance(found, functools.partial):
        return [found.func, found.args, *found.keywords.values()]
    if isinstance(found, types.MethodType):
        return [found.__func__]
    if isinstance(found, types.CodeType):
        return [found.co_code.hex(), found.co_names, found.co_consts]
    if isinstance(found, types.FunctionType) and not _is_library(found):
        names = inspect.getclosurevars(found)
        code = [found.__code__, *names.globals.values()] if with_code else []
        return [*code, found.__defaults__, *names.nonlocals.values()]
    if callable(found) and not (inspect.isclass(found) or _is_library(found)):
        return [type(found).__call__]
    return []


def _module_of(found: Any) -> str:
    return str(getattr(found, "__module__", ""))


def _is_library(found: Any) -> bool:
    module = sys.modules.get(_module_of(found))
    return module is not None and module.__name__ != "__main__" and _own_source(module) is None


def _own_source(module: types.ModuleType | None) -> tuple[types.ModuleType, str] | None:
    """A running script is left out: most of it has nothing to do with the reward."""
    file = vars(module).get("__file__") if module else None
    if module is None or not file or module.__name__.partition(".")[0] in ("__main__", "burnish"):
        return None
    if is_installed(Path(file)):
        return None
    try:
        return module, ast.dump(ast.parse(Path(file).read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return None
