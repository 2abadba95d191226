"""What a reward spec means."""

import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.references import REWARD_FORMS, absolute_reference, load_object, names_code, reference_to
from burnish.errors import InputError, suggestion
from burnish.extras import require_extra
from burnish.rewards import builtin
from burnish.rewards.conventions import Convention
from burnish.rewards.versions import version_of

Spec = str | Callable[..., Any]

# The library that each needs. They run where a user's own functions do.
_VERIFIERS = {"math": "math_verify", "gym": "reasoning_gym"}


@dataclass(frozen=True)
class Host:
    """Where a reward's model is to run."""

    device: str
    dtype: str = "float32"
    load_language_model: Any = None


@dataclass(frozen=True)
class Judging:
    rubric: str = ""
    url: str | None = None
    concurrency: int = 1
    seconds: float | None = None


@dataclass(frozen=True)
class Reward:
    function: Callable[..., Any]
    reference: str | None
    start: Callable[[Host], None] = lambda host: None
    close: Callable[[], None] = lambda: None
    model: str | None = None
    is_served: bool = False


class Description:
    """What the trainer knows of a reward, whichever process holds its function."""

    def __init__(self, reward: Reward, name: str) -> None:
        self.convention = Convention(reward.function, name)
        self.reference = reward.reference
        self.version = version_of(reward.function)


def name_of(spec: Spec) -> str:
    if isinstance(spec, str):
        return re.split("[:.]", spec)[-1] if is_users_code(spec) else spec.partition(":")[0]
    while isinstance(spec, functools.partial) and not hasattr(spec, "__name__"):
        spec = spec.func
    name = str(getattr(spec, "__name__", type(spec).__name__))
    return re.sub(r"[^\w.-]+", "_", name.strip("<>"))


def is_users_code(spec: Spec) -> bool:
    return not isinstance(spec, str) or names_code(spec)


def can_hang(spec: Spec) -> bool:
    return is_users_code(spec) or spec in _VERIFIERS


def portable(spec: Spec, name: str) -> Spec:
    """A reward as a worker gets it."""
    if isinstance(spec, str) and spec in _VERIFIERS:
        require_extra(_VERIFIERS[spec], spec, f"The reward '{spec}'")
        return f"burnish.rewards.verifiable:{spec}"
    if not isinstance(spec, str):
        Convention(spec, name)  # Refuses a model before its weights are copied.
    return importable(spec)


def importable(spec: Spec) -> Spec:
    """Any code of a user's, as another process gets it: text to import, or else a callable to copy."""
    if isinstance(spec, str):
        location, script = spec.rpartition(":")[0], getattr(sys.modules.get("__main__"), "__file__", None)
        is_script = script and Path(location).expanduser().resolve() == Path(script).resolve()
        # Importing the running script would run it again.
        return load_object(spec) if is_script or location == "__main__" else spec
    return reference_to(spec) or spec


def load(spec: Spec, name: str) -> tuple[Callable[..., Any], Description]:
    """A worker's side of `portable`."""
    reward = resolve(spec, trust_remote_code=False)
    return reward.function, Description(reward, name)


def resolve(spec: Spec, *, trust_remote_code: bool, judging: Judging | None = None) -> Reward:
    """The reward that a spec names, checked as far as is possible without weights."""
    if not isinstance(spec, str):
        return Reward(spec, reference_to(spec))
    if spec in ("exact", "number"):
        return Reward(getattr(builtin, spec), spec)
    if spec == "choice":
        return Reward(builtin.Choice(), spec)
    if spec in _VERIFIERS:
        return Reward(load_object(str(portable(spec, spec))), spec)

    kind, _, argument = spec.partition(":")
    if re.fullmatch(r"format(:[\w-]+)?", spec):
        return Reward(builtin.Format(argument or "think"), spec)
    if kind == "overlong":
        return Reward(_overlong(argument), spec)
    if not argument or kind == "format" or REWARD_FORMS.get(kind) == kind:
        raise _unknown(spec)
    if kind == "regex":
        return Reward(builtin.Regex(_compile(argument)), spec)
    if kind == "judge":
        return _judge(argument, judging or Judging(), trust_remote_code)
    if kind in ("classifier", "model"):
        return _model_reward(kind, argument, trust_remote_code)
    try:
        return Reward(load_object(spec), absolute_reference(spec))
    except InputError as error:
        is_own_code = kind.endswith(".py") or Path(kind).exists() or Path(f"{kind}.py").exists()
        if not is_own_code and (hint := _suggestion(kind)):
            raise InputError(f"{str(error).rstrip('.')}.{hint}") from error
        raise


def _judge(name: str, judging: Judging, trust_remote_code: bool) -> Reward:
    if judging.url:
        from burnish.rewards.judges.served import ServedJudge

        served = ServedJudge(name, judging.rubric, judging.url, judging.concurrency, judging.seconds)
        return Reward(served, f"judge:{name}", lambda _: served.start(), served.close, is_served=True)
    from burnish.model.locating import pinned
    from burnish.rewards.judges.local import LocalJudge

    judge = LocalJudge(pinned(_absolute(name)), judging.rubric, trust_remote_code=trust_remote_code)
    return Reward(
        judge,
        f"judge:{judge.name}",
        lambda host: judge.start(host.load_language_model),
        judge.close,
        judge.name,
    )


def _model_reward(kind: str, argument: str, trust_remote_code: bool) -> Reward:
    # Imported here, so that the other rewards need no torch.
    from burnish.model.locating import pinned
    from burnish.rewards.models import Classifier, RewardModel

    scorer: RewardModel | Classifier
    if kind == "model":
        scorer = RewardModel(pinned(_absolute(argument)), trust_remote_code=trust_remote_code)
        reference = f"model:{scorer.name}"
    else:
        model, label = _split_label(argument)
        scorer = Classifier(pinned(_absolute(model)), label, trust_remote_code=trust_remote_code)
        reference = f"classifier:{scorer.name}:{label}"
    return Reward(
        scorer, reference, lambda host: scorer.start(host.device, host.dtype), scorer.close, scorer.name
    )


def _split_label(argument: str) -> tuple[str, str]:
    """Folders and labels can both hold colons; the names of Hub models cannot."""
    parts = argument.split(":")
    cuts = range(len(parts), 0, -1)
    cut = next((cut for cut in cuts if Path(":".join(parts[:cut])).expanduser().is_dir()), 1)
    return ":".join(parts[:cut]), ":".join(parts[cut:])


def _absolute(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if model and folder.is_dir() else model


def _overlong(argument: str) -> builtin.Overlong:
    lengths = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", argument)
    if not lengths or int(lengths[1]) >= int(lengths[2]):
        raise InputError(
            "Write overlong:SOFT:HARD, as in overlong:200:256. The penalty starts past SOFT tokens, and is "
            "-1 at HARD, which must be more."
        )
    return builtin.Overlong(int(lengths[1]), int(lengths[2]))


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InputError(f"The pattern of the reward 'regex:{pattern}' is not valid: {error}.") from error


def _suggestion(kind: str) -> str:
    return suggestion(kind.lower(), REWARD_FORMS, REWARD_FORMS.__getitem__, cutoff=0.7)


def _unknown(spec: str) -> InputError:
    head = spec.partition(":")[0]
    if head.endswith(".py"):
        return InputError(f"The reward '{spec}' names no function. Write {head}:NAME.")
    forms = ", ".join([*REWARD_FORMS.values(), "file.py:name"])
    return InputError(f"Unknown reward '{spec}'.{_suggestion(head)} Use {forms} or package.module:name.")
