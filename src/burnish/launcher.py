"""What torchrun tells a process about its place. Without torchrun, it is the only one."""

import os


def count() -> int:
    return _told("WORLD_SIZE", 1)


def rank() -> int:
    return _told("RANK", 0)


def local_count() -> int:
    """The processes on this machine."""
    return _told("LOCAL_WORLD_SIZE", 1)


def local_rank() -> int:
    return _told("LOCAL_RANK", 0)


def restarts() -> bool:
    """Whether the same command is run again after a failure."""
    return _told("TORCHELASTIC_MAX_RESTARTS", 0) > 0


def command() -> str:
    """How burnish was started."""
    if count() == 1:
        return "burnish"
    return f"torchrun {f'--nproc-per-node {count()}' if count() == local_count() else '...'} -m burnish"


def _told(name: str, otherwise: int) -> int:
    # Schedulers set WORLD_SIZE and RANK for a whole node. Only a launcher of processes sets LOCAL_RANK.
    return int(os.environ.get(name, otherwise)) if "LOCAL_RANK" in os.environ else otherwise
