"""Rows that are put away in slots, and read back much later."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from burnish.model.heap import empty_outside
from burnish.model.kernel import cpu


def row_bytes(size: int, in_int16: bool) -> int:
    return cpu.native.rounded_row_bytes(size) if in_int16 else 4 * size


def rounded(rows: Tensor) -> Tensor:
    """The bytes of contiguous rows in 16-bit integers, as slots hold them."""
    memory = rows.new_empty(len(rows), row_bytes(rows.shape[1], True), dtype=torch.uint8)
    slots = torch.arange(len(rows), dtype=torch.int32, device="cpu")
    cpu.call(cpu.native.copy_rounded_rows, (*rows.shape, True), rows, memory, slots)
    return memory


class KeptRows:
    """In fp32, or rounded to 16-bit integers, which loses less than a product in those does."""

    def __init__(self, slots: int, size: int, in_int16: bool) -> None:
        self.size = size
        self.memory = empty_outside(slots, row_bytes(size, in_int16), torch.uint8, is_sparse=True)
        self._copy = cpu.native.copy_rounded_rows if in_int16 else cpu.native.copy_rows

    def copy(self, rows: Tensor, slots: NDArray[np.int32], *, scatter: bool) -> None:
        """From `rows` to their slots, or back. A negative slot is left out. Both are contiguous."""
        assert rows.numel() == len(slots) * self.size
        scalars = (torch.get_num_threads(), len(slots), self.size, scatter)
        cpu.run(self._copy, *scalars, rows.data_ptr(), self.memory.data_ptr(), slots.ctypes.data)


def among(terms: Sequence[KeptRows], fresh: Tensor, slots: Tensor, onto: Tensor | None) -> Tensor:
    """The sums of `onto` and one or two terms' rounded rows. For a negative slot it is `fresh[~slot]`."""
    rows = fresh.new_empty(slots.shape[0], terms[0].size)
    optional = [fresh, onto, terms[1].memory if len(terms) > 1 else None]
    addresses = [0 if each is None else each.data_ptr() for each in optional]
    cpu.call(cpu.native.recall_rows, (*rows.shape, *addresses), terms[0].memory, slots, rows)
    return rows
