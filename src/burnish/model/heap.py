"""Tunes glibc's heap for large tensors. With another C library, nothing here does anything."""

import contextlib
import ctypes
import functools
import mmap
import platform
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
MADV_DONTNEED, MADV_HUGEPAGE, MADV_COLLAPSE = 4, 14, 25
HUGE_PAGE = 2**21


@functools.cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_freed_memory() -> None:
    """glibc keeps what loading threads have freed, and the holes that gathered weights leave."""
    if libc := _glibc():
        libc.malloc_trim(0)


def drop_pages(tensor: Tensor) -> None:
    """Of a tensor that is never read again. If it lies in a mapped file, they would stay with the rest."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and tensor.is_contiguous() and (libc := _glibc()):
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), MADV_DONTNEED)


def empty_outside(rows: int, columns: int, dtype: torch.dtype, *, is_sparse: bool = False) -> Tensor:
    """In pages of its own. glibc does not put an aligned block in a hole of just its size, so a large
    temporary that is made again and again can leave a new hole each time.

    One that `is_sparse` may never be written to its end, so its pages are small.
    """
    if not _glibc():
        return torch.empty(rows, columns, dtype=dtype)
    try:
        pages = mmap.mmap(-1, rows * columns * dtype.itemsize, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    if not is_sparse:
        with contextlib.suppress(OSError):
            pages.madvise(MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(rows, columns)


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed memory. By default it maps each large tensor afresh and faults it in."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def use_huge_pages(weights: Iterable[Tensor], bytes_to_come: int) -> None:
    """For these weights, and for the heap's next bytes. Small pages cost a tenth of a step in lookups.

    It is only advice, which a kernel may ignore, and it takes no memory until that is written.
    """
    if not (libc := _glibc()):
        return

    def advise(start: int, end: int, advice: int) -> None:
        start, end = -(-start // HUGE_PAGE) * HUGE_PAGE, end // HUGE_PAGE * HUGE_PAGE
        if start < end:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)

    spans: list[list[int]] = []
    for start, size in sorted({(each.data_ptr(), each.nbytes) for each in weights}):
        if spans and start - spans[-1][1] < 16 * mmap.PAGESIZE:
            spans[-1][1] = start + size
        else:
            spans.append([start, start + size])
    for start, end in spans:
        advise(start, end, MADV_COLLAPSE)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(bytes_to_come)):
        advise(block, block + bytes_to_come, MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def touch_ahead(size: int) -> None:
    """Has each thread fault in its own share of the heap's next bytes.

    Amid a step the threads come to a huge page together, and all but one wait for it.
    """
    if _glibc():
        with contextlib.suppress(RuntimeError):  # It is a step that deals with a lack of memory.
            torch.zeros(size, dtype=torch.uint8, device="cpu")
