"""Checks everything that a run is given and settles its open settings, all before any weights load."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from burnish import launcher
from burnish.config.offline import GradedSettings
from burnish.config.online import OnlineSettings
from burnish.config.options import flag
from burnish.config.pace import Pace
from burnish.config.settings import Settings
from burnish.data import Table
from burnish.data.exposure import Exposure
from burnish.errors import InputError, suggestion
from burnish.extras import require_extra
from burnish.model.family import router_coef
from burnish.model.hub import load_adapter_config, require_one_output
from burnish.model.size import Size
from burnish.runlog.metrics import eval_key
from burnish.runtime.inputs import Encoder
from burnish.runtime.memory import Footprint
from burnish.runtime.runtime import Runtime
from burnish.training.method import Method
from burnish.training.optimizer import SETTLING_PEAK
from burnish.training.splits import Splits, open_splits, set_names
from burnish.training.trackers import require_trackers

log = logging.getLogger("burnish")

# Room for an answer to run longer than any in the data, before it counts as cut off.
ANSWER_ROOM, SHORTEST_CAP = 2, 16
FEWEST_EVALUATED_STEPS = 10
SWEPT_PARAMETERS = 135e6
LORA_FACTOR = 10
# Published sweeps of LoRA find most runs diverging at three times this.
HIGHEST_LORA_RATE = 1e-3


@dataclass
class Job:
    method: Method[Any]
    encoder: Encoder
    splits: Splits
    higher_is_better: bool
    """Of `settings.best`."""
    footprint: Footprint
    weights: dict[str, str] = field(default_factory=dict)
    """The digest of each of `models`."""

    @property
    def runtime(self) -> Runtime[Any]:
        return self.method.runtime

    @property
    def settings(self) -> Settings:
        """With nothing left open."""
        return self.runtime.settings

    @property
    def train(self) -> Table:
        return self.splits.train

    @property
    def held_out(self) -> dict[str, Table]:
        return self.splits.held_out

    @property
    def steps(self) -> int:
        """As planned at the start. `length.planned_steps` has the plan of the moment."""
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
        graders = self.runtime.rewards.models if self.runtime.rewards else {}
        return named | {f"reward {name}": model for name, model in graders.items()}


def prepare(settings: Settings, method_class: type[Method[Any]], known: Exposure, is_as_given: bool) -> Job:
    """`known` is what the starting weights were trained on. A resumed run's settings are not as given."""
    require_trackers(settings.track)
    config = method_class.load_config(settings.model, settings.trust_remote_code)
    runtime = Runtime.open(settings, config)
    method = method_class(runtime)
    runtime.settle(router_coef=_router_coef(method, config))
    for role, name in method.needs.frozen.items():
        runtime.admit(name, role)
    for role, name in method.needs.scorers.items():
        require_one_output(name, runtime.admit(name, role))
    best, higher_is_better = _best_metric(settings.best, set_names(settings), method.needs.goals)
    splits = open_splits(runtime, method.shape, known, is_as_given)
    if runtime.rewards:
        runtime.rewards.add_labels(row.columns["answer"] for each in splits.sources.values() for row in each)
    runtime.settle(best=best, eval=splits.eval, **_settle(settings, method, len(splits.train)))
    runtime.settle(**method.settled_by(splits.train))

    encoder = Encoder(lambda row: method.encode(runtime.showing_tools(row)), runtime.metrics)
    for table in (splits.train, *splits.held_out.values()):
        encoder.check(table, method.survey, every_row=settings.dry_run)
    if isinstance(settings, GradedSettings) and settings.reward and not settings.max_new_tokens:
        # An episode's cap covers the results too, and a row's answer may be several sequences.
        longest = encoder.longest_row if settings.tool else encoder.longest_answer
        runtime.settle(max_new_tokens=max(ANSWER_ROOM * longest, SHORTEST_CAP))
    footprint = _footprint(method, encoder, dtype_is_open=settings.dtype == "auto")
    return Job(method, encoder, splits, higher_is_better, footprint)


def default_rate(method: Method[Any], parameters: int, is_lora: bool, schedule: str = "constant") -> float:
    """For a run that is given none. docs/performance.md has the sweep behind it."""
    rate = method.default_lr * (LORA_FACTOR if is_lora else 1)
    if schedule == "settling":
        rate *= SETTLING_PEAK
    if not method.lr_falls_by:
        return float(f"{rate:.12g}")
    rate *= min(SWEPT_PARAMETERS / parameters, 1) ** method.lr_falls_by
    return float(f"{min(rate, HIGHEST_LORA_RATE):.2g}")


def _footprint(method: Method[Any], encoder: Encoder, dtype_is_open: bool) -> Footprint:
    settings, needs = method.settings, method.needs
    (prompt, answers), longest = encoder.mean_lengths[0], encoder.longest_row
    if is_online := isinstance(settings, OnlineSettings):
        cap = min(settings.max_new_tokens, method.runtime.context)
        answers = settings.most_completions * cap
        longest += answers if method.whole_groups else cap
    tokens = math.ceil(settings.most_rows / launcher.count()) * (prompt + answers)
    return Footprint.of(
        settings,
        method.runtime.rewards,
        scorers=needs.scorers.values(),
        frozen=needs.frozen.values(),
        dtype_is_open=dtype_is_open,
        has_reference=needs.reference,
        step_tokens=tokens,
        longest=longest,
        sampled_tokens=tokens if is_online else 0,
    )


def _settle(settings: Settings, method: Method[Any], rows: int) -> dict[str, Any]:
    steps = settings.steps or math.ceil((settings.epochs or 1) * settings.batches_in(rows))
    if settings.minutes:
        steps = max(steps, FEWEST_EVALUATED_STEPS)  # Only until a step has been timed.
    else:
        warn_of_long_warmup(settings, steps)
    lora = _lora(settings)
    lora["quantize"] = _quantize(settings, bool(lora["lora_rank"]))
    rate = _rate(settings, method, bool(lora["lora_rank"])) if settings.lr is None else {}
    pace = {"pace": str(Pace.read(settings.pace, settings.minutes))} if settings.minutes else {}
    return lora | pace | rate | {"steps": steps, "eval_every": settings.eval_every or eval_every_for(steps)}


def _rate(settings: Settings, method: Method[Any], is_lora: bool) -> dict[str, Any]:
    given = settings.model_fields_set
    start = {} if is_lora or "lr_schedule" in given else method.quick_start()
    start = {name: value for name, value in start.items() if name not in given}
    parameters = Size.of(settings.model, settings.trust_remote_code).parameters
    schedule = start.get("lr_schedule", settings.lr_schedule)
    return start | {"lr": default_rate(method, parameters, is_lora, schedule)}


def warn_of_long_warmup(settings: Settings, steps: int) -> None:
    if settings.warmup_steps >= steps:
        log.warning("The run's %d steps all lie within --warmup-steps, so it never reaches --lr.", steps)


def eval_every_for(steps: int) -> int:
    return max(FEWEST_EVALUATED_STEPS, math.ceil(steps / 5))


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


def _quantize(settings: Settings, is_lora: bool) -> str | None:
    """An adapter goes on training on a base that is held as it was."""
    if settings.quantize and not is_lora:
        raise InputError("Quantised weights cannot be trained. With --quantize, add --lora-rank 16.")
    inherited = (load_adapter_config(settings.model) or {}).get("quantize") if is_lora else None
    if inherited and settings.shard:
        raise InputError(f"'{settings.model}' has a quantised base, which cannot be split. Drop --shard.")
    if bits := settings.quantize or inherited:
        require_extra("bitsandbytes", "quantize", "--quantize")
    return bits


def _router_coef(method: Method[Any], config: Any) -> float:
    given, own = method.settings.router_coef, router_coef(config)
    if given and own is None:
        raise InputError(
            f"transformers has no router loss for a {config.model_type} model. Drop --router-coef."
        )
    return given if given is not None else (own or 0.0) * method.balances_experts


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
