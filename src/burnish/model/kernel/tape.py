"""Records a forward pass as a list of calls on fixed memory, as a CUDA graph does on a GPU.

Streaming the weights empties the caches, so the Python between two products runs cold. Played from a tape,
a pass does the same arithmetic without that Python.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from burnish.model.kernel import cpu

# What follows such an operation may take another course on other values.
_UNREPEATABLE = {
    torch.Tag.dynamic_output_shape,
    torch.Tag.data_dependent_output,
    torch.Tag.nondeterministic_seeded,
}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Tape(TorchDispatchMode):
    """Run a pass inside it, without gradients. Then change the inputs in place, and `play` it.

    What the pass allocates is scratch. Whatever must last from one play to the next has to exist before.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_playable = True
        self._calls: list[cpu.Recorded] = []
        self._steps: list[Callable[[], object]] = []
        self._pool = _Pool()
        self._alive: list[object] = []
        """The kernel's calls hold only addresses."""

    def __enter__(self) -> "Tape":
        self._token = cpu.recorded_calls.set(self._calls)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        cpu.recorded_calls.reset(self._token)
        for kind, calls in itertools.groupby(self._calls, type):
            run: list[Any] = list(calls)
            self._steps += (
                [partial(cpu.native.play, torch.get_num_threads(), b"".join(run))] if kind is bytes else run
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view and not _is_copy(result, args[0]):
            if not self._pool.has(args[0]):
                self._alive.append(args[0])
            return result
        if func.overloadpacket.__name__ in _ALLOCATIONS:
            return self._pool.house(result)
        if not isinstance(result, Tensor) or not _UNREPEATABLE.isdisjoint(func.tags):
            self.is_playable = False
            return result
        inputs, options = self._pool.unheld((args, kwargs or {}))
        call = partial(func, *inputs, **options)
        if func._schema.is_mutable:
            self._calls.append(call)
            return result
        result = self._pool.house(torch.empty_like(result)).copy_(result)
        if func is torch.ops.aten.add.Tensor and not kwargs and _is_plain_sum(args, result):
            self._alive.append(inputs)
            cpu.call(cpu.native.add, (result.numel(),), *args, result)
        else:
            out = self._pool.unheld(result)
            self._calls.append(lambda: out.copy_(call()))
        return result

    def play(self) -> None:
        for step in self._steps:
            step()


def _is_copy(result: Any, source: Tensor) -> bool:
    """In inference mode `to`, `reshape` and their like count as views, even where they copy."""
    return isinstance(result, Tensor) and _address(result) != _address(source)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_plain_sum(terms: tuple[Any, ...], result: Tensor) -> bool:
    """As a layer's two residuals are."""
    return cpu.takes(result, *terms) and all(
        each.shape == result.shape and each.is_contiguous() for each in (result, *terms)
    )


class _Pool:
    """Memory that is lent again once the pass has let go of it. Every layer then works in the same few
    blocks, which stay in the cache."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}
        """By address."""
        self._free = defaultdict[int, list[Tensor]](list)
        """By size."""

    def house(self, tensor: Tensor) -> Tensor:
        """Moves a new tensor to a block, without its values."""
        if not (size := tensor.untyped_storage().nbytes()):
            return tensor
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._blocks[block.data_ptr()] = block
        # The loan lives as long as any view of the tensor does.
        loan = block.numpy()
        weakref.finalize(loan, free.append, block)
        storage = torch.from_numpy(loan).untyped_storage()
        return tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def has(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._blocks

    def unheld(self, values: Any) -> Any:
        """With each lent tensor replaced by one on the same memory that is no loan."""

        def alias(tensor: Tensor) -> Tensor:
            block = self._blocks.get(_address(tensor))
            if block is None:
                return tensor
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(block.untyped_storage(), *layout)

        return tree_map_only(Tensor, alias, values)
