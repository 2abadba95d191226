"""Records a forward pass as a list of calls on fixed memory, as a CUDA graph does on a GPU.

Streaming the weights empties the caches, so the Python between two products runs cold. Played from a tape,
a pass does the same arithmetic without that Python.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.model.kernel import cpu

# What follows such an operation may take another course on other values.
_UNREPEATABLE = {
    torch.Tag.dynamic_output_shape,
    torch.Tag.data_dependent_output,
    torch.Tag.nondeterministic_seeded,
}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class Tape(TorchDispatchMode):
    """Run a pass inside it, without gradients. Then change the inputs in place, and `play` it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_playable = True
        self._calls: list[Callable[[], object]] = []
        self._alive: list[object] = []
        """The kernel's calls hold only addresses."""

    def __enter__(self) -> "Tape":
        self._token = cpu.recorded_calls.set(self._calls)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        cpu.recorded_calls.reset(self._token)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        self._alive.append(result)
        if func.is_view or func.overloadpacket.__name__ in _ALLOCATIONS:
            return result
        if not isinstance(result, Tensor) or not _UNREPEATABLE.isdisjoint(func.tags):
            self.is_playable = False
        elif func is torch.ops.aten.add.Tensor:  # A layer's two residuals, which need no copy.
            self._calls.append(partial(torch.add, *args, **(kwargs or {}), out=result))
        else:
            self._calls.append(call if func._schema.is_mutable else lambda: result.copy_(call()))
        return result

    def play(self) -> None:
        for call in self._calls:
            call()
