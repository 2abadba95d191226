"""The order in which training takes rows."""

import numpy as np
from numpy.typing import NDArray


def shuffled(size: int, *seeds: int) -> NDArray[np.intp]:
    """A permutation of `range(size)`."""
    # NumPy keeps a bit generator's stream the same across versions, but not `Generator.permutation`.
    keys = np.random.PCG64([seed % 2**64 for seed in seeds]).random_raw(size)
    return np.argsort(keys, kind="stable")


class Order:
    """A fresh seeded shuffle each epoch. `position`, the rows taken so far, is the whole state."""

    def __init__(self, size: int, seed: int, position: int = 0) -> None:
        if size < 1 or position < 0:
            raise ValueError(f"an order needs rows and a position from 0, not {size=} and {position=}")
        self.size = size
        self.seed = seed
        self.position = position
        self._shuffled_epoch = -1
        self._shuffle = np.empty(0, np.intp)

    @property
    def epoch(self) -> float:
        return self.position / self.size

    def take(self, n: int) -> list[int]:
        """The next `n` indices, or fewer at the end of an epoch."""
        epoch, start = divmod(self.position, self.size)
        if epoch != self._shuffled_epoch:
            self._shuffled_epoch, self._shuffle = epoch, shuffled(self.size, self.seed, epoch)
        indices: list[int] = self._shuffle[start : start + n].tolist()
        self.position += len(indices)
        return indices
