"""Reads Parquet files, and turns Arrow's values into JSON's."""

import datetime
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from burnish.data.columns import count_named, listed
from burnish.data.expansion import rows_a_batch
from burnish.data.packing import CHUNK, open_seekable
from burnish.data.padding import without_padding
from burnish.data.stream import Records, Stream, needed_columns
from burnish.errors import InputError
from burnish.extras import import_extra

logger = logging.getLogger("burnish")

_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


def read_parquet(path: Path, name: str, wanted: Collection[str]) -> Stream:
    return Stream(name, "row", arrow_records(_parquet_rows(path, name, wanted), name), lists_as_text=True)


def _parquet_rows(path: Path, name: str, wanted: Collection[str]) -> Iterable[dict[str, Any]]:
    with _open_parquet(path, name) as (file, reader):
        columns = readable_columns(reader.schema_arrow, name, wanted)
        step = rows_a_batch(file, name, columns, kept=columns)
        batches = reader.iter_batches(step, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from without_padding(rows, reader.schema_arrow, wanted, json_as_text=True)


def measure_parquet(path: Path, name: str) -> int:
    """`rows_a_batch`, for a reader that takes all the columns."""
    with _open_parquet(path, name) as (file, reader):
        kept = [each.name for each in reader.schema_arrow if not _has_bytes(each.type)]
        return rows_a_batch(file, name, reader.schema_arrow.names, kept)


@contextmanager
def _open_parquet(path: Path, name: str) -> Iterator[tuple[IO[bytes], Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {name}")
    with open_seekable(path) as file:
        try:
            yield file, parquet.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
        except (OSError, ValueError, KeyError, OverflowError, NotImplementedError, RecursionError) as error:
            raise InputError(
                f"{name} cannot be read as Parquet ({str(error).strip()}). Copy or export it again."
            ) from None


def readable_columns(schema: Any, name: str, wanted: Collection[str]) -> list[str]:
    """All but pandas' row labels, and the hashes and other bytes that nobody asked for."""
    if repeated := [column for column, count in Counter(schema.names).items() if count > 1]:
        raise InputError(f"{name} names the column {repeated[0]!r} twice. Rename one.")
    needed = needed_columns(schema.names, wanted)
    binary = [each.name for each in schema if _has_bytes(each.type) and each.name not in needed]
    if media := [column for column in binary if count_named([column], _MEDIA_COLUMNS)]:
        raise InputError(
            f"{name} has pictures or sound in {listed(media)}, which the model would never get: burnish "
            "trains on text alone. If the rows make sense without, remove the column."
        )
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
