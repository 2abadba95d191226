"""Races burnish against TRL to a held-out score, and prints the result as Markdown.

TRL trains for a task's steps at three rates, and on two more seeds at the rate that scored best. The target
is the median of its three last scores. A run's time is the seconds of training steps until its held-out
score first reaches the target, interpolated between evaluations. The figure is TRL's median time over
burnish's. burnish is given the task and nothing else. TRL has bfloat16 if the CPU has units for it.

Each run's result is kept in --out, so a race that was stopped goes on where it was.
"""

import argparse
import json
import math
import sys
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean, geometric_mean, median

from compare import SideFailed, measure, peer_dtypes
from race_tasks import TASKS
from report import table
from workloads import SMALL

import burnish
from burnish.data import Order

SEEDS = (0, 1, 2)
RATES = (8e-6, 2e-5, 5e-5)
PEER = {"batch_size": 4, "group_size": 8}
PEER_EVALUATIONS = 4
# Spelt out, so that no default of burnish's can change what its stand-in for TRL does.
AS_TRL = {"preset": "dapo", "lr_schedule": "constant", "warmup_steps": 0, "resample": 0, "minibatches": 1}
AS_TRL |= {"adam_beta1": 0.9, "adam_beta2": 0.999, "max_grad_norm": 1.0, "weight_decay": 0.0}
AS_TRL |= {"dtype": "float32"}
TIMED_STEPS = 3
"""Of TRL, with an untimed first, at each end of its stand-in's run."""
NEVER = 10**9


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; all by default")
    add("--banking77", type=Path, metavar="DIR", help="the folder of its train.csv and test.csv")
    add("--out", type=Path, default=Path("runs/race"), metavar="DIR")
    add("--model", default=SMALL)
    add("--stand-in", action="store_true", help="take TRL's scores from burnish, run with TRL's settings")
    add("--whole", type=int, default=0, metavar="N", help="seeds on which burnish takes all of TRL's time")
    arguments = parser.parse_intermixed_args(argv)
    arguments.tasks = arguments.tasks or list(TASKS)
    for name in arguments.tasks:
        if name not in TASKS:
            parser.error(f"there is no task '{name}'. Choose from {', '.join(TASKS)}.")
    if "intents" in arguments.tasks and not (arguments.banking77 and arguments.banking77.is_dir()):
        parser.error("the task 'intents' needs --banking77 DIR, with that data set's train.csv and test.csv.")
    return arguments


def time_to(target, run):
    """Infinite if it never gets there."""
    spent = [0, *accumulate(step["seconds"] for step in run["steps"])]
    for (start, low), (end, high) in pairwise(run["held_out"]):
        if low < target <= high:
            return spent[start] + (spent[end] - spent[start]) * (target - low) / (high - low)
    return math.inf


def last_score(run):
    return run["held_out"][-1][1]


class Race:
    def __init__(self, name, arguments):
        self.name, self.task, self.arguments = name, TASKS[name], arguments
        self.rows, held_out = self.task.rows(arguments.banking77)
        self.settings = {
            "model": self._sft_start() if self.task.needs_sft else arguments.model,
            "reward": f"{Path(__file__).with_name('race_tasks.py').resolve()}:{self.task.reward}",
            "max_new_tokens": self.task.max_new_tokens,
            "temperature": self.task.temperature,
            "eval": held_out,
            "device": "cpu",
        }
        self.known = {}
        """The starting model's score, once a run has measured it."""

    def peer_curves(self):
        """The best rate, and its runs. Of rates that end level, the best is the one that led."""
        tried = {rate: self._peer(rate, SEEDS[0]) for rate in RATES}
        rate = max(RATES, key=lambda each: [score for _, score in reversed(tried[each]["held_out"])])
        return rate, [self._peer(rate, seed) for seed in SEEDS]

    def peer(self):
        rate, runs = self.peer_curves()
        if not self.arguments.stand_in:
            return rate, runs
        ends = {"first": self.settings["model"], "last": str(self._weights(rate))}
        untested = {key: value for key, value in self.settings.items() if key != "eval"}
        timing = untested | PEER | {"steps": TIMED_STEPS, "lr": rate, "seed": SEEDS[0]}
        timed = [self._trl(f"TRL-{end}-steps", timing | {"model": model}) for end, model in ends.items()]
        seconds = fmean(step["seconds"] for each in timed for step in each["steps"][1:])
        return rate, [run | {"steps": [step | {"seconds": seconds} for step in run["steps"]]} for run in runs]

    def ours(self, seed, target, allowed):
        """It is evaluated whenever its time has grown by a factor of the root of 2."""
        halves = round(-2 * math.log2(self.task.first_share))
        marks = [allowed * 2 ** (-half / 2) for half in range(halves, 0, -1)]
        settings = self.settings | {"seed": seed, "minutes": allowed / 60, "eval_every": NEVER}
        whole = seed in SEEDS[: self.arguments.whole]
        variant = f"burnish-whole-{seed}" if whole else f"burnish-{seed}"
        return self._run(variant, "racer", settings, marks=marks, target=target, goes_on=whole)

    def result(self):
        rate, theirs = self.peer()
        target, before = median(map(last_score, theirs)), theirs[0]["held_out"][0][1]
        allowed = median(sum(step["seconds"] for step in run["steps"]) for run in theirs)
        ours = [self.ours(seed, target, allowed) for seed in SEEDS]
        times = [[time_to(target, run) for run in runs] for runs in (theirs, ours)]
        ratio = median(times[0]) / median(times[1]) if target > before else math.nan
        cells = {"before": f"{before:.3f}", "TRL's rate": f"{rate:g}"}
        cells["TRL's last scores"] = _listed(map(last_score, theirs), ".3f")
        cells["tokens an answer"] = f"{fmean(step['length'] for run in ours for step in run['steps']):.0f}"
        if whole := ours[: self.arguments.whole]:
            cells["burnish's last scores"] = _listed(map(last_score, whole), ".3f")
        cells |= {"TRL's seconds": _listed(times[0], ".0f"), "burnish's": _listed(times[1], ".0f")}
        return ratio, cells | {"ratio": f"{ratio:.1f}"}

    def _peer(self, rate, seed):
        steps = self.task.peer_steps
        settings = self.settings | PEER | {"steps": steps, "eval_every": steps // PEER_EVALUATIONS}
        settings |= {"lr": rate, "seed": seed}
        if not self.arguments.stand_in:
            return self._trl(f"TRL-{rate:g}-{seed}", settings)
        kept = {"keep": str(self._weights(rate))} if seed == SEEDS[0] else {}
        return self._run(f"stand-in-{rate:g}-{seed}", "racer", settings | AS_TRL, **kept)

    def _trl(self, variant, settings):
        order = Order(len(self.rows), settings["seed"]).take(settings["steps"] * settings["batch_size"])
        return self._run(variant, "TRL", settings | {"dtype": peer_dtypes("auto", "cpu")[0]}, order=order)

    def _weights(self, rate):
        return self.arguments.out.resolve() / f"{self.name}-stand-in-{rate:g}"

    def _run(self, variant, side, settings, **more):
        path = self.arguments.out / f"{self.name}-{variant}.json"
        if not path.exists():
            print(f"{self.name}: {variant}", file=sys.stderr, flush=True)
            job = {"side": side, "workload": self.name, "variant": variant, "method": "GRPO"}
            result = measure(job | {"rows": self.rows, "settings": settings} | self.known | more)
            result["settings"].pop("eval", None)
            path.write_text(json.dumps(result))
        result = json.loads(path.read_bytes())
        if result["held_out"]:
            self.known = {"before": result["held_out"][0][1]}
        return result

    def _sft_start(self):
        out = self.arguments.out.resolve() / "start"
        if not (out / "final").exists():
            given = {"prompt_template": "Which intent? {text}", "column": {"completion": "category"}}
            given |= {"model": self.arguments.model, "data": self.arguments.banking77 / "train.csv"}
            given |= {"dtype": "float32"}
            burnish.train(burnish.SFT(**given, steps=30, batch_size=16, out=out))
        return str(out / "final")


def _listed(values, form):
    return ", ".join("never" if math.isinf(value) else format(value, form) for value in values)


def main(argv=None):
    arguments = parse_arguments(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    try:
        results = {name: Race(name, arguments).result() for name in arguments.tasks}
    except SideFailed as error:
        print(error, file=sys.stderr)
        return 1
    print(table({name: cells for name, (_, cells) in results.items()}))
    ratios = [ratio for ratio, _ in results.values()]
    if all(ratio > 0 and math.isfinite(ratio) for ratio in ratios):
        print(f"\nGeometric mean: {geometric_mean(ratios):.1f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
