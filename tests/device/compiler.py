"""Compiles every kernel for real GPUs, with no driver. Run it to print the figures as JSON.

The operations are called on CPU tensors and Triton's own JIT compiles what they launch, so the alignment and
the constants are those that a GPU would be given.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import types
from functools import partial

import pytest
import torch

from burnish.model.kernel.cuda import attention, norm, rotation, swiglu

ARCHITECTURES = (80, 89, 90)
MAX_REGISTERS = 128
MAX_SHARED = 48 * 1024
# All that sm_89 has for one program, which the widest heads may take.
MAX_SHARED_WIDE = 99 * 1024


@contextlib.contextmanager
def compiling(architecture):
    """Meanwhile a launch only compiles. Yields the binaries so far, by their hashes."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, jit

    run, binaries = JITFunction.run, {}
    driver = types.SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        binaries[binary.hash] = binary

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "driver", types.SimpleNamespace(active=driver))
        patch.setattr(JITFunction, "run", compile_only)
        yield binaries


def measure(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used, ptx = dict(re.findall(r"(REG|STACK):(\d+)", usage)), binary.asm["ptx"]
    return {
        "kernel": binary.name,
        "warps": binary.metadata.num_warps,
        "registers": int(used["REG"]),
        "spilled": int(used["STACK"]),
        "shared": binary.metadata.shared,
        "tensor_cores": "mma." in ptx,
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx)),
        "tf32": bool(re.search(r"mma\S*\.tf32", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def attend(dtype, size=128, repeats=4, page=64, rows=3, width=9, window=0):
    query, (key, value) = torch.empty(rows, 8 * repeats, size), torch.empty(2, rows, 8, size)
    keys, values = torch.empty(2, 1, 8, page, size, dtype=dtype)
    upload = torch.zeros(rows, 2 + width, dtype=torch.int32)
    new = (each.to(dtype) for each in (query, key, value))
    attention.attend_paged(*new, keys, values, upload[:, :2], upload[:, 2:], 0.1, window)


def normalise(x_dtype, weight_dtype, dtype, size, rows=3):
    x, weight = torch.empty(rows, size, dtype=x_dtype), torch.empty(size, dtype=weight_dtype)
    y = norm.normalise(x, weight, 0, 1e-6, dtype)
    for trains_weight in (False, True):
        norm.normalise_backward(x, weight, y, 0, 1e-6, trains_weight)


def rotate(dtype, angle_dtype, size=128, rows=3):
    query, key = (torch.empty(1, rows, heads, size, dtype=dtype).transpose(1, 2) for heads in (32, 8))
    cos, sin = (torch.empty(1, rows, size, dtype=angle_dtype) for _ in range(2))
    for transposed in (False, True):
        rotation.rotate_halves(query, key, cos, sin, dtype, transposed)


def gate(dtype, size=9728, rows=3):
    x = torch.empty(rows, size, dtype=dtype)
    swiglu.swiglu_backward(x, x, swiglu.swiglu(x, x))


BF16, FP32 = torch.bfloat16, torch.float32
# What Qwen3-4B launches in bfloat16.
USUAL = {
    "attention 128": partial(attend, BF16),
    "norm 2560": partial(normalise, FP32, FP32, BF16, 2560),
    "norm 128": partial(normalise, BF16, FP32, BF16, 128),
    "rotation 128": partial(rotate, BF16, FP32),
    "SwiGLU": partial(gate, BF16),
}
OTHERS = {
    **{f"attention {size}": partial(attend, BF16, size) for size in (64, 80, 96, 256)},
    **{f"attention 128, {count} repeats": partial(attend, BF16, repeats=count) for count in (1, 7, 32)},
    "attention 128, pages of 16": partial(attend, BF16, page=16),
    **{f"attention {size}, float32": partial(attend, FP32, size) for size in (64, 128, 256)},
    **{f"norm {size}": partial(normalise, FP32, FP32, BF16, size) for size in (896, 5120, norm.MAX_SIZE)},
    "norm 2560, float32": partial(normalise, FP32, FP32, FP32, 2560),
    "norm 2560, all bfloat16": partial(normalise, BF16, BF16, BF16, 2560),
    **{f"rotation {size}": partial(rotate, BF16, FP32, size) for size in (64, 80, 256)},
    "rotation 128, float32": partial(rotate, FP32, FP32),
    "rotation 128, all bfloat16": partial(rotate, BF16, BF16),
    "SwiGLU, float32": partial(gate, FP32),
}
CASES = USUAL | OTHERS


def figures(case, architecture):
    with compiling(architecture) as binaries:
        CASES[case]()
    return [{"case": case, "sm": architecture, **measure(each)} for each in binaries.values()]


def excesses(figure):
    """The budgets that a binary breaks."""
    limits = {
        "registers": MAX_REGISTERS,
        "spilled": 0,
        "shared": MAX_SHARED_WIDE if figure["case"].startswith("attention 256") else MAX_SHARED,
        "tf32": False,
        "atomics": False,
    }
    return [name for name, limit in limits.items() if figure[name] > limit]


if __name__ == "__main__":
    found = [each for case in CASES for sm in ARCHITECTURES for each in figures(case, sm)]
    with open(sys.argv[1], "w") if sys.argv[1:] else sys.stdout as out:  # noqa: PTH123
        json.dump([each | {"excesses": excesses(each)} for each in found], out, indent=1)
    raise SystemExit(any(map(excesses, found)))
