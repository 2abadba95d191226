"""Keeps the rows for evaluation apart from those for training."""

import numpy as np
from numpy.typing import NDArray

from burnish.data.table import Table
from burnish.errors import InputError


def split_holdout(table: Table, fraction: float, seed: int) -> tuple[Table, Table]:
    """Split into training and held-out rows, each in the table's order. No prompt is on both sides."""
    if not 0 < fraction < 1:
        raise InputError(f"--holdout must lie between 0 and 1, such as 0.1, not {fraction}.")
    # Sorting the prompts by a seeded hash shuffles them, whatever the order of the rows.
    keys = _mix(table.prompt_hashes ^ np.random.PCG64(seed % 2**64).random_raw(1))
    prompts, counts = np.unique(keys, return_counts=True)
    if len(prompts) < 2:
        raise InputError(
            f"--holdout needs at least two different prompts, and {table.name} has {len(prompts)}. "
            "Add rows, or give a separate file with --eval."
        )
    # The last prompt is no candidate for the cut, so that training always keeps it.
    cut = np.abs(np.cumsum(counts[:-1]) - fraction * len(table)).argmin()
    held_out = keys <= prompts[cut]
    return table.select(np.flatnonzero(~held_out).tolist()), table.select(np.flatnonzero(held_out).tolist())


def _mix(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, which maps different keys to different, unrelated ones."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
