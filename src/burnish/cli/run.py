"""`burnish run`."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from burnish.cli.flags import with_flags
from burnish.config.recipe import find_method, override, read_recipe


def run(recipe: Path, /, *flags: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> None:
    """Train from a recipe file.

    Parameters
    ----------
    recipe
        A TOML file with `method` and that method's settings. A run's config.toml is one.
    flags
        Any of the method's flags, which override the recipe.
    """
    from burnish.api import train

    name, values = read_recipe(recipe)
    settings, method = find_method(name)
    parser = App(
        name="burnish run",
        default_command=with_flags(settings, dict),
        print_error=False,
        exit_on_error=False,
        result_action="return_value",
    )
    train(settings(**override(values, parser(flags))), method=method)
