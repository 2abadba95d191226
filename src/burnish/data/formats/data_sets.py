"""Reads a data set on the Hugging Face Hub, or a folder laid out like one, through `datasets`."""

import itertools
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.data.columns import listed
from burnish.data.formats import hub_data
from burnish.data.formats.arrow import arrow_records, readable_columns, without_padding
from burnish.data.formats.parquet import measure_parquet
from burnish.data.formats.readers import reader_for
from burnish.data.formats.stream import Records, Stream
from burnish.errors import InputError
from burnish.extras import import_extra

logger = logging.getLogger("burnish")

_SLICE = re.compile(r"([^\[]+)\[(-?[0-9]{1,15}%?)?:(-?[0-9]{1,15}%?)?\]")
_TEXT_BUILDERS = ("csv", "json", "text")
# Options in a card that decide where rows and cells begin and end.
_ROW_OPTIONS = (
    *("sample_by", "names", "column_names", "skiprows", "skipfooter", "nrows", "comment"),
    *("quotechar", "quoting", "escapechar"),
)


def read_data_set(place: str, choices: list[str], name: str, wanted: Collection[str]) -> Stream:
    """`choices` holds a config, a split, both in that order, or neither. The last may end in a slice."""
    choices, bounds = _without_slice(choices, name)
    stream, splits = _read_split(place, choices, name, wanted)
    if bounds:
        stream = replace(stream, records=_sliced(stream.records, bounds))
    return replace(stream, unnamed_splits=() if set(choices) & set(splits) else tuple(map(str, splits)))


def pinned_place(place: str, choices: list[str]) -> str:
    return str(hub_data.resolve(place, _without_slice(choices, place)[0]) or place)


def _without_slice(choices: list[str], name: str) -> tuple[list[str], tuple[str, ...]]:
    if not choices or "[" not in choices[-1]:
        return choices, ()
    if not (found := _SLICE.fullmatch(choices[-1])):
        raise InputError(
            f"{name} has no slice that can be read. Write train[:100], train[5:50] or train[:10%]."
        )
    return [*choices[:-1], found[1]], found.groups("")[1:]


def _sliced(records: Records, bounds: tuple[str, ...]) -> Records:
    """As `datasets` counts: a share is rounded to the nearest row."""
    if all(each.isdecimal() for each in bounds if each):
        yield from itertools.islice(records, *(int(each) if each else None for each in bounds))
        return
    rows = list(records)
    start, stop = (
        round(int(each[:-1]) * len(rows) / 100) if each.endswith("%") else int(each) if each else None
        for each in bounds
    )
    yield from rows[start:stop]


def _read_split(
    place: str, choices: list[str], name: str, wanted: Collection[str]
) -> tuple[Stream, list[str]]:
    """The rows, and the names of all the splits."""
    datasets = import_extra("datasets", "datasets", f"Reading {name}")
    if len(choices) > 2:
        raise InputError(f"{name} has too many parts. Write NAME:SPLIT, NAME:CONFIG or NAME:CONFIG:SPLIT.")
    with _explained(name):
        if any(Path(place, mark).is_file() for mark in ("dataset_dict.json", "state.json")):
            saved = datasets.load_from_disk(place)
            parts = saved if isinstance(saved, Mapping) else {"train": saved}
            return _read_arrow(parts[_split(parts, choices, name)], name, wanted), list(parts)
        if revision := hub_data.resolve(place, choices):
            known = hub_data.recalled(revision, choices)
            split = known or _fetch(datasets, revision.repo, choices, name, revision=revision.commit)
            hub_data.note(split, place, revision, choices)
        else:
            split = _fetch(datasets, place, choices, name)
        if split.names:
            return _read_files(split.names, split.copies, name, wanted), split.siblings
        whole = datasets.concatenate_datasets(list(map(datasets.Dataset.from_file, split.copies)))
        return _read_arrow(whole, name, wanted), split.siblings


def _fetch(datasets: Any, place: str, choices: list[str], name: str, **revision: str) -> hub_data.Split:
    config = None
    if len(choices) == 2 or (choices and choices[0] in datasets.get_dataset_config_names(place, **revision)):
        config, *choices = choices
    builder = datasets.load_dataset_builder(place, config, **revision)
    splits = list(map(str, builder.config.data_files))
    split = _split(splits, choices, name)
    files = list(builder.config.data_files[split])
    if builder.name in _TEXT_BUILDERS and all(map(reader_for, files)):
        _refuse_row_options(builder.config, name)
        # `datasets` would guess at types in these, and read the answer 007 as 7.
        return hub_data.Split(list(map(str, datasets.DownloadManager().download(files))), files, splits)
    if builder.name == "csv":
        raise InputError(f"{name} has packed CSV files, which only .gz may be. Unpack them.")
    options = {"batch_size": _measure(datasets, builder, name)} if builder.name == "parquet" else {}
    rows = datasets.load_dataset(place, config, split=split, **revision, **options)
    return hub_data.Split([each["filename"] for each in rows.cache_files], [], splits)


def _refuse_row_options(config: Any, name: str) -> None:
    usual = type(config)()
    if given := [each for each in _ROW_OPTIONS if getattr(config, each, None) != getattr(usual, each, None)]:
        raise InputError(
            f"The card of {name} sets {listed(given)}, without which its rows would be misread. "
            "Load it with datasets.load_dataset, and save it with to_json or to_parquet."
        )


def _measure(datasets: Any, builder: Any, name: str) -> int:
    """`datasets` unpacks every split, whichever is asked for."""
    files = [file for split in builder.config.data_files.values() for file in split]
    copies = zip(files, datasets.DownloadManager().download(files), strict=True)
    return min(measure_parquet(Path(copy), f"{name} ({Path(file).name})") for file, copy in copies)


def _split(splits: Collection[str], choices: list[str], name: str) -> str:
    known = list(map(str, splits))
    split = ":".join(choices) or (known[0] if len(known) == 1 else "train")
    if split not in known:
        raise InputError(f"{name} has no split {split!r}. Name one of {listed(known)} after a colon.")
    if not choices and len(known) > 1:
        logger.info("%s: reading the split 'train', of %s. Name another after a colon.", name, listed(known))
    return split


def _read_files(files: list[str], copies: list[str], name: str, wanted: Collection[str]) -> Stream:
    def read(file: str, copy: str) -> Stream:
        reader = reader_for(file)
        assert reader
        return reader(Path(copy), f"{name} ({Path(file).name})", wanted)

    if len(files) == 1:
        return read(files[0], copies[0])
    rows = (record for stream in map(read, files, copies) for _, record in stream.records)
    return Stream(name, "row", enumerate(rows, 1), lists_as_text=True)


def _read_arrow(dataset: Any, name: str, wanted: Collection[str]) -> Stream:
    schema = dataset.features.arrow_schema
    rows = dataset.select_columns(readable_columns(schema, name, wanted)).with_format(None)
    return Stream(name, "row", arrow_records(without_padding(rows, schema, wanted), name), lists_as_text=True)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets` passes on the errors of the network, Arrow and pandas.
        detail = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())
        raise InputError(
            f"Cannot load the data set {name}: {detail.rstrip('.'):.400}. Write NAME, NAME:SPLIT or "
            "NAME:CONFIG:SPLIT. For the Hub, check the network, and run `hf auth login` if it is private."
        ) from error
