"""Sets rows aside for evaluation."""

import hashlib
import json

import numpy as np

from burnish.data.table import Row, Table
from burnish.errors import InputError


def split_holdout(table: Table, fraction: float, seed: int) -> tuple[Table, Table]:
    """Split into training and held-out rows, each in the table's order. No prompt is on both sides."""
    if not 0 < fraction < 1:
        raise InputError(f"--holdout must lie between 0 and 1, such as 0.1, not {fraction}.")
    # Sorting the prompts by a seeded hash shuffles them, whatever the order of the rows.
    keys = np.fromiter((_prompt_hash(row, seed) for row in table), np.uint64, len(table))
    prompts, counts = np.unique(keys, return_counts=True)
    if len(prompts) < 2:
        raise InputError(
            f"--holdout needs at least two different prompts, and {table.name} has {len(prompts)}. "
            "Add rows, or give a separate file with --eval."
        )
    # The last prompt is no candidate for the cut, so that training always keeps it.
    cut = np.abs(np.cumsum(counts[:-1]) - fraction * len(table)).argmin()
    held_out = keys <= prompts[cut]
    return table.select(np.flatnonzero(~held_out)), table.select(np.flatnonzero(held_out))


def _prompt_hash(row: Row, seed: int) -> int:
    # A shape with no prompt column keeps equal rows together.
    prompt = row.columns.get("prompt") or row.columns
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    text = json.dumps([seed, prompt], sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
