"""Turns rows into groups, and reports those that cannot be used."""

import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from burnish.data import Row, Table
from burnish.errors import InputError
from burnish.groups import Group
from burnish.training.method import Method, UnusableRow

log = logging.getLogger("burnish")

ROWS_CHECKED = 500
ROWS_NAMED = 5


class Encoder:
    def __init__(self, method: Method[Any]) -> None:
        self._method = method
        self._named: set[str] = set()
        self.mean_lengths: list[tuple[float, float]] = []
        """For each table checked, the tokens of a row's prompt and of its answers."""
        self.longest_answer = 0

    def encode(self, rows: Iterable[Row], split: str, first_serial: int = 0) -> list[Group]:
        groups = []
        for serial, row in enumerate(rows, first_serial):
            try:
                group = self._method.encode(row)
            except (UnusableRow, InputError) as reason:
                # `check` refuses bad input, but on a sample. A row found only now must not end the run.
                self._method.metrics.sum("skipped_rows", 1)
                unusable = isinstance(reason, UnusableRow)
                self._name(f"{row.where} is skipped: it {reason}." if unusable else f"Skipped: {reason}")
                continue
            group.row, group.serial, group.split = row, serial, split
            groups.append(group)
        return groups

    def check(self, table: Table) -> str | None:
        """Encode rows from all over the table, or all in a dry run. Returns what there is to say of them."""
        stride = 1 if self._method.settings.dry_run else math.ceil(len(table) / ROWS_CHECKED)
        places = range(0, len(table), stride)
        skipped, skips = Counter[str](), list[str]()
        tokens = Counter[str]()

        def usable() -> Iterator[Group]:
            for row in map(table.__getitem__, places):
                try:
                    group = self._method.encode(row)
                    answers = sum(len(each.ids) for each in group.completions)
                    tokens.update(rows=1, prompt=len(group.prompt), answers=answers)
                    self.longest_answer = max([self.longest_answer, *map(len, group.completions)])
                    yield group
                except UnusableRow as reason:
                    skipped[reason.kind] += 1
                    skips.extend([f"{row.where} is skipped: it {reason}."][: ROWS_NAMED - len(skips)])

        groups = usable()
        if (first := next(groups, None)) is None:
            raise InputError(f"None of the {len(places)} rows checked can be used. For one, {skips[0]}")
        findings = self._method.survey(itertools.chain([first], groups), skipped)
        deque(groups, maxlen=0)
        self.mean_lengths.append((tokens["prompt"] / tokens["rows"], tokens["answers"] / tokens["rows"]))
        for message in skips:
            self._name(message)
        if skipped:
            findings.append(f"{skipped.total()} in all are skipped")
        checked = f"{len(places)} rows" if stride == 1 else f"a sample of {len(places)} rows"
        return f"Of {checked} in {table.name}: {'; '.join(findings)}." if findings else None

    def _name(self, message: str) -> None:
        if message not in self._named and len(self._named) < ROWS_NAMED:
            self._named.add(message)
            last = len(self._named) == ROWS_NAMED
            log.warning("%s%s", message, " Any more are only counted, as skipped_rows." if last else "")
