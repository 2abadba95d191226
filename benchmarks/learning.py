"""Trains recipes/sums.toml with burnish and with TRL, and plots held-out reward against steps and time.

Both sides get the same settings, the same rows in each step and, unless told otherwise, the same random
numbers to sample with. Run it from the project's root.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import tomllib
from functools import partial
from itertools import accumulate
from pathlib import Path

from compare import measure
from matplotlib.figure import Figure
from workloads import COMMON

import burnish
from burnish.data import Order
from burnish.rewards.builtin import number

RECIPE = Path("recipes/sums.toml")
# TRL's lines are wide and lie underneath, so that both sides show where they coincide.
STYLES = {
    "burnish": {"color": "#c2571a", "marker": "o", "markersize": 3, "linewidth": 1.2, "zorder": 3},
    "TRL": {"color": "#8fb3d9", "marker": "o", "markersize": 7, "linewidth": 4},
}


def correct(completions, answer, **_):
    """The recipe's reward, as TRL calls one."""
    return [number(each[0]["content"], wanted) for each, wanted in zip(completions, answer, strict=True)]


def ours(seed):
    with tempfile.TemporaryDirectory(prefix="burnish-benchmark-") as folder:
        started, flags = time.perf_counter(), ["--device", "cpu", "--seed", str(seed), "--out", folder]
        subprocess.run(
            [sys.executable, "-m", "burnish", "run", RECIPE, *flags], stdout=sys.stderr, check=True
        )
        history = burnish.Run(folder).history
        return {
            "whole_process": time.perf_counter() - started,
            "seconds": [row["step_time"] for row in history if "step_time" in row],
            "training": [(row["reward"], row["grad_norm"]) for row in history if "grad_norm" in row],
            "held_out": [(row["step"], row["eval_reward"]) for row in history if "eval_reward" in row],
        }


def as_chats(path):
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]


def theirs(seed, same_noise):
    recipe = tomllib.loads(RECIPE.read_text())
    rows, held_out = (as_chats(recipe[key]) for key in ("data", "eval"))
    job = {"side": "TRL", "workload": "demo", "variant": "", "method": "GRPO", "rows": rows}
    job["order"] = Order(len(rows), seed).take(recipe["steps"] * recipe["batch_size"])
    job["settings"] = COMMON | recipe | {"seed": seed, "reward": f"{__file__}:correct", "eval": held_out}
    job["settings"]["same_noise"] = same_noise
    result = measure(job)
    seconds = [step["seconds"] for step in result["steps"]]
    return {"seconds": seconds, "training": result["training"], "held_out": result["held_out"]}


def plot(results, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for each in results:
        (steps, rewards), spent = zip(*each["held_out"], strict=True), [0, *accumulate(each["seconds"])]
        style = STYLES[each["side"]]
        by_step.plot(steps, rewards, label=None if each["seed"] else each["side"], **style)
        by_time.plot([spent[step] for step in steps], rewards, **style)
    by_step.set(xlabel="step", ylabel="held-out reward", ylim=(0, 1), xticks=steps)
    by_time.set(xlabel="seconds of training")
    by_step.legend(frameon=False)
    for axes in (by_step, by_time):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    parser.add_argument("--plot", type=Path, default=Path("learning.png"), metavar="FILE")
    parser.add_argument("--own-noise", action="store_true", help="let TRL draw its own random numbers")
    arguments, results = parser.parse_args(), []
    for side, train in {"burnish": ours, "TRL": partial(theirs, same_noise=not arguments.own_noise)}.items():
        for seed in range(arguments.seeds):
            results.append({"side": side, "seed": seed} | train(seed))
            print(json.dumps(results[-1]), flush=True)
    plot(results, arguments.plot)


if __name__ == "__main__":
    main()
