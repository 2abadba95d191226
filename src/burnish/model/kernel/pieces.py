"""Decides which pieces of the GPU path run. None does until it has passed a check on the user's device.

A piece is checked when it first meets a case, such as a head size in a dtype, and that verdict never
changes: a layer that is computed again in the backward pass must take the way that it took at first.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from burnish.errors import BurnishError
from burnish.model.device import is_out_of_memory

log = logging.getLogger("burnish")

SWITCH = "BURNISH_GPU_KERNELS"
DEVICE_TYPES = {"cuda"}
RAN = "ran"
# Of a row's norm, against float64 on the same inputs. bfloat16 rounds each number by up to 0.4%.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}

_faults: dict[tuple[str, Hashable], str | None] = {}
_withdrawn: dict[str, str] = {}
_withheld: list[tuple[str, ...]] = []
outcomes: dict[str, str] = {}
"""For each piece that this run has asked for, `RAN` or why it fell back."""


class Mismatch(Exception):
    """A piece's result is not that of its plain twin."""


def is_offered(device: torch.device) -> bool:
    return device.type in DEVICE_TYPES and os.environ.get(SWITCH) != "0"


def passes(piece: str, case: Hashable, check: Callable[[], None]) -> bool:
    """Whether the piece may serve this case. `check` raises if not, and runs once a process.

    It starts with gradients on and autocast off, whatever surrounds the call. It must draw its inputs from a
    generator of its own.
    """
    if any(not names or piece in names for names in _withheld):
        return False
    if (piece, case) not in _faults and piece not in _withdrawn:
        _faults[piece, case] = fault_in(check)
    fault = _withdrawn.get(piece) or _faults[piece, case]
    if outcomes.get(piece, RAN) == RAN:
        outcomes[piece] = fault or RAN
        if fault:
            log.warning("GPU path: %s is off, and plain torch does its work: %s.", piece, fault)
    return fault is None


def withdraw(piece: str, reason: str) -> None:
    """For a piece that passed alone and fails in a model. Only between passes."""
    _withdrawn[piece] = reason
    passes(piece, None, lambda: None)


@contextlib.contextmanager
def withheld(*names: str) -> Iterator[None]:
    """Meanwhile these pieces do not run, or none does, and nothing is said or recorded of that."""
    _withheld.append(names)
    try:
        yield
    finally:
        _withheld.pop()


def fault_in(check: Callable[[], None]) -> str | None:
    """What went wrong, as the end of a sentence."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # Inside a checkpointed layer, what the check saves must not count as that layer's.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        for device_type in DEVICE_TYPES:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        try:
            check()
        except Mismatch as error:
            return str(error)
        except Exception as error:  # A compiler, a driver or a missing library may raise anything.
            if is_out_of_memory(error) or _poisons_the_device(error):
                raise
            detail = next(iter(str(error).strip().splitlines()), "").rstrip(".")
            return f"it failed with {type(error).__name__}: {detail:.120}"
    return None


def require_close(actual: Tensor, expected: Tensor, what: str, tolerance: float | None = None) -> None:
    """Row by row, so that one wrong row shows among many. The default suits the dtype of `actual`."""
    tolerance = tolerance or TOLERANCES[actual.dtype]
    if actual.shape != expected.shape:
        raise Mismatch(f"its {what} has the shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = (each.detach().cpu().double() for each in (actual, expected))
    sizes = expected.norm(dim=-1)
    # A row that is nearly zero is the difference of larger numbers, and has their rounding.
    error = float(((actual - expected).norm(dim=-1) / sizes.clamp(min=sizes.mean() / 4 + 1e-30)).max())
    if not error <= tolerance:
        raise Mismatch(f"its {what} is off by {error:.1e} in the self-check")


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Around a run. After an illegal access nothing more can run on the device, so nothing can fall back."""
    outcomes.clear()
    try:
        yield
    except RuntimeError as error:
        if not _poisons_the_device(error) or os.environ.get(SWITCH) == "0":
            raise
        raise BurnishError(
            f"The GPU stopped on an error: {str(error).strip().splitlines()[0].rstrip('.')}. "
            f"To run without burnish's own GPU code, set {SWITCH}=0 in the environment."
        ) from error
    finally:
        _withdrawn.clear()  # What failed in this run's models may be sound in the next run's.


def _poisons_the_device(error: Exception) -> bool:
    phrases = ("illegal memory access", "illegal instruction", "misaligned address", "launch failure")
    return any(phrase in str(error) for phrase in phrases)
