"""Builds the optional CPU kernel. Where it is not built, burnish runs the same products on torch."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/burnish/model/kernel/csrc")

kernel = Extension(
    "burnish.model.kernel._native",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=["-O3", "-fopenmp", "-ffp-contract=fast", "-fvisibility=hidden"],
    extra_link_args=["-fopenmp"],
    optional=True,
)

# The kernel shares torch's threads through libgomp, which is torch's OpenMP runtime on Linux only.
if sys.platform == "linux" and platform.machine() == "x86_64":
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
