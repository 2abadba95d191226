"""Counts the kernels that torch is asked to launch, and the memory that their results hold."""

import weakref
from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These allocate or relabel memory, and launch nothing.
FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "device"),
    *("lift_fresh", "lift_fresh_copy", "_local_scalar_dense", "promote_types", "scalar_tensor"),
}


class Ledger(TorchDispatchMode):
    """Works on fake tensors too. `kernels_of` names the operations that launch more than one kernel."""

    def __init__(self, kernels_of):
        super().__init__()
        self._kernels_of = kernels_of
        self.calls = Counter()
        self.launches = self.live = self.peak = 0
        self._held = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(
            args[0], torch._subclasses.FakeTensor
        ):
            return False if args[0].dtype == torch.bool else 0
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if func.is_view:
            return result
        given = {id(each) for each in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given | self._held:
                self._held.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        if name not in FREE:
            self.calls[name] += 1
            self.launches += self._kernels_of.get(name, 1)
        return result

    def _release(self, key, size):
        self._held.discard(key)
        self.live -= size


def _storages(tree):
    return [each.untyped_storage() for each in tree_leaves(tree) if isinstance(each, Tensor)]
