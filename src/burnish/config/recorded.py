"""Reads the settings of a run back from its folder."""

from pathlib import Path
from typing import Any

from burnish.config.recipe import find_method, override, read_recipe
from burnish.config.settings import Settings
from burnish.errors import InputError
from burnish.runlog.run import Run, config_path


def recorded_values(run: Run) -> tuple[str, dict[str, Any]]:
    """The run's method and its settings, unchecked. Files in the run's folder have moved with it."""
    if not config_path(run).is_file():
        inside = config_path(Run(run.folder.parent)).is_file()
        fix = f"Give the run itself: {run.folder.parent}" if inside else "Give the folder that was its --out."
        raise InputError(f"{run.folder} holds no run: it has no config.toml. {fix}")
    name, values = read_recipe(config_path(run))
    home = Path(str(values.get("out", run.folder)))

    def here(source: Any) -> Any:
        inside = isinstance(source, str) and Path(source).is_relative_to(home)
        return str(run.folder / Path(source).relative_to(home)) if inside else source

    values |= {"out": str(run.folder), "data": here(values.get("data"))}
    if isinstance(values.get("eval"), dict):
        values["eval"] = {name: here(source) for name, source in values["eval"].items()}
    return name, values


def recorded_settings(run: Run, changes: dict[str, Any], method: Any = None) -> tuple[Settings, Any]:
    """The run's settings, and its method's class if that is a user's own."""
    name, values = recorded_values(run)
    if method is None and is_unnamed(name):
        raise InputError(
            f"The method {name} has no import path. Use burnish.resume(run, method={name[1:-1]})."
        )
    settings_class, method = (method.Settings, method) if method else find_method(name)

    recorded = values.get("reward", [])
    if "reward" not in changes and (lost := [each for each in recorded if is_unnamed(each)]):
        raise InputError(
            f"The reward {lost[0]} has no import path, so give all the run's rewards again from Python: "
            "burnish.resume(run, reward=[...])."
        )
    rewards = {"reward": changes.pop("reward")} if "reward" in changes else {}
    return settings_class(**override(values, changes) | rewards), method


def is_unnamed(reference: Any) -> bool:
    """Whether this stands for an object that has no import path."""
    return str(reference).startswith("<")
