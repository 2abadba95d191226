"""Picks the device and the precision."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from burnish import launcher
from burnish.errors import InputError


def pick_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"--device {name} names no device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    present = (
        accelerator
        and accelerator.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    )
    if device.type != "cpu" and not present:
        raise InputError(f"--device {name}: torch sees no such device here. Leave --device out to pick one.")
    return device


def claim(device: torch.device) -> None:
    """Give each of a machine's processes an accelerator of its own."""
    if device.type == "cpu" or launcher.count() == 1:
        return
    if device.index is not None or launcher.local_count() > torch.accelerator.device_count():
        raise InputError(
            f"{launcher.local_count()} processes cannot share --device {device}: each needs its own, and "
            f"there are {torch.accelerator.device_count()}. Lower --nproc-per-node, and name no number."
        )
    torch.accelerator.set_device_index(launcher.local_rank())


def total_memory(device: torch.device) -> float:
    """The bytes that fall to one process. Never what is free, which would change from run to run."""
    backend: Any = torch.get_device_module(device)
    if device.type == "mps":
        return backend.recommended_max_memory()
    if device.type != "cpu":
        return backend.get_device_properties(device).total_memory
    containers = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    limits = [
        int(text) for each in containers if each.is_file() and (text := each.read_text()).strip().isdigit()
    ]
    return min([psutil.virtual_memory().total, *limits]) / launcher.local_count()


def pick_dtype(name: str, device: torch.device) -> str:
    """The precision of the arithmetic. Trained weights are kept in float32 whatever it is.

    A float32 that was not asked for may yet become int16, once the run's memory is known.
    """
    if name != "auto":
        return name
    native_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if native_bfloat16 else "float32"


def tensor_dtype(name: str) -> torch.dtype:
    """Under int16, numbers are integers only inside a product."""
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def is_out_of_memory(error: Exception) -> bool:
    # The allocators of the CPU and of MPS raise a plain RuntimeError.
    phrases = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(p in str(error) for p in phrases)


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On Hopper torch prefers cuDNN's attention, which plans for about a second on each new shape.

    This spans a run and not a call, since a layer that the backward pass repeats must take the same kernel.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
