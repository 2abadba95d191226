"""`burnish grpo` and the other methods' commands, each made from its settings class on first use."""

from typing import Any

from cyclopts import App

from burnish.cli.flags import training_app
from burnish.config.methods import SETTINGS


def __getattr__(method: str) -> App:
    if method not in SETTINGS:
        raise AttributeError(method)

    def start(**flags: Any) -> None:
        from burnish.api import train

        train(SETTINGS[method](**flags))

    return training_app(SETTINGS[method], start)
