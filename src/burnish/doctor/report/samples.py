"""Picks a few telling samples in one pass over samples.jsonl, in memory that does not grow with it."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.runlog.log import number, step_of

SHOWN = 3
ROWS_FOLLOWED = 1000
"""Of each split, so many prompts are followed from their first answer to their last."""
LONGEST_TEXT = 1500
TRAIN = "train"


@dataclass(frozen=True)
class Sample:
    step: int
    prompt: str
    completion: str
    score: float | None
    remarks: list[str]


@dataclass(frozen=True)
class Change:
    before: Sample
    after: Sample

    @property
    def gain(self) -> float:
        before, after = self.before.score, self.after.score
        return 0 if before is None or after is None else after - before


@dataclass(frozen=True)
class Comparison:
    """One split's prompts that were answered at two different steps."""

    split: str
    changes: list[Change]

    @property
    def rose(self) -> list[Change]:
        return sorted((each for each in self.changes if each.gain > 0), key=lambda each: -each.gain)

    @property
    def fell(self) -> list[Change]:
        return sorted((each for each in self.changes if each.gain < 0), key=lambda each: each.gain)

    @property
    def shown(self) -> list[Change]:
        """The largest rises and the largest fall, so that the choice does not flatter the run."""
        rose, fell = self.rose, self.fell
        level = [each for each in self.changes if not each.gain]
        ranked = [*rose[:1], *fell[:1], *rose[1:], *fell[1:], *level]
        return sorted(ranked[:SHOWN], key=lambda each: -each.gain)


@dataclass
class Ranking:
    """The highest scores times `sign`, one for each prompt. Of equal ones the latest."""

    sign: int
    rows: dict[str, tuple[float, int, dict[str, Any]]] = field(default_factory=dict)
    to_beat: float = -math.inf

    def offer(self, row: dict[str, Any], score: float) -> None:
        if self.sign * score < self.to_beat:
            return
        key, entry = str(row.get("row", row["prompt"])), (self.sign * score, row["step"], row)
        if key not in self.rows or entry[:2] > self.rows[key][:2]:
            self.rows[key] = entry
        if len(self.rows) > SHOWN:
            del self.rows[min(self.rows, key=lambda each: self.rows[each][:2])]
            self.to_beat = min(each[0] for each in self.rows.values())

    def samples(self, measure: str) -> list[Sample]:
        ranked = sorted(self.rows.values(), key=lambda each: each[:2], reverse=True)
        return [_sample(row, measure) for _, _, row in ranked]


@dataclass(frozen=True)
class Selection:
    measure: str
    comparisons: list[Comparison]
    best: list[Sample]
    worst: list[Sample]
    ranked_held_out: bool
    """Whether the best and worst are of the last evaluation, for want of scored training samples."""


def select(path: Path, last_step: int, measure: str = "reward") -> Selection:
    """`measure` is the field to rank by. Steps after `last_step` are passed over."""
    followed: dict[str, dict[str, Change]] = {}
    trained, held_out, evaluated_at = (Ranking(1), Ranking(-1)), (Ranking(1), Ranking(-1)), -1
    for row in _rows(path):
        step, split, score = row["step"], row["split"], _score(row, measure)
        if step > last_step:
            continue
        if not row.get("given"):
            _follow(followed.setdefault(split, {}), row, measure)
        if score is None or (split == TRAIN and row.get("given")):
            continue
        if split != TRAIN and step > evaluated_at:
            held_out, evaluated_at = (Ranking(1), Ranking(-1)), step
        for ranking in trained if split == TRAIN else held_out:
            ranking.offer(row, score)
    comparisons = [
        Comparison(split, changes)
        for split, rows in followed.items()
        if (changes := [each for each in rows.values() if each.after.step > each.before.step])
    ]
    comparisons = [each for each in comparisons if each.split != TRAIN] or comparisons
    best, worst = trained if trained[0].rows else held_out
    return Selection(measure, comparisons, best.samples(measure), worst.samples(measure), not trained[0].rows)


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """A line that is no sample, such as a last one that is still being written, is passed over."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            whole = isinstance(row, dict) and "prompt" in row and "completion" in row
            if whole and (step := step_of(row)) is not None and isinstance(row.get("split"), str):
                yield row | {"step": step}


def _follow(changes: dict[str, Change], row: dict[str, Any], measure: str) -> None:
    """Of a step's several answers to a prompt the first counts, which is as good as a random one."""
    key = str(row.get("row", row["prompt"]))
    if key not in changes and len(changes) < ROWS_FOLLOWED:
        first = _sample(row, measure)
        changes[key] = Change(first, first)
    elif key in changes and row["step"] > changes[key].after.step:
        changes[key] = Change(changes[key].before, _sample(row, measure))


def _score(row: dict[str, Any], measure: str) -> float | None:
    score = number(row.get(measure))
    return score if score is not None and math.isfinite(score) else None


def _sample(row: dict[str, Any], measure: str) -> Sample:
    remarks = [str(row["side"])] if "side" in row else []
    remarks += ["cut off by the token limit"] if row.get("truncated") else []
    return Sample(row["step"], _text(row["prompt"]), _text(row["completion"]), _score(row, measure), remarks)


def _text(value: Any) -> str:
    """A long text loses its middle, since a question or an answer tends to come last."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        turns = (f"{each.get('role')}: {each.get('content')}" for each in value)
        value = "\n".join(turns) if len(value) > 1 else value[0].get("content")
    text, half = str(value), LONGEST_TEXT // 2
    if len(text) <= LONGEST_TEXT + 100:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
