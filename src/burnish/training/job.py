"""Checks everything that a run is given and settles its open settings, all before any weights load."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from burnish.config.options import suggestion
from burnish.config.settings import Settings
from burnish.data import Renderer, Row, Table, open_table, split_holdout
from burnish.errors import InputError
from burnish.groups import Group
from burnish.model.device import pick_device, pick_dtype
from burnish.model.hub import load_causal_config, load_tokenizer
from burnish.runlog.metrics import eval_key
from burnish.training.method import Method, UnusableRow

log = logging.getLogger("burnish")

ROWS_CHECKED = 200
ROWS_NAMED = 5
NO_CONTEXT_LIMIT = 2**31


class Encoder:
    """Turns rows into groups. A row that cannot be used is skipped, and the first few are named."""

    def __init__(self, method: Method[Any]) -> None:
        self._method = method
        self._named: set[str] = set()

    def encode(self, rows: Iterable[Row], first_serial: int = 0) -> list[Group]:
        groups = []
        for serial, row in enumerate(rows, first_serial):
            try:
                group = self._method.encode(row)
            except UnusableRow as reason:
                self._method.metrics.sum("skipped_rows", 1)
                self._name(f"{row.where} is skipped: it {reason}.")
                continue
            group.row, group.serial = row, serial
            groups.append(group)
        return groups

    def check(self, table: Table) -> None:
        """Encode rows from all over the table, and refuse it if none of them can be used."""
        reasons = []
        rows = [table[index] for index in range(0, len(table), math.ceil(len(table) / ROWS_CHECKED))]
        for row in rows:
            try:
                self._method.encode(row)
            except UnusableRow as reason:
                reasons.append((row.where, reason))
        if len(reasons) == len(rows):
            where, why = reasons[0]
            raise InputError(f"None of the {len(rows)} rows checked can be used. For one, {where} {why}.")
        for where, why in reasons:
            self._name(f"{where} is skipped: it {why}.")

    def _name(self, message: str) -> None:
        if message not in self._named and len(self._named) < ROWS_NAMED:
            self._named.add(message)
            last = len(self._named) == ROWS_NAMED
            log.warning("%s%s", message, " Any more are only counted, as skipped_rows." if last else "")


@dataclass
class Job:
    settings: Settings
    """With nothing left open."""
    method: Method[Any]
    encoder: Encoder
    sources: dict[str | None, Table]
    """The training data under None and each evaluation set under its name, as they were given."""
    train: Table
    held_out: dict[str, Table]
    higher_is_better: bool
    """Of `settings.best`."""

    @property
    def steps(self) -> int:
        assert self.settings.steps
        return self.settings.steps


def prepare(settings: Settings, method_class: type[Method[Any]]) -> Job:
    trusted = settings.trust_remote_code
    config = load_causal_config(settings.model, trust_remote_code=trusted).get_text_config()
    renderer = Renderer(
        load_tokenizer(settings.model, trust_remote_code=trusted),
        system_prompt=settings.system_prompt,
        template_args=settings.template_arg,
        chat_template=settings.chat_template,
        raw_prompts=settings.raw_prompts,
    )
    context = getattr(config, "max_position_embeddings", None) or 0
    method = method_class(settings, renderer, context if context > 0 else NO_CONTEXT_LIMIT)

    given: dict[str | None, Any] = {None: settings.data} | settings.eval
    sources = {
        name: open_table(source, method.shape, renames=settings.column, required=method.required_columns)
        for name, source in given.items()
    }
    train, held_out = sources[None], {name: sources[name] for name in settings.eval}
    if settings.holdout:
        name = "holdout" if "" in held_out else ""
        if name in held_out:
            raise InputError(
                "--holdout needs the name 'holdout' for its set. Rename the --eval set that has it."
            )
        train, held_out[name] = split_holdout(train, settings.holdout, settings.seed)
    encoder = Encoder(method)
    for table in (train, *held_out.values()):
        encoder.check(table)

    best, higher_is_better = _best_metric(settings.best, held_out, method.goals)
    method.settings = settings.model_copy(update={"best": best, **_settle(settings, method, len(train))})
    return Job(method.settings, method, encoder, sources, train, held_out, higher_is_better)


def _settle(settings: Settings, method: Method[Any], rows: int) -> dict[str, Any]:
    device = pick_device(settings.device)
    on_cpu = device.type == "cpu"
    steps = settings.steps or math.ceil((settings.epochs or 1) * math.ceil(rows / settings.batch_size))
    if settings.warmup_steps >= steps:
        log.warning("The run's %d steps all lie within --warmup-steps, so it never reaches --lr.", steps)
    return {
        "steps": steps,
        "epochs": None,
        "lr": method.default_lr if settings.lr is None else settings.lr,
        "eval_every": settings.eval_every or max(10, math.ceil(steps / 5)),
        "device": str(device),
        "dtype": pick_dtype(settings.dtype, device),
        "token_budget": settings.token_budget or (1024 if on_cpu else 4096),
        "cache_gb": settings.cache_gb or (1.0 if on_cpu else 4.0),
    }


def _best_metric(asked: str | None, sets: Iterable[str], goals: dict[str, bool]) -> tuple[str | None, bool]:
    known = {eval_key(name, goal): higher for name in sets for goal, higher in goals.items()}
    if asked is None:
        return next(iter(known.items()), (None, True))
    if not known:
        raise InputError("--best picks a checkpoint by held-out data. Add --eval FILE or --holdout 0.1.")
    key = asked if asked.startswith("eval_") else f"eval_{asked}"
    if key not in known:
        raise InputError(
            f"--best cannot be '{asked}'.{suggestion(key, known)} This run has: {', '.join(known)}."
        )
    return key, known[key]
