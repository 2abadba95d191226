"""Runs the Triton pieces on CPU tensors, in Triton's interpreter.

TRITON_INTERPRET would have to be set before Triton is first imported, and would then hold for the whole
process. Here it ends with the context, so one process can also compile kernels, or run them on a GPU.
"""

import contextlib
import functools
import importlib.util
import types
from collections import defaultdict

import numpy as np
import pytest
import torch

from burnish.model.kernel import cpu, pieces

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]
)


@contextlib.contextmanager
def fresh_verdicts():
    """Meanwhile no piece has been checked yet."""
    tables = (pieces._faults, pieces._withdrawn, pieces.outcomes)
    before = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            table.clear()
            table.update(old)


@contextlib.contextmanager
def interpreted(sanitize=False):
    """Meanwhile the CPU counts as a GPU that has checked no piece yet, and has no C kernel.

    With `sanitize`, a launch fails if it strays from its tensors or if two of its programs race.
    """
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch, fresh_verdicts():
        patch.setattr(pieces, "DEVICE_TYPES", pieces.DEVICE_TYPES | {"cpu"})
        patch.setattr(cpu, "lanes", 0)
        _mend_bfloat16(patch)
        with _interpreting(patch, sanitize):
            yield


def running_on(device, sanitize=False):
    """The interpreter for the CPU, and the real thing for a GPU."""
    return interpreted(sanitize) if device == "cpu" else fresh_verdicts()


@contextlib.contextmanager
def _interpreting(patch, sanitize):
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    rewritten = functools.cache(interpreter.InterpretedFunction)

    def run(kernel, *arguments, **options):
        # A GPU overflows to infinity in silence.
        with np.errstate(all="ignore"), _sanitized(arguments) if sanitize else contextlib.nullcontext():
            rewritten(kernel.fn).run(*arguments, **options)

    patch.setattr(JITFunction, "run", run)
    patch.setattr(JITFunction, "__call__", lambda kernel, *a, **k: rewritten(kernel.fn).rewrite()(*a, **k))
    # The interpreter swaps the language for its own at each launch, which takes longer than a small kernel.
    swap = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patch.setattr(interpreter, "_patch_lang", lambda function: interpreter._LangPatchScope())
    # Triton 3.6 calls int() on an array of one element for a loop's bound, which NumPy 2.4 refuses.
    swap.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
    try:
        yield
    finally:
        swap.restore()


def _mend_bfloat16(patch):
    """The interpreter holds bfloat16 as integers. It multiplies those, and truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(builder, handle, target):
        if target.scalar != tl.bfloat16:
            return cast(builder, widened(handle), target)
        bits = widened(handle).data.astype(np.float32).view(np.uint32)
        return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)

    patch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    patch.setattr(
        InterpreterBuilder, "create_dot", lambda self, a, b, *more: dot(self, widened(a), widened(b), *more)
    )


@contextlib.contextmanager
def _sanitized(arguments):
    """The interpreter runs programs one after another, so no result of its would show a race."""
    from triton.runtime.interpreter import InterpreterBuilder

    extents = [_extent(each) for each in arguments if isinstance(each, torch.Tensor) and each.numel()]
    touched, written = defaultdict(list), defaultdict(list)

    def watching(access, mask_at, *records):
        def watched(builder, *given):
            pointers, mask = given[0].data, given[mask_at].data
            addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)]
            inside = [(start <= addresses) & (addresses <= last) for start, last in extents]
            assert np.any(inside, axis=0).all(), "a program strays from its tensors"
            for record in records:
                record[builder.grid_idx].append(addresses)
            return access(builder, *given)

        return watched

    with pytest.MonkeyPatch.context() as patch:
        load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
        patch.setattr(InterpreterBuilder, "create_masked_load", watching(load, 1, touched))
        patch.setattr(InterpreterBuilder, "create_masked_store", watching(store, 2, touched, written))
        yield
    if written:
        writes = np.concatenate([each for program in written.values() for each in program])
        visits = np.concatenate([np.unique(np.concatenate(program)) for program in touched.values()])
        addresses, programs = np.unique(visits, return_counts=True)
        assert not np.isin(addresses[programs > 1], writes).any(), "two programs race"


def _extent(tensor):
    """The addresses of the first and the last element."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize
