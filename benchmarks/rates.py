"""Sweeps the learning rate on Banking77, which is where the default rates come from.

python benchmarks/rates.py banking77/train.csv sft 135M 1e-4 3e-4 1e-3 --out runs/rates
python benchmarks/rates.py banking77/train.csv grpo 135M 1e-5 3e-5 --start runs/rates/sft-135M-3e-4/final

It reads only the training file, of which it holds rows out, so the test file has no say in any default.
"""

import argparse
import csv
import random
import shutil
from pathlib import Path

import burnish

HELD_OUT = 320
METHODS = {
    "sft": (burnish.SFT, "eval_loss", {"steps": 30, "batch_size": 16}),
    "grpo": (burnish.GRPO, "eval_reward", {"steps": 20, "reward": "exact", "max_new_tokens": 16}),
    "dpo": (burnish.DPO, "eval_reward", {"steps": 20, "reward": "exact", "max_new_tokens": 16}),
}


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        published = list(csv.DictReader(file))
    rng, labels = random.Random(0), sorted({row["category"] for row in published})
    rng.shuffle(published)
    for row in published:
        right = row["category"]
        wrong = rng.choice([label for label in labels if label != right])
        answers = dict.fromkeys(["completion", "answer", "chosen"], right) | {"rejected": wrong}
        yield {"prompt": f"Which intent? {row['text'].strip()}", **answers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("size", choices=["135M", "360M"])
    parser.add_argument("rates", nargs="+")
    parser.add_argument("--start", help="A model to start from, in place of SmolLM2 of that size.")
    parser.add_argument("--out", type=Path, default=Path("runs/rates"))
    given = parser.parse_args()
    kind, measure, settings = METHODS[given.method]
    rows = list(read_rows(given.data))
    held_out, asked = rows[:HELD_OUT], {row["prompt"] for row in rows[:HELD_OUT]}
    for rate in given.rates:
        run = burnish.train(
            kind(
                model=given.start or f"HuggingFaceTB/SmolLM2-{given.size}-Instruct",
                data=[row for row in rows if row["prompt"] not in asked],
                eval=held_out,
                eval_every=settings["steps"],
                lr=float(rate),
                out=given.out / f"{given.method}-{given.size}-{rate}",
                **settings,
            )
        )
        shutil.rmtree(run.best)  # The optimiser's state is most of a run's size.
        before, after = (row[measure] for row in run.history if measure in row)
        print(f"{given.method} {given.size} lr {rate}: {measure} {before:.3f} -> {after:.3f}", flush=True)


if __name__ == "__main__":
    main()
