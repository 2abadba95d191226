"""Cuts a long series down to what a small chart can show, without losing a spike."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from burnish.runlog.log import Series

BUCKETS = 250
TREND_WINDOWS = 40


def extremes(series: Series) -> Series:
    """The ends, and of each bucket the lowest and the highest value, or a gap if it has no finite one."""
    if len(series) <= 2 * BUCKETS:
        return series
    finite = np.isfinite(series.values)
    lows, highs = np.where(finite, series.values, np.inf), np.where(finite, series.values, -np.inf)
    rows = {0, len(series) - 1}
    for start, end in pairwise(_edges(len(series))):
        rows |= {start + lows[start:end].argmin(), start + highs[start:end].argmax()}
    return series[np.array(sorted(rows))]


def trend(series: Series) -> Series:
    """The running median of the finite values. A mean would smear one spike over its neighbours."""
    series = series.finite()
    reach = max(len(series) // TREND_WINDOWS // 2, 2)
    rows = np.unique(_edges(len(series) - 1)) if len(series) else np.zeros(0, np.int64)
    medians = [np.median(series.values[max(row - reach, 0) : row + reach + 1]) for row in rows]
    return series[rows].holding(np.array(medians))


def _edges(count: int) -> NDArray[np.int64]:
    return np.arange(BUCKETS + 1) * count // BUCKETS
