"""A pretend accelerator. Its tensors lie in main memory, but mix with the CPU's no more than a GPU's do."""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE, CPU = torch.device("cpu", 1), torch.device("cpu")
# A GPU takes these with tensors of both kinds.
CROSSING = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "backward", "grad"}
INDEXING = {"__getitem__", "__setitem__"}


def is_there(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_there", False)


def put(tensor, there):
    if tensor.layout == torch.strided:
        tensor.untyped_storage().is_there = there
    return tensor


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name in ("device", "is_cpu") and is_there(args[0]):
                return DEVICE if name == "device" else False
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name in ("to", "cpu"):
            return self._move(func, args, kwargs)
        if name in ("numpy", "__array__") and is_there(args[0]):
            raise RuntimeError("numpy cannot read a tensor on the device")
        there = any(map(is_there, given))
        if name in INDEXING:
            if there and not is_there(args[0]):
                raise RuntimeError("a tensor on the CPU is indexed by, or given, one on the device")
        elif there and name not in CROSSING and any(each.ndim and not is_there(each) for each in given):
            raise RuntimeError(f"{name} is given tensors of two devices")
        result = func(*args, **kwargs)
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]) == DEVICE
        if name not in ("copy_", "__set__"):
            for each in tree_leaves(result):
                if isinstance(each, Tensor):
                    put(each, there)
        return result

    def _move(self, func, args, kwargs):
        tensor, result = args[0], func(*args, **kwargs)
        there = is_there(tensor) and func.__name__ == "to"
        for each in (*args[1:], kwargs.get("device")):
            if isinstance(each, Tensor):
                there = is_there(each)
            elif isinstance(each, str | torch.device):
                there = torch.device(each) == DEVICE
        is_shared = result.untyped_storage() is tensor.untyped_storage()
        return put(result.clone() if is_shared and there != is_there(tensor) else result, there)


class Crossings(TorchFunctionMode):
    """To and from the pretend device, inside which it is entered."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__
        there = [isinstance(each, torch.Tensor) and is_there(each) for each in (*args, None, None)[:2]]
        masked = name == "__getitem__" and there[1] and args[1].dtype == torch.bool
        if there[0] and (masked or name in ("cpu", "item", "tolist", "__bool__", "__int__", "__float__")):
            self.counts["reads"] += 1
        arrives = isinstance(result, torch.Tensor) and is_there(result)
        if arrives and not there[name == "copy_"] and name in ("to", "copy_", "tensor", "as_tensor"):
            self.counts["uploads"] += 1
        return result
