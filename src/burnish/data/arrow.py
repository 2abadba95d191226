"""Reads Parquet files, and turns Arrow's values into JSON's."""

import datetime
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from burnish.data.columns import count_named, listed
from burnish.data.packing import CHUNK, open_seekable
from burnish.data.stream import Records, Stream
from burnish.errors import InputError
from burnish.extras import import_extra

logger = logging.getLogger("burnish")

BATCH_ROWS = 256


def read_parquet(path: Path, name: str, wanted: Collection[str]) -> Stream:
    return Stream(name, "row", arrow_records(_parquet_rows(path, name, wanted), name), lists_as_text=True)


def _parquet_rows(path: Path, name: str, wanted: Collection[str]) -> Iterable[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {name}")
    with open_seekable(path) as file:
        try:
            reader = parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
            columns = readable_columns(reader.schema_arrow, name, wanted)
            for batch in reader.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts="strict")
        except (OSError, ValueError, KeyError, OverflowError, NotImplementedError) as error:
            raise InputError(
                f"{name} cannot be read as Parquet ({str(error).strip()}). Copy or export it again."
            ) from None


def readable_columns(schema: Any, name: str, wanted: Collection[str]) -> list[str]:
    """All but pandas' row labels, and the images, audio and other bytes that nobody asked for."""
    if repeated := [column for column, count in Counter(schema.names).items() if count > 1]:
        raise InputError(f"{name} names the column {repeated[0]!r} twice. Rename one.")
    binary = [each.name for each in schema if _has_bytes(each.type) and not count_named([each.name], wanted)]
    if binary:
        logger.warning("%s: columns of binary data are left out: %s.", name, listed(binary))
    return [each for each in schema.names if each not in binary and not each.startswith("__index_level_")]


def _has_bytes(kind: Any) -> bool:
    if kind.num_fields:
        return any(_has_bytes(kind.field(place).type) for place in range(kind.num_fields))
    return "binary" in str(kind)


def arrow_records(rows: Iterable[dict[str, Any]], name: str) -> Records:
    for number, row in enumerate(rows, 1):
        try:
            yield number, {column: _plain(cell) for column, cell in row.items()}
        except UnicodeDecodeError:
            raise InputError(f"{name} row {number} holds bytes that are not UTF-8 text. Remove it.") from None


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value  # NaN is pandas' missing value.
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
