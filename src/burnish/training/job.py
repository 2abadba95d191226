"""Checks everything that a run is given and settles its open settings, all before any weights load."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from burnish import launcher
from burnish.config.options import flag, suggestion
from burnish.config.settings import OnlineSettings, Settings
from burnish.data import Renderer, Table, open_table, overlap, split_holdout
from burnish.errors import InputError
from burnish.model.device import claim, pick_device, pick_dtype, total_memory
from burnish.model.hub import context_of, load_adapter_config, load_tokenizer
from burnish.runlog.metrics import eval_key
from burnish.training.encoder import Encoder
from burnish.training.memory import Footprint, Size
from burnish.training.method import Method
from burnish.training.trackers import require_trackers

log = logging.getLogger("burnish")

LORA_LR_FACTOR = 10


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
    footprint: Footprint

    @property
    def steps(self) -> int:
        assert self.settings.steps
        return self.settings.steps

    @property
    def splits(self) -> dict[str, Table]:
        return {"train": self.train} | {split_name(name): table for name, table in self.held_out.items()}

    @property
    def fingerprints(self) -> dict[str, str]:
        return {split: table.fingerprint for split, table in self.splits.items()}


def split_name(name: str) -> str:
    return f"eval_{name}" if name else "eval"


def prepare(settings: Settings, method_class: type[Method[Any]]) -> Job:
    require_trackers(settings.track)
    trusted = settings.trust_remote_code
    config = method_class.load_config(settings.model, trusted)
    renderer = Renderer(
        load_tokenizer(settings.model, trust_remote_code=trusted),
        system_prompt=settings.system_prompt,
        template_args=settings.template_arg,
        chat_template=settings.chat_template,
        raw_prompts=settings.raw_prompts,
    )
    method = method_class(settings, renderer, context_of(config))

    given: dict[str | None, Any] = {None: settings.data} | settings.eval
    sources = {
        name: open_table(
            source,
            method.shape,
            renames=settings.column,
            required=method.required_columns,
            name=_label(name, source),
        )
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
    best, higher_is_better = _best_metric(settings.best, held_out, method.goals)
    method.settings = settings.model_copy(update={"best": best, **_settle(settings, method, len(train))})

    encoder = Encoder(method)
    for table in (train, *held_out.values()):
        if survey := encoder.check(table):
            log.info("%s", survey)
    for name in settings.eval:
        if seen := overlap(train, held_out[name]):
            log.warning(
                "%d of the %d prompts in %s also stand in the training data, so its scores may flatter the "
                "model. The first is %s.",
                *(len(seen), len(held_out[name]), held_out[name].name, seen[0].where),
            )
    footprint = _footprint(method, encoder.mean_lengths[0])
    return Job(method.settings, method, encoder, sources, train, held_out, higher_is_better, footprint)


def _label(name: str | None, source: Any) -> str | None:
    """What messages call held-out rows that have no file's name to go by."""
    return None if name is None or isinstance(source, str) else split_name(name)


def _footprint(method: Method[Any], lengths: tuple[float, float]) -> Footprint:
    settings, (prompt, answers) = method.settings, lengths
    device, companions = torch.device(settings.device), method.companions

    def sizes(*names: str) -> list[Size]:
        return [Size.of(name, settings.trust_remote_code) for name in names]

    is_online = isinstance(settings, OnlineSettings)
    answers = settings.group_size * settings.max_new_tokens if is_online else answers
    tokens = math.ceil(settings.batch_size / launcher.count()) * (prompt + answers)
    footprint = Footprint(
        trained=sizes(settings.model, *companions["trained"]),
        frozen=sizes(*companions["frozen"]),
        rewards=sizes(*companions["rewards"]),
        is_trained=method.trains,
        has_reference=method.uses_reference,
        lora_rank=settings.lora_rank,
        shards=launcher.count() if settings.shard else 1,
        on_cpu=device.type == "cpu",
        number_bytes=getattr(torch, settings.dtype).itemsize,
        step_tokens=tokens,
        sampled_tokens=tokens * is_online,
    )
    token_budget, cache_gb = footprint.budgets(total_memory(device))
    return replace(
        footprint, token_budget=settings.token_budget or token_budget, cache_gb=settings.cache_gb or cache_gb
    )


def _settle(settings: Settings, method: Method[Any], rows: int) -> dict[str, Any]:
    device = pick_device(settings.device)
    claim(device)
    steps = settings.steps or math.ceil((settings.epochs or 1) * math.ceil(rows / settings.batch_size))
    if settings.warmup_steps >= steps:
        log.warning("The run's %d steps all lie within --warmup-steps, so it never reaches --lr.", steps)
    lora = _lora(settings)
    default_lr = float(f"{method.default_lr * (LORA_LR_FACTOR if lora['lora_rank'] else 1):.12g}")
    return lora | {
        "steps": steps,
        "epochs": None,
        "lr": default_lr if settings.lr is None else settings.lr,
        "eval_every": settings.eval_every or max(10, math.ceil(steps / 5)),
        "device": str(device),
        "dtype": pick_dtype(settings.dtype, device),
    }


def _lora(settings: Settings) -> dict[str, Any]:
    """A model that is an adapter goes on training as it is, unless --lora-rank 0 has it merged."""
    adapter = load_adapter_config(settings.model)
    if adapter is None or settings.lora_rank == 0:
        if not settings.lora_rank and settings.lora_target:
            raise InputError("--lora-target has no effect without --lora-rank. Add it, as in --lora-rank 16.")
        return {"lora_rank": settings.lora_rank or 0}
    own = {"lora_rank": adapter["r"], "lora_alpha": float(adapter["lora_alpha"]), "lora_target": []}
    for name in sorted(settings.model_fields_set & own.keys()):
        if getattr(settings, name) not in (own[name], None):
            raise InputError(
                f"'{settings.model}' is an adapter of rank {adapter['r']}, and keeps its shape. "
                f"Drop {flag(name)}, or give --lora-rank 0 to merge it and train all weights."
            )
    return own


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
