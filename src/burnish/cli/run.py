"""`burnish run`."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from burnish.cli.flags import with_flags
from burnish.config.recipe import find_method, read_recipe
from burnish.config.recorded import recorded_recipe
from burnish.config.trust import require_allowed
from burnish.runlog.run import CONFIG, Run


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

    found = read_recipe(recipe)
    if found.is_of_a_run and recipe.name == CONFIG:
        found = recorded_recipe(Run(recipe.parent))
        used = found.values | {"method": found.method}
        used |= {"reward": []} if any(each.partition("=")[0] == "--reward" for each in flags) else {}
        require_allowed(Run(recipe.parent), used, "--trust-remote-code" in flags)
    settings, method = find_method(found.method)
    parser = App(
        name="burnish run",
        default_command=with_flags(settings, dict),
        print_error=False,
        exit_on_error=False,
        result_action="return_value",
    )
    train(settings(**found.changed(parser(flags))), method=method)
