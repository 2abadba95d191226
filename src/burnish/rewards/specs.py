"""What a reward spec means."""

import difflib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.references import absolute_reference, load_object, reference_to
from burnish.errors import InputError
from burnish.rewards import builtin

Spec = str | Callable[..., Any]

_FORMS = {
    "exact": "exact",
    "number": "number",
    "regex": "regex:PATTERN",
    "classifier": "classifier:MODEL:LABEL",
    "model": "model:MODEL",
}


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    reference: str | None
    start: Callable[[str], None] = lambda device: None
    close: Callable[[], None] = lambda: None


def resolve(spec: Spec, *, trust_remote_code: bool) -> Reward:
    """The reward that a spec names, checked as far as is possible without weights."""
    if not isinstance(spec, str):
        return Reward(_name_of(spec), spec, reference_to(spec))
    if spec in ("exact", "number"):
        return Reward(spec, getattr(builtin, spec), spec)

    kind, _, argument = spec.partition(":")
    if not argument or kind in ("exact", "number"):
        raise _unknown(spec)
    if kind == "regex":
        return Reward(kind, builtin.Regex(_compile(argument)), spec)
    if kind in ("classifier", "model"):
        return _model_reward(kind, argument, trust_remote_code)
    try:
        return Reward(re.split("[:.]", spec)[-1], load_object(spec), absolute_reference(spec))
    except InputError as error:
        is_own_code = kind.endswith(".py") or Path(kind).exists() or Path(f"{kind}.py").exists()
        if not is_own_code and (suggestion := _suggestion(kind)):
            raise InputError(f"{str(error).rstrip('.')}.{suggestion}") from error
        raise


def _model_reward(kind: str, argument: str, trust_remote_code: bool) -> Reward:
    # Imported here, so that the other rewards need no torch.
    from burnish.rewards.models import Classifier, RewardModel

    if kind == "model":
        scorer = RewardModel(_absolute(argument), trust_remote_code=trust_remote_code)
        return Reward(kind, scorer, f"model:{scorer.name}", scorer.start, scorer.close)
    model, label = _split_label(argument)
    judge = Classifier(_absolute(model), label, trust_remote_code=trust_remote_code)
    return Reward(kind, judge, f"classifier:{judge.name}:{label}", judge.start, judge.close)


def _split_label(argument: str) -> tuple[str, str]:
    """Folders and labels can both hold colons; the names of Hub models cannot."""
    parts = argument.split(":")
    cuts = range(len(parts), 0, -1)
    cut = next((cut for cut in cuts if Path(":".join(parts[:cut])).expanduser().is_dir()), 1)
    return ":".join(parts[:cut]), ":".join(parts[cut:])


def _absolute(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if model and folder.is_dir() else model


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InputError(f"The pattern of the reward 'regex:{pattern}' is not valid: {error}.") from error


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__))
    return re.sub(r"[^\w.-]+", "_", name.strip("<>"))


def _suggestion(kind: str) -> str:
    close = difflib.get_close_matches(kind.lower(), _FORMS, n=1, cutoff=0.7)
    return f" Did you mean {_FORMS[close[0]]}?" if close else ""


def _unknown(spec: str) -> InputError:
    head = spec.partition(":")[0]
    if head.endswith(".py"):
        return InputError(f"The reward '{spec}' names no function. Write {head}:NAME.")
    forms = ", ".join([*_FORMS.values(), "file.py:name"])
    return InputError(f"Unknown reward '{spec}'.{_suggestion(head)} Use {forms} or package.module:name.")
