"""Checks everything that a run is given and settles its open settings, all before any weights load."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from burnish import launcher
from burnish.config.offline import GradedSettings
from burnish.config.options import flag, suggestion
from burnish.config.settings import OnlineSettings, Settings
from burnish.data import Renderer, Table
from burnish.data.exposure import Exposure
from burnish.errors import InputError
from burnish.model.device import claim, pick_device, pick_dtype, total_memory
from burnish.model.hub import context_of, load_adapter_config, load_tokenizer
from burnish.runlog.metrics import eval_key
from burnish.runtime.inputs import Encoder
from burnish.runtime.memory import Footprint, Size
from burnish.training.method import Method
from burnish.training.progress import Progress
from burnish.training.rates import default_rate
from burnish.training.splits import Splits, open_splits, set_names
from burnish.training.trackers import require_trackers

log = logging.getLogger("burnish")

# Room for an answer to run longer than any in the data, before it counts as cut off.
ANSWER_ROOM, SHORTEST_CAP = 2, 16


@dataclass
class Job:
    settings: Settings
    """With nothing left open."""
    method: Method[Any]
    encoder: Encoder
    splits: Splits
    higher_is_better: bool
    """Of `settings.best`."""
    footprint: Footprint
    weights: dict[str, str] = field(default_factory=dict)
    """The digest of each of `models`."""

    @property
    def train(self) -> Table:
        return self.splits.train

    @property
    def held_out(self) -> dict[str, Table]:
        return self.splits.held_out

    @property
    def steps(self) -> int:
        """At most: a run that is counted in epochs ends sooner if a step draws several batches."""
        assert self.settings.steps
        return self.settings.steps

    @property
    def fingerprints(self) -> dict[str, str]:
        return {split: table.fingerprint for split, table in self.splits.by_name.items()}

    @property
    def models(self) -> dict[str, str]:
        """The models that the run reads, by their role."""
        named = {
            role: name for role, name in self.settings if role in ("model", "teacher", "critic") and name
        }
        graders = self.method.rewards.models if self.method.rewards else {}
        return named | {f"reward {name}": model for name, model in graders.items()}


def planned_steps(job: Job, steps_done: int, progress: Progress) -> int:
    """A length in epochs is one in batches, of which a step may draw several. The rest is estimated."""
    if "steps" in job.settings.model_fields_set or not progress.extra_batches:
        return job.steps
    drawn = steps_done + progress.extra_batches
    return steps_done + max(math.ceil((job.steps - drawn) * steps_done / drawn), 0)


def prepare(settings: Settings, method_class: type[Method[Any]], known: Exposure, is_as_given: bool) -> Job:
    """`known` is what the starting weights were trained on. A resumed run's settings are not as given."""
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
    best, higher_is_better = _best_metric(settings.best, set_names(settings), method.goals)
    splits = open_splits(settings, method, known, is_as_given)
    method.read(splits.sources.values())
    method.settings = settings.settled(
        best=best, eval=splits.eval, **_settle(settings, method, len(splits.train))
    )

    encoder = Encoder(method)
    for table in (splits.train, *splits.held_out.values()):
        if survey := encoder.check(table):
            log.info("%s", survey)
    if isinstance(settings, GradedSettings) and settings.reward and not settings.max_new_tokens:
        cap = max(ANSWER_ROOM * encoder.longest_answer, SHORTEST_CAP)
        method.settings = method.settings.settled(max_new_tokens=cap)
    footprint = _footprint(method, encoder.mean_lengths[0])
    return Job(method.settings, method, encoder, splits, higher_is_better, footprint)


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
    if (lr := settings.lr) is None:
        parameters = Size.of(settings.model, settings.trust_remote_code).parameters
        lr = default_rate(method, parameters, bool(lora["lora_rank"]))
    return lora | {
        "steps": steps,
        "lr": lr,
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
