"""`burnish export`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from burnish.cli.common import Checkpoint, Switch
from burnish.config.target import find_target
from burnish.display.text import inert
from burnish.errors import InputError


def export(
    run: Path,
    /,
    *,
    out: Annotated[Path, Parameter(metavar="DIR")],
    checkpoint: Checkpoint = "best",
    trust_remote_code: Switch = None,
) -> None:
    """Write a run's model as an ordinary one: adapter merged, with its tokenizer and a model card.

    Parameters
    ----------
    run
        The run's folder, or one of its checkpoints.
    out
        A new folder for the model.
    checkpoint
        Which weights.
    trust_remote_code
        Run Python code that comes with the model.
    """
    target, out = find_target(str(run), checkpoint), out.expanduser()
    if not target.run:
        raise InputError(f"{run} holds no run. Give the folder that was its --out, or a checkpoint in it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out.")

    from burnish.inference.exporting import write_model
    from burnish.inference.weights import as_trained

    with as_trained(target):
        write_model(target, out.resolve(), bool(trust_remote_code))
    print(inert(f"Exported {target} to {out}. Its card is {out / 'README.md'}."))
