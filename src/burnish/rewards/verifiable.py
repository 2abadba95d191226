"""The rewards that an extra checks. They run in a worker, since either library can hang on an answer."""

import re
import threading
from typing import Any

from burnish.data.gym import task_of
from burnish.extras import import_extra
from burnish.rewards.builtin import is_blank

SECONDS = 5
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_DELIMITED = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\boxed|\\\[|\\\(", re.DOTALL)


def math(completion: str, answer: Any) -> float | None:
    """1 if math-verify finds the completion's final answer equal to `answer`."""
    if is_blank(answer):
        return None
    checker = import_extra("math_verify", "math", "The reward 'math'")
    # Its timeouts use signals, which only the main thread may set.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    final = str(answer).rpartition("####")[2].strip()
    # Bare LaTeX, such as 2\sqrt{3}, would be read as its first number.
    expected = checker.parse(final if _DELIMITED.search(final) else f"${final}$", parsing_timeout=seconds)
    if all(isinstance(each, str) for each in expected):  # What it cannot read, it gives back as text.
        raise ValueError(f"math-verify cannot read the answer {answer!r}.")
    given = checker.parse(completion, parsing_timeout=seconds)
    return float(checker.verify(expected, given, timeout_seconds=seconds))


def gym(completion: str, prompt: str, gym_task: str, gym_item: int) -> float:
    """1 for full marks from the task's own scorer, which gives part of them for merely naming the answer."""
    task = task_of(gym_task)
    item = task[int(gym_item)]
    if not prompt.startswith(item["question"].rstrip()):
        raise ValueError(f"{gym_task} gave another question this time. Set PYTHONHASHSEED=0 for this task.")
    return float(task.score_answer([completion, *_TAGGED.findall(completion)][-1].strip(), item) >= 1)
