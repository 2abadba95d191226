"""Reads Parquet files. Rows are first measured while packed, since a few bytes can stand for gigabytes."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from burnish.data.formats.arrow import arrow_records, has_bytes, readable_columns, without_padding
from burnish.data.formats.opening import CHUNK, open_seekable
from burnish.data.formats.stream import Stream
from burnish.data.limits import MAX_EXPANSION, MAX_ROW_CHARACTERS, too_long
from burnish.errors import InputError
from burnish.extras import import_extra

# What any file may hold, and what a larger one may for each of its bytes. Rows that share a long document
# pack thousands of times.
_LIMITS = {
    "rows": (2_000_000, 10),
    "values": (MAX_ROW_CHARACTERS // 2, MAX_EXPANSION),
    "bytes of pages": (128_000_000, 5_000),
    "characters": (1_000_000_000, 5_000),
}
_BATCH_SIZE = 32_000_000
_MOST_ROWS_READ = 256
_MOST_ROWS_MEASURED = 1 << 16
_INDEX_BYTES = 4


def read_parquet(path: Path, name: str, wanted: Collection[str]) -> Stream:
    return Stream(name, "row", arrow_records(_parquet_rows(path, name, wanted), name), lists_as_text=True)


def _parquet_rows(path: Path, name: str, wanted: Collection[str]) -> Iterable[dict[str, Any]]:
    with _open_parquet(path, name) as (file, reader):
        columns = readable_columns(reader.schema_arrow, name, wanted)
        step = _rows_a_batch(file, name, columns, kept=columns)
        batches = reader.iter_batches(step, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from without_padding(rows, reader.schema_arrow, wanted, json_as_text=True)


def measure_parquet(path: Path, name: str) -> int:
    """`_rows_a_batch`, for a reader that takes all the columns."""
    with _open_parquet(path, name) as (file, reader):
        kept = [each.name for each in reader.schema_arrow if not has_bytes(each.type)]
        return _rows_a_batch(file, name, reader.schema_arrow.names, kept)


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


def _rows_a_batch(file: IO[bytes], name: str, columns: Collection[str], kept: Collection[str]) -> int:
    """How many rows of `columns` can be read at once. Refuses a file past the limits.

    Only the columns that are `kept` count towards the length of a row.
    """
    import pyarrow.parquet as parquet  # type: ignore[import-untyped]

    size, metadata = file.seek(0, 2), parquet.read_metadata(file)
    groups = [metadata.row_group(place) for place in range(metadata.num_row_groups)]
    chunks = [chunk for group in groups for chunk in _chunks(group, columns).values()]
    _check(sum(group.num_rows for group in groups), "rows", size, name)
    _check(sum(chunk.num_values for chunk in chunks), "values", size, name)
    _check(sum(chunk.total_uncompressed_size for chunk in chunks), "bytes of pages", size, name)
    passed = total = longest = 0
    for batch in _packed_batches(file, metadata, columns, size, name):
        whole, counted = _row_lengths(batch, kept)
        if (over := np.flatnonzero(counted > MAX_ROW_CHARACTERS)).size:
            raise too_long(f"{name} row {passed + over[0] + 1}")
        passed, total = passed + len(whole), total + int(whole.sum())
        longest = max(longest, int(whole.max(initial=0)))
        _check(total, "characters", size, name)
    return _fitting(longest, _MOST_ROWS_READ)


def _packed_batches(
    file: IO[bytes], metadata: Any, columns: Collection[str], size: int, name: str
) -> Iterator[Any]:
    import pyarrow.parquet as parquet

    for place in range(metadata.num_row_groups):
        chunks = _chunks(group := metadata.row_group(place), columns)
        row_bytes = sum(_row_bytes(chunk, group.num_rows) for chunk in chunks.values())
        _check(row_bytes, "characters", size, name)
        plain = {leaf for leaf, chunk in chunks.items() if _outgrew_dictionary(chunk)}
        packed = {leaf for leaf, chunk in chunks.items() if _has_dictionary(chunk)} - plain
        # As a dictionary, a text that is repeated is held once.
        reader = parquet.ParquetFile(
            file,
            metadata=metadata,
            read_dictionary=sorted(packed),
            arrow_extensions_enabled=False,
            buffer_size=CHUNK,
            pre_buffer=False,
        )
        step = _fitting(row_bytes, _MOST_ROWS_READ if plain else _MOST_ROWS_MEASURED)
        yield from reader.iter_batches(step, [place], list(columns), use_threads=False)


def _check(count: int, unit: str, size: int, name: str) -> None:
    always, for_each_byte = _LIMITS[unit]
    if count > (limit := max(always, for_each_byte * size)):
        raise InputError(
            f"{name} unpacks to more than the limit of {limit:,} {unit} for a Parquet file of {size:,} "
            "bytes. If you trust it, save it as JSONL."
        )


def _fitting(row_size: int, most: int) -> int:
    return min(most, max(1, _BATCH_SIZE // max(1, row_size)))


def _chunks(group: Any, columns: Collection[str]) -> dict[int, Any]:
    """By their place among the leaves. A nested column has a chunk for each of its fields."""
    prefixes = tuple(f"{column}." for column in columns)
    every = {leaf: group.column(leaf) for leaf in range(group.num_columns)}
    return {leaf: chunk for leaf, chunk in every.items() if f"{chunk.path_in_schema}.".startswith(prefixes)}


def _has_dictionary(chunk: Any) -> bool:
    encodings = " ".join(chunk.encodings)
    # Arrow cannot read the delta encodings into a dictionary.
    return chunk.physical_type == "BYTE_ARRAY" and "DICTIONARY" in encodings and "DELTA" not in encodings


def _outgrew_dictionary(chunk: Any) -> bool:
    """A writer goes on in plain text once its dictionary is full. Arrow would gather all that in memory."""
    if not _has_dictionary(chunk):
        return False
    first_page = chunk.dictionary_page_offset or chunk.data_page_offset
    data_bytes = chunk.total_compressed_size - (chunk.data_page_offset - first_page)
    return data_bytes > _INDEX_BYTES * chunk.num_values + CHUNK


def _row_bytes(chunk: Any, rows: int) -> int:
    """What a row of the chunk takes while it is measured, by estimate."""
    values, stored = math.ceil(chunk.num_values / max(1, rows)), chunk.total_uncompressed_size
    repeats = chunk.physical_type == "FIXED_LEN_BYTE_ARRAY" or "DELTA_BYTE_ARRAY" in chunk.encodings
    # Each value may repeat all that is stored. To assume so of a large chunk would make honest files crawl.
    if repeats and chunk.total_compressed_size < CHUNK:
        return values * stored
    return 8 * values + stored // max(1, rows)


def _row_lengths(batch: Any, kept: Collection[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Of the whole rows, and of their kept columns."""
    whole, counted = np.zeros((2, len(batch)), np.int64)
    for column, cells in zip(batch.schema.names, batch.columns, strict=True):
        whole += (lengths := _field_lengths(column, cells))
        if column in kept:
            counted += lengths
    return whole, counted


def _field_lengths(key: str, cells: Any) -> NDArray[np.int64]:
    return (len(key) + _lengths(cells)) * cells.is_valid().to_numpy(zero_copy_only=False)


def _lengths(cells: Any) -> NDArray[np.int64]:
    """The least that each value takes as JSON."""
    import pyarrow as arrow
    import pyarrow.compute as compute  # type: ignore[import-untyped]

    kind, types = cells.type, arrow.types
    if isinstance(kind, arrow.BaseExtensionType):
        return _lengths(cells.storage)
    if types.is_dictionary(kind):
        return _numbers(arrow.array(_lengths(cells.dictionary)).take(cells.indices))
    if types.is_struct(kind):
        return sum(map(_field_lengths, kind.names, cells.flatten()), np.ones(len(cells), np.int64))
    if types.is_map(kind):
        return _lengths(cells.cast(arrow.list_(kind.field(0))))
    if kind.num_fields:
        counts = _numbers(compute.list_value_length(cells))
        sums = np.concatenate([[0], _lengths(cells.flatten()).cumsum()])
        return counts + np.diff(sums[counts.cumsum()], prepend=0)
    if "string" in str(kind):
        return _numbers(compute.utf8_length(cells.cast(arrow.large_string())))
    if "binary" in str(kind):
        return _numbers(compute.binary_length(cells.cast(arrow.large_binary())))
    return np.ones(len(cells), np.int64)


def _numbers(counts: Any) -> NDArray[np.int64]:
    return np.asarray(counts.fill_null(0), np.int64)
