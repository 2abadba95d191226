"""Captures a pass as a CUDA graph: its launches on fixed memory, which replay with none of its Python."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, cuda

from burnish.model.kernel.pieces import Mismatch


@dataclass
class Graph:
    """It keeps alive none of the memory that it reads."""

    replay: Callable[[], None]
    result: Tensor
    """Holds from a replay until the next replay of any graph of its pool."""


class GraphPool:
    """Graphs that share their working memory, so they may run in any order but never at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device)
        self._pool = cuda.graph_pool_handle()

    def warm_up(self, run: Callable[[], Tensor]) -> Tensor:
        """Run the pass where it will be captured, so that kernels load and workspaces and casts are made now.

        A capture that meets a wait for the host can leave the device's allocator and generator unusable, so a
        wait is refused here, where that does no harm.
        """
        main = cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        try:
            with cuda.stream(self._stream), refusing_waits():
                return run()
        finally:
            main.wait_stream(self._stream)

    def capture(self, run: Callable[[], Tensor]) -> Graph:
        """After `warm_up` of the same pass. Nothing is computed until the first replay."""
        # `cuda.graph` stays on the side stream if the capture fails, and this outer context does not.
        with cuda.stream(self._stream), _without_collection():
            graph = cuda.CUDAGraph()
            # By default, any thread that queries an event, as NCCL's watchdog does, would end the capture.
            with cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = run()
        return Graph(graph.replay, result)


@contextlib.contextmanager
def refusing_waits() -> Iterator[None]:
    """Meanwhile a read from the device, or an upload that blocks, raises `Mismatch`."""
    before = cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise Mismatch("this model's layers wait for the host, which a graph cannot") from error
    finally:
        cuda.set_sync_debug_mode(before)


@functools.cache
def _side_stream(device: torch.device) -> cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for every stream that it has seen."""
    return cuda.Stream(device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might destroy an earlier graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
