"""`burnish completion`."""

from typing import Annotated, Literal

from cyclopts import Parameter


def completion(shell: Annotated[Literal["bash", "zsh", "fish"], Parameter(metavar="")], /) -> None:
    """Print a script that completes burnish's commands and flags. Source it from your shell's start-up file.

    Parameters
    ----------
    shell
        The shell to write it for.
    """
    from burnish.cli import build_app

    print(build_app().generate_completion(shell=shell))
