"""A stand-in for CUDA's graphs, on CPU tensors. It takes the place of `torch.cuda` in `cuda/graph.py`.

As on a GPU, a capture computes nothing, refuses to cross to or from the host, and bakes in Python's values.
A replay goes by address, keeps no memory from outside the capture alive, and spoils the results of the other
graphs of its pool. Streams only have names here, and there is no allocator.
"""

import contextlib
import weakref
from dataclasses import dataclass

import pytest
import torch
from device.interpreter import fresh_verdicts
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from burnish.model.kernel.cuda import graph

# On a CPU these never reach the dispatcher.
READS = {"tolist", "numpy", "__array__", "cpu"}
UPLOADS = {"tensor", "as_tensor", "asarray", "new_tensor"}
DEPENDS_ON_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class CaptureError(RuntimeError):
    pass


@contextlib.contextmanager
def captured():
    """Meanwhile graphs are pretended, and no piece has been checked yet. Yields the `PretendCuda`."""
    pretence = PretendCuda()
    with pytest.MonkeyPatch.context() as patch, fresh_verdicts():
        patch.setattr(graph, "cuda", pretence)
        patch.setattr(graph, "_side_stream", graph._side_stream.__wrapped__)
        yield pretence


@contextlib.contextmanager
def refusing_crossings(complaint):
    def refuse(name):
        raise CaptureError(f"{name}: {complaint}")

    with _HostCalls(refuse), _WaitingOperations(refuse):
        yield


class _HostCalls(TorchFunctionMode):
    def __init__(self, refuse):
        super().__init__()
        self._refuse = refuse

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        # A lone number stays on the host, unless it is sent.
        is_sent = name == "new_tensor" or (name in UPLOADS and kwargs.get("device") is not None)
        if name in READS or (is_sent and not (args and isinstance(args[-1], Tensor))):
            self._refuse(name)
        return func(*args, **kwargs)


class _WaitingOperations(TorchDispatchMode):
    def __init__(self, refuse):
        super().__init__()
        self._refuse = refuse

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("index", "index_put", "index_put_"):
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
        elif name == "lift_fresh":
            waits = args[0].ndim > 0
        else:
            waits = not DEPENDS_ON_VALUES.isdisjoint(func.tags) and kwargs.get("output_size") is None
        if waits:
            self._refuse(name)
        return func(*args, **kwargs)


class _Address:
    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        if (storage := self._storage()) is None:
            raise CaptureError("a replay uses memory that has been freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _written(func, args, kwargs):
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    return _tensors([given.get(name) for name in names])


class PretendGraph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda, self._calls, self._overwritten, self._scalars = cuda, [], [], []
        self.memory, self.pool = [], None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self._overwritten += [(each, each.clone()) for each in _written(func, args, kwargs)]
        result = func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            self._scalars.append(result)
        given = {each.untyped_storage()._cdata for each in _tensors((args, kwargs))}
        new = [None if each.untyped_storage()._cdata in given else each for each in _tensors(result)]
        self.memory += _tensors(new)
        if func._schema.is_mutable or _tensors(new):
            self._calls.append((func, tree_map_only(Tensor, _Address, (args, kwargs, new))))
        return result

    def undo(self):
        """The pass ran only to tell its operations."""
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.detach().copy_(before)
        self.spoil()

    def spoil(self):
        for each in self.memory:
            each.detach().fill_(torch.nan if each.is_floating_point() else 0)

    @torch.no_grad()
    def replay(self):
        self._cuda.replays += 1
        if (last := self.pool.last and self.pool.last()) not in (None, self):
            last.spoil()
        self.pool.last = weakref.ref(self)
        with torch.autocast("cpu", enabled=False):
            for func, addresses in self._calls:
                args, kwargs, places = tree_map_only(_Address, _Address.tensor, addresses)
                for place, result in zip(places, _tensors(func(*args, **kwargs)), strict=True):
                    if place is not None:
                        place.copy_(result)


@dataclass(eq=False)
class _Pool:
    last: weakref.ref | None = None


@dataclass(eq=False)
class _Stream:
    device: torch.device | None = None

    def wait_stream(self, other):
        pass


class PretendCuda:
    Stream = _Stream

    def __init__(self):
        self.captures = self.replays = self.failed_captures = 0
        self.pools, self.graphs = set(), weakref.WeakSet()
        self._stream, self._sync_mode, self._refusal = _Stream(), 0, contextlib.ExitStack()

    def CUDAGraph(self):
        return PretendGraph(self)

    def graph_pool_handle(self):
        return _Pool()

    def current_stream(self, device):
        return self._stream

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = before

    def get_sync_debug_mode(self):
        return self._sync_mode

    def set_sync_debug_mode(self, mode):
        self._refusal.close()
        self._sync_mode = mode
        if mode == "error":
            self._refusal.enter_context(refusing_crossings("called a synchronizing CUDA operation"))

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        graph.pool = pool
        self.captures += 1
        self.pools.add(pool)
        self.graphs.add(graph)
        try:
            with graph, refusing_crossings("operation not permitted when stream is capturing"):
                yield
        except CaptureError:
            self.failed_captures += 1
            raise
        finally:
            graph.undo()
