"""All the stand-ins at once, so that a whole run takes the GPU's path on a CPU."""

import contextlib
from unittest.mock import patch

from device.capture import captured
from device.flash import flash_on_the_cpu
from device.interpreter import fresh_verdicts, interpreted

from burnish.model.kernel import pieces
from burnish.model.language_model import LanguageModel
from burnish.model.scorer import Scorer

ALL_PIECES = {"norm", "rotation", "SwiGLU", "varlen attention", "paged attention", "graphs"}


@contextlib.contextmanager
def rehearsed(device="cpu"):
    """On a real GPU, nothing is stood in for."""
    with contextlib.ExitStack() as stack:
        for context in (interpreted, captured, flash_on_the_cpu) if device == "cpu" else (fresh_verdicts,):
            stack.enter_context(context())
        # A model is admitted before it moves, where no piece is offered.
        for kind in (LanguageModel, Scorer):
            stack.enter_context(patch.object(kind, "__init__", pieces.withheld()(kind.__init__)))
        yield
