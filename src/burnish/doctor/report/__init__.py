"""One self-contained HTML page about one run or several. Importing it can load matplotlib."""

import contextlib
import os
import sys

# A command started from a notebook inherits the notebook's backend, and matplotlib refuses to load
# if this environment lacks it. The page needs none.
if "matplotlib" not in sys.modules and (_backend := os.environ.pop("MPLBACKEND", None)):
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = _backend
    with contextlib.suppress(ValueError):
        matplotlib.rcParams["backend"] = _backend
