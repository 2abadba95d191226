"""reasoning-gym's tasks as data: `gym:NAME`, then any `:OPTION=VALUE`, and `:test` for the held-out rows."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from burnish.data.formats.stream import Records, Stream
from burnish.errors import InputError, suggestion
from burnish.extras import import_extra
from burnish.json_values import json_in

PREFIX = "gym:"
TEST = "test"
TRAINING_ROWS, TEST_ROWS = 2000, 100
# An item's seed is the task's plus its index, so a nearby seed would give the same items again.
TEST_SEED_OFFSET = 10**9
INSTRUCTION = "Put your final answer between <answer> and </answer>."


def read_task(source: str, name: str) -> Stream:
    return Stream(name, "item", _rows(source))


@functools.cache
def task_of(source: str) -> Any:
    gym = import_extra("reasoning_gym", "gym", f"The task {source}")
    name, *parts = source.removeprefix(PREFIX).split(":")
    known = gym.factory.DATASETS
    if name not in known:
        hint = suggestion(name, known) or f" It has: {', '.join(sorted(known))}."
        raise InputError(f"reasoning-gym has no task '{name}'.{hint}")
    fields, options = [each.name for each in dataclasses.fields(known[name][1])], dict[str, Any]()
    for key, equals, text in (part.partition("=") for part in parts if part != TEST):
        if key not in fields or not equals:
            raise InputError(f"Write {name}:OPTION=VALUE, not '{key}'. Its options are {', '.join(fields)}.")
        options[key] = json_in(text.lower() if text in ("True", "False") else text, default=text)
    try:
        options = {"size": TRAINING_ROWS, "seed": 0} | options
        if TEST in parts:
            options |= {"size": TEST_ROWS, "seed": options["seed"] + TEST_SEED_OFFSET}
        return gym.create_dataset(name, **options)
    except Exception as error:  # Tasks check their options with asserts, or not at all.
        raise InputError(f"The task {source} refuses its options: {error}") from error


def _rows(source: str) -> Records:
    training = ":".join(part for part in source.split(":") if part != TEST)
    # Small tasks repeat their questions whatever the seed.
    seen = {item["question"] for item in _items(training)} if training != source else set()
    fresh = [(index, item) for index, item in enumerate(_items(source)) if item["question"] not in seen]
    if not fresh:
        raise InputError(f"{source} has no question that training lacks. Lower its size, or make it harder.")
    for index, item in fresh:
        prompt, answer = f"{item['question'].rstrip()}\n\n{INSTRUCTION}", item["answer"]
        columns = {"answer": answer if answer is None else str(answer), "gym_task": source, "gym_item": index}
        yield index + 1, {"prompt": prompt, **columns}


def _items(source: str) -> Iterator[dict[str, Any]]:
    task = task_of(source)
    try:
        yield from (task[index] for index in range(len(task)))
    except Exception as error:
        raise InputError(f"The task {source} cannot make its items: {error!r}. Check its options.") from error
