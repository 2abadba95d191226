"""Prints each process's training state and peak memory over two steps of SFT, replicated or sharded.

torchrun --nproc-per-node 2 benchmarks/sharding.py [--shard]
"""

import sys
import tempfile
from unittest.mock import patch

from measure import peak_gb
from workloads import COMMON

import burnish
from burnish import launcher
from burnish.distributed.slices import local
from burnish.training.optimizer import Optimizer


def main():
    real, state = Optimizer.step, []

    def step(optimizer, *arguments):
        weights = list(optimizer._parameters.values())
        held = [*weights, *(each.grad for each in weights), *map(local, optimizer.state().values())]
        state.append(sum(each.nbytes for each in held))
        real(optimizer, *arguments)

    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n)))} for n in range(8, 16)]
    settings = COMMON | {"data": rows, "steps": 2, "batch_size": 4, "shard": "--shard" in sys.argv}
    with tempfile.TemporaryDirectory() as out, patch.object(Optimizer, "step", step):
        burnish.train(burnish.SFT(**settings, out=out))
    print(f"process {launcher.rank()}: state {state[-1] / 1e9:.2f} GB, peak {peak_gb('cpu'):.2f} GB")


if __name__ == "__main__":
    main()
