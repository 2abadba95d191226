"""One side's run of one job, in a process of its own, so that its memory is its own.

python benchmarks/measure.py FOLDER reads FOLDER/job.json and writes FOLDER/result.json.
"""

import importlib
import json
import resource
import sys
from pathlib import Path

import torch


def peak_gb(device):
    if device != "cpu":
        return torch.accelerator.max_memory_allocated() / 1e9
    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_a_unit / 1e9


def main(folder):
    job = json.loads((folder / "job.json").read_bytes())
    side = importlib.import_module(f"side_{job['side'].lower()}")
    result = side.run(job, folder / "run")
    (folder / "result.json").write_text(json.dumps(result))


def step_record(seconds, tokens, completion_tokens, **more):
    """What both sides report of a step. `tokens` counts a prompt once for each of its completions."""
    completion_tokens = round(completion_tokens)
    prompt_tokens = round(tokens) - completion_tokens
    return {
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        **more,
    }


def increments(totals):
    return [after - before for before, after in zip([0, *totals], totals, strict=False)]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
