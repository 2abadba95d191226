"""Resident memory over a long run of a tiny model, with evaluations and checkpoints on the way.

python benchmarks/long_run.py [--method grpo] [--steps 1000]
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import psutil

import burnish
from burnish.display.live import Display

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from resuming import jobs
from tiny import save_tiny_model

READINGS = 10


def megabytes():
    """Of the trainer and its reward workers."""
    trainer = psutil.Process(os.getpid())
    return sum(each.memory_info().rss for each in (trainer, *trainer.children(recursive=True))) / 1e6


def measure(name, steps, folder):
    settings, values = jobs(str(save_tiny_model(folder / "model")))[name]
    every, readings, stepped = steps // READINGS, {}, Display.stepped

    def read(display, step, *shown):
        stepped(display, step, *shown)
        if step % every == 0:
            readings[step] = megabytes()

    values |= {"steps": steps, "lr": 1e-4, "log_every": 1, "eval_every": every // 2, "save_every": every // 2}
    with patch.object(Display, "stepped", read), contextlib.redirect_stdout(io.StringIO()):
        burnish.train(settings(out=folder / "run", **values))
    return readings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=list(jobs("")), default="grpo")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.steps < 2 * READINGS:
        parser.error(f"--steps must be {2 * READINGS} or more")
    with tempfile.TemporaryDirectory() as scratch:
        by_step = measure(arguments.method, arguments.steps, Path(scratch))
    for step, size in by_step.items():
        print(f"step {step:>6}  {size:7.1f} MB")
    (first, low), *_, (last, high) = by_step.items()
    rate = (high - low) / (last - first) * 1e3
    print(f"{high - low:+.1f} MB from step {first} to {last}: {rate:.1f} kB a step")
