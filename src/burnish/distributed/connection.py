"""Starts torch.distributed's default group, unless the user's script has, and ends it at exit."""

import atexit
import os
import sys
import time
import uuid
from datetime import timedelta
from typing import Any

from torch import distributed
from torch.distributed.distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from burnish.errors import BurnishError

STARTING = timedelta(minutes=5)


def connect() -> None:
    if distributed.is_initialized():
        return
    try:
        store, rank, count = next(rendezvous("env://", timeout=STARTING))
        store = PrefixStore(_offer_prefix(store, count) if rank == 0 else _ask(store, rank), store)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=STARTING)
    except (RuntimeError, TimeoutError) as error:
        raise BurnishError(
            f"The processes cannot all meet: {str(error).splitlines()[0]} Check that every machine's have "
            "started, and that GLOO_SOCKET_IFNAME names a network that they share."
        ) from error
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def abandon() -> None:
    """Ending a group waits for the other processes, so one that has failed alone just exits."""

    def leave() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    atexit.register(leave)


def _offer_prefix(store: Any, count: int) -> str:
    """torchrun's store outlives a failed attempt, with the addresses of processes that are gone.

    Machines count their restarts apart, so the count cannot name an attempt. The first process names it.
    """
    prefix, deadline = f"burnish/{uuid.uuid4().hex}", time.monotonic() + STARTING.total_seconds()
    while store.add(f"{prefix}/told", 0) < count - 1:
        if time.monotonic() > deadline:
            raise TimeoutError("Some never asked to join.")
        for rank in range(1, count):
            store.set(store.get(f"burnish/asking/{rank}").decode(), prefix)
        time.sleep(0.05)
    return prefix


def _ask(store: Any, rank: int) -> str:
    mailbox = f"burnish/{uuid.uuid4().hex}"
    store.set(f"burnish/asking/{rank}", mailbox)
    prefix = store.get(mailbox).decode()
    store.add(f"{prefix}/told", 1)
    return prefix
