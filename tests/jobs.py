"""Small whole runs on a tiny model."""

import json

import burnish

PROMPTS = [{"prompt": f"Say something about {n}.", "answer": str(n)} for n in range(12)]
HELD_OUT = [{"prompt": f"What of {n}?", "answer": str(n)} for n in range(8)]


def letters(completion):
    """A dense reward, so that nearly every group has a gradient."""
    return sum(each.isascii() and each.isalpha() for each in completion) / 6


def grpo(model, out, **changes):
    settings = {"data": PROMPTS, "reward": letters, "steps": 2, "batch_size": 3, "group_size": 4}
    settings |= {"max_new_tokens": 6, "lr": 1e-2}
    return burnish.train(burnish.GRPO(model=model, out=out, **settings | changes))


def grpo_in_process(model, out, **changes):
    """Starting a reward's worker takes longer than the run."""
    return grpo(model, out, **{"reward_workers": 0} | changes)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def training_rows(run):
    return [row for row in run.history if "learning_rate" in row]


def without_timings(rows):
    timed = ("timer/", "step_time", "runtime", "per_second")
    return [
        {key: value for key, value in row.items() if not any(map(key.__contains__, timed))} for row in rows
    ]
