"""Writes the recipes' synthetic data to recipes/data. No held-out prompt stands in a training file."""

import itertools
import json
import random
from pathlib import Path

FOLDER = Path(__file__).parent / "data"

NAMES = ["Ada", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal", "Ida", "Jo", "Kit", "Lev"]
THINGS = ["apples", "marbles", "pencils", "shells", "stickers", "tickets"]

GRIEVANCES = [
    "You charged my card twice.",
    "The soup was cold.",
    "My train was cancelled again.",
    "The room smells of smoke.",
    "You sent the wrong size.",
    "The wifi drops every hour.",
    "Nobody answers your phone.",
    "The battery died after a week.",
    "My refund never came.",
    "The driver went to the wrong house.",
    "The update deleted my photos.",
    "You lost my suitcase.",
    "The heater makes a terrible noise.",
    "My booking has disappeared.",
    "The screen arrived cracked.",
    "I waited two hours for a table.",
]
DEMANDS = [
    "This is a disgrace.",
    "I want my money back.",
    "What is wrong with you people?",
    "Sort it out today.",
    "I am never coming back.",
    "How could you let this happen?",
]


def sums(rng):
    """Word problems. Each pair of numbers stands once, so the held-out sums are unseen too."""
    pairs = list(itertools.product(range(2, 30), range(2, 20)))
    rng.shuffle(pairs)
    for start, more in pairs[:384]:
        name, things = rng.choice(NAMES), rng.choice(THINGS)
        question = (
            f"{name} has {start} {things} and gets {more} more. How many {things} does {name} have now?"
        )
        yield {"prompt": question, "answer": str(start + more)}


def complaints(rng):
    prompts = [f"{grievance} {demand}" for grievance in GRIEVANCES for demand in DEMANDS]
    rng.shuffle(prompts)
    return [{"prompt": prompt} for prompt in prompts]


def write(name, rows, held_out):
    rows = list(rows)
    for split, part in (("test", rows[:held_out]), ("train", rows[held_out:])):
        (FOLDER / f"{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write("sums", sums(random.Random(0)), held_out=64)
    write("complaints", complaints(random.Random(0)), held_out=32)
