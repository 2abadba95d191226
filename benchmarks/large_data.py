"""What a million rows cost before training starts: python benchmarks/large_data.py [--rows N] [FORMAT ...]

Each figure is a whole `burnish grpo` process that takes one step on a tiny random model. A large and a
small file get the same --eval file, so the difference is reading, checking, overlap and fingerprint.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL_ROWS = 1000
EVAL_ROWS = 8
TESTS = Path(__file__).parents[1] / "tests"


def problems(count):
    for number in range(count):
        apples, sold = 1000 + number, number % 997
        prompt = (
            f"A grocer has {apples} apples on Monday, and sells {sold} of them before the shop closes. "
            'How many apples are left on Tuesday? Think it through, then write "Answer:" and the number.'
        )
        yield {"id": f"{number:07}", "prompt": prompt, "answer": str(apples - sold)}


def write(path, count):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "prompt", "answer"])
            writer.writeheader()
            writer.writerows(problems(count))
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in problems(count))
    return path


def save_model(folder):
    """In a process of its own, since a child's peak memory starts from its parent's."""
    code = "import sys, tiny; tiny.save_tiny_model(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, folder], cwd=TESTS, check=True, capture_output=True)
    return folder


def one_step(model, data, held_out):
    """Seconds on the clock, seconds of CPU, and peak megabytes."""
    command = [sys.executable, "-c", "import sys, burnish.cli; sys.exit(burnish.cli.main())", "grpo"]
    command += ["--model", model, "--data", data, "--eval", held_out, "--out", f"{data}.run"]
    command += ["--reward", "number", "--steps", "1", "--batch-size", "2", "--max-new-tokens", "4"]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if status or "is one that the model is trained on" not in output:
        sys.exit(f"The run failed, or missed the overlap:\n{output}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return seconds, usage.ru_utime + usage.ru_stime, megabytes


def shown(figures):
    return "{:.1f} s, {:.1f} s of CPU, {:.0f} MB".format(*figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["jsonl", "csv"], help="jsonl, csv or both")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, held_out = save_model(folder / "model"), write(folder / "eval.jsonl", EVAL_ROWS)
        small = one_step(model, write(folder / "small.jsonl", SMALL_ROWS), held_out)
        print(f"{SMALL_ROWS:,} rows of jsonl: {shown(small)}")
        for suffix in options.formats:
            data = write(folder / f"large.{suffix}", options.rows)
            large = one_step(model, data, held_out)
            more = [mine - base for mine, base in zip(large, small, strict=True)]
            size = data.stat().st_size / 1e6
            print(f"{options.rows:,} rows of {suffix} ({size:.0f} MB): {shown(large)}; more by {shown(more)}")


if __name__ == "__main__":
    main()
