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
    return hashlib.sha256(repr(list(_parts(function, {}))).encode("utf-8", "replace")).hexdigest()[:16]


def _parts(found: Any, seen: dict[int, Any]) -> Iterator[str]:
    """`seen` holds on to each object, so that no other can take its id."""
    if isinstance(found, str | int | float | None):
        yield repr(found)
        return
    if id(found) in seen:
        return
    seen[id(found)] = found
    if inspect.ismodule(found):
        if file := _own_file(found):
            yield _without_comments(file)
            reached = [each for each in vars(found).values() if inspect.ismodule(each) or callable(each)]
            yield from (part for each in reached for part in _parts(each, seen))
        return
    module = sys.modules.get(_module_of(found))
    has_file = bool(module and _own_file(module))
    if has_file:
        yield getattr(found, "__qualname__", "")
        yield from _parts(module, seen)
    for each in _held_by(found, with_code=not has_file):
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
    return module is not None and module.__name__ != "__main__" and _own_file(module) is None


def _own_file(module: types.ModuleType) -> str | None:
    """A running script is left out: most of it has nothing to do with the reward."""
    file = vars(module).get("__file__")
    if not isinstance(file, str) or module.__name__.partition(".")[0] in ("__main__", "burnish"):
        return None
    return None if is_installed(file) else file


def _without_comments(file: str) -> str:
    try:
        return ast.dump(ast.parse(Path(file).read_bytes()))
    except (OSError, SyntaxError, ValueError):  # Such as a compiled module.
        return ""
