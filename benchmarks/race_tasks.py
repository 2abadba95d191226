"""The race's tasks. Both sides get the same model, rows, reward, cap and temperature."""

import csv
import json
import random
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEMO = tomllib.loads((ROOT / "recipes/demo.toml").read_text())
NOUNS = (
    *("anchor", "apple", "basket", "bridge", "candle", "castle", "clock", "desert", "doctor", "engine"),
    *("feather", "garden", "hammer", "island", "jacket", "kettle", "ladder", "lemon", "mirror", "monkey"),
    *("needle", "ocean", "pencil", "piano", "rabbit", "rocket", "saddle", "spider", "ticket", "tiger"),
    *("tunnel", "violin", "wallet", "window", "winter", "wizard"),
)
STORY_WORDS = 6


@dataclass(frozen=True)
class Task:
    rows: Callable[[Path], tuple[list[dict], list[dict]]]
    """Training and held-out rows, given Banking77's folder."""
    reward: str
    max_new_tokens: int
    peer_steps: int
    """Enough for TRL to learn clearly."""
    first_share: float
    """Of TRL's time, before which burnish is not evaluated."""
    temperature: float = 1.0
    needs_sft: bool = False


def _asks(text, answer, **more):
    return {"prompt": [{"role": "user", "content": text}], "answer": answer, **more}


def colors(_):
    files = ((ROOT / DEMO[key]).read_text().splitlines() for key in ("data", "eval"))
    return tuple([_asks(row["prompt"], row["answer"]) for row in map(json.loads, lines)] for lines in files)


def intents(folder):
    def read(name):
        with (folder / name).open(newline="", encoding="utf-8") as file:
            return [_asks(f"Which intent? {row['text']}", row["category"]) for row in csv.DictReader(file)]

    train, test = read("train.csv"), read("test.csv")
    asked = {row["prompt"][0]["content"].strip() for row in train}
    unseen = [row for row in test if row["prompt"][0]["content"].strip() not in asked]
    return train, random.Random(0).sample(unseen, min(512, len(unseen)))


def stories(_):
    rng = random.Random(0)
    lists = [", ".join(rng.sample(NOUNS, STORY_WORDS)) for _ in range(2080)]
    rows = [_asks(f"Write a story that uses these words: {words}.", words) for words in lists]
    return rows[32:], rows[:32]


def _words(completion):
    return re.findall(r"[a-z]+", completion[-1]["content"].lower())


def names_color(completions, answer, **_):
    """What the demo's `choice` gives: 1 for naming the right color and no other."""
    known = {row["answer"] for row in colors(None)[0]}
    pairs = zip(completions, answer, strict=True)
    return [float(known.intersection(_words(each)) == {right}) for each, right in pairs]


def is_label(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [float(each[-1]["content"].strip() == right) for each, right in pairs]


def uses_words(completions, answer, **_):
    """The share of the asked words that the story has, in the singular or the plural."""
    used = ({word.removesuffix("s") for word in _words(each)} for each in completions)
    pairs = zip(used, answer, strict=True)
    return [len(words.intersection(asked.split(", "))) / STORY_WORDS for words, asked in pairs]


TASKS = {
    "colors": Task(colors, "names_color", DEMO["max_new_tokens"], 16, 1 / 64, DEMO["temperature"]),
    "intents": Task(intents, "is_label", 16, 160, 1 / 128, needs_sft=True),
    "stories": Task(stories, "uses_words", 128, 12, 1 / 16),
}
