"""Reads a source once, checks every row against a shape, and keeps the result as a table."""

import json
import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish.data.columns import listed, match_columns, missing_column
from burnish.data.dialects import DIALECT_COLUMNS, Derived, derive_columns
from burnish.data.identity import prompt_hash
from burnish.data.limits import check_columns, too_deep
from burnish.data.messages import CellError, parse_message_list
from burnish.data.shapes import Layout, Shape
from burnish.data.sources import Source, open_stream
from burnish.data.stream import Stream
from burnish.data.table import RowStore, Table
from burnish.errors import BurnishError, InputError

logger = logging.getLogger("burnish")


def open_table(
    source: Source,
    shape: Shape,
    *,
    renames: Mapping[str, str] = {},
    required: Mapping[str, str] = {},
    name: str | None = None,
) -> Table:
    """Read and check every row of a file, a data set, a list of dicts or a `datasets.Dataset`.

    `renames` maps a wanted column to the source's name for it. `required` maps further columns that
    must exist to who needs them. `name` stands for the source in messages.
    """
    wanted = tuple(dict.fromkeys([*shape.columns, *renames, *required]))
    stream = open_stream(source, name, (*wanted, *renames.values(), *DIALECT_COLUMNS))
    checker = _RowChecker(stream, shape, wanted, renames)
    store = RowStore(stream.where)
    for number, record in stream.records:
        cells, layout = checker.check(number, record)
        try:
            store.append(number, cells, prompt_hash(cells, layout))
        except RecursionError:
            raise too_deep(stream.where(number)) from None
        except (ValueError, TypeError) as error:
            raise _unstorable(cells, error, stream.where(number)) from None
        except OSError as error:
            raise BurnishError(
                f"Cannot keep the rows of {stream.name} in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from error
    checker.check_renames_agree()
    if not store:
        raise InputError(f"{stream.name} has no rows. Give it at least one.")
    for column in (*required, *renames):
        if column not in checker.columns:
            raise missing_column(column, checker.found, renames, stream.name, required.get(column))
    return Table(stream.name, tuple(checker.columns), store, range(len(store)))


@dataclass(frozen=True)
class _Plan:
    """How to read the records that have one set of keys."""

    origins: dict[str, str]
    derived: dict[str, Derived]
    layout: Layout


class _RowChecker:
    """Renames and normalises records, and gathers the column names that they bring."""

    def __init__(
        self, stream: Stream, shape: Shape, wanted: tuple[str, ...], renames: Mapping[str, str]
    ) -> None:
        self.found: dict[str, None] = {}
        self.columns: dict[str, None] = {}
        self._stream, self._shape, self._wanted, self._renames = stream, shape, wanted, renames
        self._plans: dict[tuple[str, ...], _Plan] = {}

    def check(self, number: int, record: dict[str, Any]) -> tuple[dict[str, Any], Layout]:
        keys = tuple(record)
        if (plan := self._plans.get(keys)) is None:
            plan = self._plans[keys] = self._make_plan(keys, self._stream.where(number))
        cells = {column: record[origin] for column, origin in plan.origins.items()}
        for column, normalise in plan.layout.items():
            derived = plan.derived.get(column)
            try:
                cell = derived.make(record) if derived else cells[column]
                cells[column] = normalise(parse_message_list(cell) if self._stream.lists_as_text else cell)
            except CellError as error:
                origin = derived.origin if derived else plan.origins[column]
                raise InputError(f"{self._stream.where(number)}: column {origin!r} {error}") from None
        return cells, plan.layout

    def check_renames_agree(self) -> None:
        """Refuse a column that is passed over in some rows and stands in for its replacement in others."""
        for column, old in self._renames.items():
            origins = {plan.origins.get(column) for keys, plan in self._plans.items() if column in keys}
            if column in origins and len(origins) > 1:
                raise InputError(
                    f"{self._stream.name}: some rows have both {old!r} and {column!r}, and others only "
                    f"{column!r}. Give every row {old!r}, or drop --column {column}={old}."
                )

    def _make_plan(self, keys: tuple[str, ...], where: str) -> _Plan:
        origins = match_columns(keys, self._wanted, self._renames, where)
        self.found.update(dict.fromkeys(keys))
        check_columns(len(self.found), where)
        derived = self._derive(keys, origins)
        if "messages" in derived:  # It says all that its origin did, so the row is not kept twice.
            origins = {column: old for column, old in origins.items() if old != derived["messages"].origin}
        if derived and not derived.keys() <= self.columns.keys():
            sources = listed(each.origin for each in derived.values())
            logger.info("%s: %s made from %s.", self._stream.name, listed(derived), sources)
        columns = dict.fromkeys([*derived, *origins])
        self.columns.update(columns)
        layout = self._shape.recognise(columns)
        if missing := [column for column in layout if column not in columns]:
            lacking = [column for column in missing if column != "prompt"] or missing
            error = missing_column(lacking[0], keys, self._renames, where)
            raise InputError(f"{self._shape.summary} {error}".lstrip())
        return _Plan(origins, derived, layout)

    def _derive(self, keys: tuple[str, ...], origins: Mapping[str, str]) -> dict[str, Derived]:
        """A prompt that the source has, or a layout that --column picks, comes before another's layout."""
        accepted = self._shape.columns
        own = {"prompt", "messages", *({"text"} & self._renames.keys())}
        if any(column in origins and column in accepted for column in own):
            return {}
        derived = {name: each for name, each in derive_columns(keys, accepted).items() if name not in origins}
        layout = self._shape.recognise([*derived, *origins])
        return {column: each for column, each in derived.items() if column in layout}


def _unstorable(cells: Mapping[str, Any], error: Exception, where: str) -> InputError:
    for column, cell in cells.items():
        try:
            json.dumps({column: cell}, ensure_ascii=False, allow_nan=False).encode()
        except UnicodeEncodeError:
            return InputError(f"{where}: column {column!r} holds half of a Unicode character. Remove it.")
        except ValueError:
            return InputError(
                f"{where}: column {column!r} holds NaN or infinity, which JSON cannot hold. "
                "Write null (None in Python) for a missing value."
            )
        except TypeError:
            break
    return InputError(f"{where} cannot be saved as JSON ({error}). Use text, numbers, lists and dicts.")
