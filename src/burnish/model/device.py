"""Picks the device and the precision."""

import ctypes
import platform

import torch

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


def pick_dtype(name: str, device: torch.device) -> str:
    """The precision of the arithmetic. Trained weights are kept in float32 whatever it is."""
    if name != "auto":
        return name
    native_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if native_bfloat16 else "float32"


def return_freed_memory() -> None:
    """Weights load on other threads, whose freed memory glibc would keep from the thread that trains."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed memory. By default it maps each large tensor afresh and faults it in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
