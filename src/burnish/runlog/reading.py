"""Reads a log from a file, a folder, standard input or memory."""

import os
import sys
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from burnish.errors import InputError
from burnish.runlog.log import LAST_STEP, Log, Series, is_evaluation, number, step_of, tabulate
from burnish.runlog.parsing import EXPECTED, HISTORY, Document, decode, parse
from burnish.runlog.recognise import SIGNS, UNKNOWN, recognise
from burnish.runlog.run import STATE, Run, checkpoints, config_path, metrics_path

STDIN = "-"
MAX_MEGABYTES = 512
HEAD_BYTES = 1 << 20
# What LLaMA-Factory and ms-swift append to while they train.
LINE_LOGS = ("trainer_log.jsonl", "logging.jsonl")


def read_log(source: str | os.PathLike[str]) -> Log:
    """`source` is a log file, a run's or a checkpoint's folder, or "-" for standard input."""
    name = os.fspath(source)
    try:
        if name == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError(f"Nothing is piped to standard input. {EXPECTED}")
            return _as_log(_read(sys.stdin.buffer, "Standard input"), name)
        return _read_path(Path(name).expanduser(), name)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. {EXPECTED}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def log_of_rows(rows: Iterable[Mapping[str, Any]], max_steps: int | None = None) -> Log:
    """The log that these rows of a `log_history` make."""
    series, notes = tabulate(rows)
    return Log(series, recognise(series), notes=notes, max_steps=max_steps or None)


def _read_path(path: Path, name: str) -> Log:
    file = _log_in(path) if path.is_dir() else path
    with file.open("rb") as stream:
        if file.stat().st_size > MAX_MEGABYTES << 20:
            raise _too_large(str(file))
        document = _read(stream, str(file))
    if HISTORY not in document.state and file.name in (metrics_path(Run(path)).name, *LINE_LOGS):
        document.state = _state_beside(file)
    log = _as_log(document, name)
    in_checkpoint = file.absolute().parent.name.startswith("checkpoint-")
    run = Run(file.absolute().parent.parent if in_checkpoint else file.parent)
    if file.name in (STATE, metrics_path(run).name) and (settings := _settings(run)):
        log.folder, log.settings = run.folder, settings
        if isinstance(settings["method"], str) and settings["method"] in SIGNS:
            log.method = settings["method"]
    return log


def _log_in(folder: Path) -> Path:
    """The fullest log: a line log is written at every step, and a trainer state only with a checkpoint."""
    run = Run(folder)
    newest_first = [each / STATE for each in reversed(checkpoints(run).values())]
    lines = [metrics_path(run)] if config_path(run).is_file() else []
    others = [metrics_path(run), *(folder / each for each in LINE_LOGS)]
    for file in (*lines, folder / STATE, *newest_first, *others):
        if file.is_file() and file.stat().st_size:
            return file
    raise InputError(f"{folder} holds no {STATE}, metrics.jsonl or checkpoint with one. {EXPECTED}")


def _read(stream: IO[bytes], name: str) -> Document:
    raw = stream.read(HEAD_BYTES)
    head = decode(raw)
    if not head:
        raise InputError(f"{name} is empty. {EXPECTED}")
    if not head.startswith(("{", "[")):
        raise InputError(f"{name} is not a training log: it is not JSON. {EXPECTED}")
    document = parse(head, name)
    if len(raw) == HEAD_BYTES:
        _require_log(document, name)  # A large file of another kind is refused on its start.
        raw += stream.read((MAX_MEGABYTES << 20) + 1 - len(raw))
        if len(raw) > MAX_MEGABYTES << 20:
            raise _too_large(name)
        document = parse(decode(raw), name)
    _require_log(document, name)
    return document


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is over {MAX_MEGABYTES} MB, the most that is read. Give a part of its rows.")


def _require_log(document: Document, name: str) -> None:
    if HISTORY in document.state and (document.rows or not document.notes):
        return
    if HISTORY in document.state:
        raise InputError(
            f"{name} is cut off before its first whole row. Give an earlier checkpoint's {STATE}."
        )
    rows = document.rows[:1000]
    if any(isinstance(row.get("completion"), str) and "prompt" in row for row in rows):
        raise InputError(f"{name} holds samples, not metrics. {EXPECTED}")
    series, _ = tabulate(row for row in rows if step_of(row) is not None or "epoch" in row)
    if recognise(series) == UNKNOWN and not any(map(_is_metric, series.values())):
        raise InputError(
            f"{name} is not a training log: it has no whole row with a step and a metric. {EXPECTED}"
        )


def _is_metric(series: Series) -> bool:
    return is_evaluation(series.key) or series.key in ("grad_norm", "learning_rate")


def _as_log(document: Document, name: str) -> Log:
    state, log = document.state, log_of_rows(document.rows)
    log.name, log.notes = name, document.notes + log.notes
    log.max_steps = _count(state.get("max_steps"))
    log.best_metric = number(state.get("best_metric"))
    checkpoint = str(state.get("best_model_checkpoint")).rstrip("/\\").rpartition("checkpoint-")[2]
    log.best_step = _count(state.get("best_global_step")) or _count(checkpoint)
    return log


def _count(value: Any) -> int | None:
    count = number(value)
    return int(count) if count is not None and 1 <= count < LAST_STEP else None


def _state_beside(file: Path) -> dict[str, Any]:
    """The planned length and the best checkpoint, which come before the rows."""
    try:
        with file.with_name(STATE).open("rb") as stream:
            return parse(decode(stream.read(1 << 14)), STATE).state
    except (OSError, InputError):
        return {}


def _settings(run: Run) -> dict[str, Any]:
    """Empty unless the folder is a burnish run."""
    try:
        settings = tomllib.loads(config_path(run).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError):
        return {}
    return settings if {"method", "format"} <= settings.keys() else {}
