"""Recipes: settings as TOML. A run's config.toml is one, with a record of the versions that ran it."""

import io
import platform
import tomllib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from burnish.config.grpo import CHOICES
from burnish.config.methods import SETTINGS
from burnish.config.options import suggestion
from burnish.config.references import load_object
from burnish.config.settings import Settings
from burnish.errors import InputError
from burnish.text import as_text

FORMAT = 1
"""Of recipes and of the run folder as a whole."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        # Read whole, since a recipe may come through a pipe.
        with as_text(io.BytesIO(path.read_bytes()), f"The recipe {path}") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"The recipe {path} is not valid TOML: {error}.") from None


def read_recipe(path: Path) -> tuple[str, dict[str, Any]]:
    """The method's name and its settings, unchecked."""
    values = read_toml(path)
    written_as = values.pop("format", FORMAT)
    if written_as not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {written_as}, and this burnish reads up to {FORMAT}. Upgrade it."
        )
    values.pop("versions", None)
    if "method" not in values:
        raise InputError(f'The recipe {path} names no method. Add a line such as: method = "grpo"')
    return str(values.pop("method")), {key.replace("-", "_"): value for key, value in values.items()}


def find_method(name: str) -> tuple[type[Settings], Any]:
    """The settings class of a recipe's method, and the method's class if it is a user's own."""
    if ":" in name:
        own = load_object(name)
        if not hasattr(own, "Settings"):
            raise InputError(f"{name} is no method. Derive it from burnish.OnlineMethod or OfflineMethod.")
        return own.Settings, own
    if name not in SETTINGS:
        hint = suggestion(name.lower(), SETTINGS) or f" The methods are {', '.join(SETTINGS)}."
        raise InputError(f"There is no method '{name}'.{hint}")
    return SETTINGS[name], None


def override(recipe: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply flags to a recipe. A new length or preset replaces what the recipe's own one decided."""
    displaced = {"steps": ("epochs",), "epochs": ("steps",), "preset": CHOICES, "reward": ("reward_weights",)}
    displaced["task"] = ("data", "eval", "reward", "reward_weights")
    dropped = {
        key for name, value in changes.items() if value != recipe.get(name) for key in displaced.get(name, ())
    }
    return {key: value for key, value in recipe.items() if key not in dropped} | changes


def to_toml(method: str, settings: Settings) -> str:
    values = {name: value for name, value in settings if value is not None and name != "dry_run"}
    return tomli_w.dumps({"format": FORMAT, "method": method, **values, "versions": versions()})


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("burnish", "torch", "transformers")}
    return packages | {"python": platform.python_version()}
