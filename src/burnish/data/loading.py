"""Reads a source once, checks every row against a shape, and keeps the result as a table."""

import json
import logging
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from burnish.data.answers import TARGET_COLUMNS, target_of
from burnish.data.columns import listed, loose, match_columns, missing_column
from burnish.data.dialects import CHAT_COLUMNS, DIALECT_COLUMNS, Derived, derive_columns
from burnish.data.identity import prompt_hash
from burnish.data.limits import check_columns, too_deep
from burnish.data.messages import CellError, before_last_reply, parse_message_list
from burnish.data.prompt_template import PromptTemplate
from burnish.data.shapes import Layout, Shape
from burnish.data.sources import Source, open_stream
from burnish.data.stream import TEMPLATE_COLUMNS, Stream
from burnish.data.table import RowStore, Table
from burnish.errors import BurnishError, InputError

logger = logging.getLogger("burnish")

Identity = tuple[Mapping[str, Any], Collection[str]]
"""The cells and the layout by which a row's prompt is known."""


def open_table(
    source: Source,
    shape: Shape,
    *,
    renames: Mapping[str, str] = {},
    required: Mapping[str, str] = {},
    name: str | None = None,
    prompt_template: str | None = None,
) -> Table:
    """Read and check every row of a file, a data set, a list of dicts or a `datasets.Dataset`.

    `renames` maps a wanted column to the source's name for it. `required` maps further columns that
    must exist to who needs them. `name` stands for the source in messages.
    """
    template = PromptTemplate(prompt_template, renames) if prompt_template is not None else None
    required = {**required, **dict.fromkeys(template.columns if template else (), "--prompt-template")}
    wanted = tuple(dict.fromkeys([*shape.columns, *renames, *required]))
    stream = open_stream(source, name, (*wanted, *renames.values(), *DIALECT_COLUMNS))
    checker = _RowChecker(stream, shape, wanted, renames, template)
    store = RowStore(stream.where)
    for number, record in stream.records:
        cells, identity = checker.check(number, record)
        try:
            store.append(number, cells, prompt_hash(*identity))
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
    computed: dict[str, Callable[[Mapping[str, Any]], Any]] = {"prompt": template.fill} if template else {}
    if "answer" in required and "answer" not in (*checker.columns, *renames) and checker.has_targets:
        computed["answer"] = target_of
    for column in (*required, *renames):
        if column not in checker.columns and (column not in computed or column in renames):
            raise missing_column(column, checker.found, renames, stream.name, required.get(column))
    table = Table(stream.name, tuple(checker.columns), store, range(len(store)), computed)
    table.unnamed_splits = stream.unnamed_splits
    return table


@dataclass(frozen=True)
class _Plan:
    """How to read the records that have one set of keys."""

    origins: dict[str, str]
    derived: dict[str, Derived]
    layout: Layout


class _RowChecker:
    """Renames and normalises records, and gathers the column names that they bring."""

    def __init__(
        self,
        stream: Stream,
        shape: Shape,
        wanted: tuple[str, ...],
        renames: Mapping[str, str],
        template: PromptTemplate | None,
    ) -> None:
        self.found: dict[str, None] = {}
        self.columns: dict[str, None] = {}
        self._stream, self._renames, self._template = stream, renames, template
        self._wanted = (*wanted, "system", *TEMPLATE_COLUMNS)
        self._shape = shape.having([*renames, "prompt"] if template else renames)
        self._has_choice = len(self._shape.layouts) > 1
        # The columns of a layout that the user has ruled out must not be taken for the row's.
        self._ruled_out = set(shape.columns) - {
            "text",
            *self._shape.columns,
            *(template.columns if template else ()),
        }
        self._prompt_is_whole_chat = loose(renames.get("prompt", "")) in CHAT_COLUMNS
        self._plans: dict[tuple[str, ...], _Plan] = {}

    @property
    def has_targets(self) -> bool:
        return any(column in self.columns for column in TARGET_COLUMNS)

    def check(self, number: int, record: dict[str, Any]) -> tuple[dict[str, Any], Identity]:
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
        if self._template:
            try:
                return cells, ({"prompt": self._template.own_text(cells)}, ["prompt"])
            except CellError as error:
                raise InputError(f"{self._stream.where(number)}: column {error}") from None
        if self._prompt_is_whole_chat and isinstance(cells["prompt"], list):
            cells["prompt"] = before_last_reply(cells["prompt"])
        if "text" in plan.layout and self._has_choice:
            _require_within_text(cells, plan.origins, self._stream.where(number))
        return cells, (cells, plan.layout)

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
        origins = {column: old for column, old in origins.items() if column not in self._ruled_out}
        if "messages" in derived:  # It says all that its origin did, so the row is not kept twice.
            origins = {column: old for column, old in origins.items() if old != derived["messages"].origin}
        if derived and not derived.keys() <= self.columns.keys():
            sources = listed(each.origin for each in derived.values())
            logger.info("%s: %s made from %s.", self._stream.name, listed(derived), sources)
        columns = dict.fromkeys([*derived, *origins])
        self.columns.update(columns)
        layout = self._shape.recognise([*columns, "prompt"] if self._template else columns)
        if self._template:
            layout = {column: normalise for column, normalise in layout.items() if column != "prompt"}
            for column in self._template.columns:
                if column not in columns:
                    raise missing_column(column, keys, self._renames, where, "--prompt-template")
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
        return {
            column: each
            for column, each in derived.items()
            if column in layout and not (self._template and column == "prompt")
        }


def _require_within_text(cells: Mapping[str, Any], origins: Mapping[str, str], where: str) -> None:
    """A row that is read as `text` would leave out half of a prompt and its completion."""
    for column, other in (("prompt", "completion"), ("completion", "prompt")):
        if cells.get(column) not in (None, "") and str(cells[column]).strip() not in cells["text"]:
            raise InputError(
                f"{where} has a {column!r} that training on its 'text' would leave out. If that text is the "
                f"{other}, add --column {other}={origins['text']}. To train on it alone, add "
                "--column text=text."
            )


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
