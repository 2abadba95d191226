"""The one owner of what a method is lent: the settings, the model, the rewards, the engine and the clock."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

import torch

from burnish import revisions
from burnish.config.offline import GradedSettings
from burnish.config.online import OnlineSettings, ToolSettings
from burnish.config.options import flag
from burnish.config.settings import Settings
from burnish.data import Renderer, Row
from burnish.distributed import processes
from burnish.environments.director import Director
from burnish.errors import BurnishError, InputError
from burnish.groups import Batch, Group
from burnish.model import family, hub
from burnish.model.backbone import longest_sequence
from burnish.model.device import claim, pick_device, pick_dtype, without_cudnn_attention
from burnish.model.kernel import int16, pieces
from burnish.model.language_model import LanguageModel
from burnish.model.packing import micro_batches
from burnish.model.scorer import Scorer
from burnish.rewards import Rewards
from burnish.rewards.specs import Judging
from burnish.rollout import Engine
from burnish.runlog.metrics import Metrics
from burnish.runlog.state import TrainerState
from burnish.runtime import self_check
from burnish.runtime.inputs import renderer_for
from burnish.runtime.memory import CPU_TOKENS, GB, Footprint
from burnish.runtime.models import Models
from burnish.runtime.sharing import Interruptible, Sharing
from burnish.runtime.timer import Timer
from burnish.seeding import seeded

log = logging.getLogger("burnish")

S = TypeVar("S", bound=Settings)
T = TypeVar("T")

SMALLEST_BUDGET = 32
# A pass without gradients holds one layer's activations, and each reads or widens all the weights.
FORWARD_ONLY_FACTOR = 4


class Runtime(Generic[S]):
    model: LanguageModel | Scorer
    """The one that is trained, or sampled from, once it is loaded."""

    def __init__(self, settings: S, renderer: Renderer, context: int) -> None:
        """Checks the rewards, and loads no weights."""
        self.settings = settings
        """The only settled copy. Budgets are read from here at each use, since they may shrink."""
        self.renderer = renderer
        self.context = context
        has_episodes = isinstance(settings, ToolSettings) and settings.has_episodes
        self.director = Director(cast(ToolSettings, settings), renderer) if has_episodes else None
        self.rewards = _rewards_of(settings, self.director)
        if self.director and self.rewards:
            self.director.keeps_snapshots = self.rewards.read_environments
        self.metrics, self.timer, self.state = Metrics(), Timer(), TrainerState()
        self.rounds_alike = True
        """Whether passes with and without gradients must round alike, which rules out two short cuts.

        So it is until a policy first parts from the model that it is compared with. Rounding alone would
        give a run with nothing to learn a gradient, which Adam would blow up and the doctor take for life.
        """
        self._cpu_tokens = CPU_TOKENS
        self._sharing = Sharing(self.metrics)
        self._on_smaller_budgets: Callable[[], None] = lambda: None

    @classmethod
    def open(cls, settings: S, config: Any) -> Self:
        """For the model with this config, on this machine's device."""
        dtype: str
        if settings.device_gb:  # The GPU is only planned for, and need not be here.
            device, dtype = torch.device("cuda"), "bfloat16" if settings.dtype == "auto" else settings.dtype
        else:
            claim(device := pick_device(settings.device))
            dtype = pick_dtype(settings.dtype, device)
        if dtype == "int16":
            int16.require_kernel(device)
        settings = settings.settled(device=str(device), dtype=dtype)
        return cls(settings, renderer_for(settings), family.context_of(config))

    def settle(self, **values: Any) -> None:
        self.settings = self.settings.settled(**values)
        vars(self).pop("engine", None)
        if self.director:
            self.director.settings = cast(ToolSettings, self.settings)

    def showing_tools(self, row: Row) -> Row:
        return self.director.toolbox.showing(row) if self.director else row

    def restore(self, state: TrainerState, tallies: dict[str, list[Any]]) -> None:
        vars(self.state).update(vars(state))
        self.metrics.tallies = tallies

    def admit(self, name: str, role: str) -> Any:
        """Make sure that another model can read the policy's token ids. Returns its config."""
        trusted = self.settings.trust_remote_code
        config = hub.load_causal_config(name, trust_remote_code=trusted)
        hub.require_same_tokens(
            hub.load_tokenizer(name, trust_remote_code=trusted), self.renderer.tokenizer, role
        )
        self.context = min(self.context, family.context_of(config))
        return config

    def agree_on(self, fingerprints: dict[str, str], footprint: Footprint) -> None:
        """Every process reads the data itself. All must have read the same, and take the least budgets."""
        budgets = footprint.token_budget, footprint.cache_gb, footprint.replay_gb
        own = fingerprints, revisions.commits(), footprint.in_int16, *budgets
        gathered = zip(*processes.gather(lambda: own), strict=True)
        read, commits, in_int16, token_budgets, caches, replays = gathered
        revisions.require_same(commits)
        if other := next((rank for rank, each in enumerate(read) if each != read[0]), None):
            raise InputError(
                f"Process {other} has other data than process 0. Give every machine the same files."
            )
        self.settle(token_budget=min(token_budgets), cache_gb=min(caches))
        if all(in_int16):
            self.settle(dtype="int16")
            self._cpu_tokens = footprint.cpu_tokens
        if isinstance(self.settings, OnlineSettings):
            self.settle(replay_gb=min(replays))

    @contextlib.contextmanager
    def loaded(self, load: Callable[[Models], None], checkpoint: Path | None = None) -> Iterator[Models]:
        """Meanwhile the rewards run. `load` takes the models that it wants, and sets `model`."""
        models = Models(self.settings, checkpoint, self.renderer)
        rewards = contextlib.closing(self.rewards) if self.rewards else contextlib.nullcontext()
        tools = contextlib.closing(self.director.toolbox) if self.director else contextlib.nullcontext()
        # Models are checked in fp32, also when this is called from within another run.
        with rewards, tools, pieces.watched(), without_cudnn_attention(), int16.multiplying(False):
            with seeded(self.settings.seed):
                processes.gather(lambda: self._start(load, models))
            models.shard()
            processes.gather(lambda: self._check(models))
            self._budget_replay()
            with int16.multiplying(self.settings.dtype == "int16"):
                yield models

    @contextlib.contextmanager
    def supervised(
        self, interruptible: Interruptible, on_smaller_budgets: Callable[[], None]
    ) -> Iterator[None]:
        """Both are dropped afterwards, since a cycle with their owner would keep the weights in memory."""
        outer = self._sharing, self._on_smaller_budgets
        self._sharing, self._on_smaller_budgets = Sharing(self.metrics, interruptible), on_smaller_budgets
        try:
            yield
        finally:
            self._sharing, self._on_smaller_budgets = outer

    @cached_property
    def engine(self) -> Engine:
        assert isinstance(self.model, LanguageModel) and self.settings.cache_gb
        return Engine(
            self.model,
            end_ids=self.renderer.end_ids,
            decode=self.renderer.decode,
            context=self.context,
            cache_bytes=int(self.settings.cache_gb * 1e9),
            token_budget=self._pass_tokens(CPU_TOKENS),
        )

    def batches(self, groups: list[Group], whole_groups: bool) -> Iterator[Batch]:
        """The groups in micro-batches under the token budget."""
        backbone, budget = self.model.backbone, self.settings.token_budget
        tokens = self._pass_tokens(self._cpu_tokens)
        assert budget
        padded = not backbone.packs(longest_sequence(groups))
        if backbone.device.type == "cpu" and not (torch.is_grad_enabled() or padded or self.rounds_alike):
            budget, tokens = budget * FORWARD_ONLY_FACTOR, self._pass_tokens(CPU_TOKENS) * FORWARD_ONLY_FACTOR
        for part in micro_batches(groups, tokens, whole_groups=whole_groups, padded=padded):
            yield Batch(part, backbone.device, budget)

    def share_out(
        self,
        groups: list[Group],
        work: Callable[[list[Group]], T],
        *,
        tokens_to_come: int = 0,
        in_step: bool = False,
    ) -> list[tuple[list[Group], T]]:
        """Each process's share of the groups, with what `work` made of it there.

        The columns that `work` stores and the metrics that it records reach every process. Shares are even
        in tokens, counting the `tokens_to_come` that `work` samples for each group. Work that is `in_step`
        holds collectives, so it is neither interrupted nor tried again.
        """
        make_room = None if in_step else partial(self._halve_a_budget, is_sampling=tokens_to_come > 0)
        return self._sharing.run(groups, work, tokens_to_come, make_room)

    def forget_products(self) -> None:
        """Those that sampling has kept, which hold only until a weight changes."""
        if isinstance(self.model, LanguageModel) and self.model.replay:
            self.model.replay.forget()

    def _pass_tokens(self, in_int16: int) -> int:
        """In int16, other passes would round otherwise by enough to change a sample. So they are always the
        same, and the budget decides only how many layers run again in the backward pass."""
        assert self.settings.token_budget
        return in_int16 if self.settings.dtype == "int16" else self.settings.token_budget

    def _budget_replay(self) -> None:
        if isinstance(self.settings, OnlineSettings) and isinstance(self.model, LanguageModel):
            self.model.keep_products((self.settings.replay_gb or 0) * GB, self.settings.dtype == "int16")

    def _start(self, load: Callable[[Models], None], models: Models) -> None:
        if self.rewards:
            self.rewards.start(self.settings.device, self.settings.dtype, models.judge)
        load(models)

    def _check(self, models: Models) -> None:
        samples = isinstance(self.settings, OnlineSettings) or bool(self.rewards)
        for backbone, is_trained in models.backbones.items():
            if is_trained and self.settings.dtype == "int16":
                backbone.admit_stack()
            if self_check.is_needed(backbone):
                is_sampled = samples and backbone is self.model.backbone
                self_check.check(backbone, is_trained, self.engine if is_sampled else None)

    def _halve_a_budget(self, is_sampling: bool) -> None:
        """That of what ran out. In sampling, a token takes about as much in a prefill as in the cache."""
        tokens, (held_tokens, held_bytes) = self.settings.token_budget, (0, 0)
        assert tokens and self.settings.cache_gb
        if is_sampling:
            own = self.engine.held_tokens, self.engine.held_bytes
            held_tokens, held_bytes = max(processes.gather(lambda: own))
        # A pool that is over its budget is that of one row, and cannot shrink.
        if held_tokens > tokens and held_bytes <= self.settings.cache_gb * GB:
            name, half = "cache_gb", held_bytes / 2 / GB
        elif tokens // 2 >= SMALLEST_BUDGET:
            name, half = "token_budget", tokens // 2
        else:
            raise BurnishError(
                f"Memory ran out, even with a token budget of {tokens}. "
                "Free some, or use --lora-rank, --shard or shorter sequences; --dry-run shows what takes it."
            )
        log.warning(
            "Memory ran out after step %d, so the work is done again with %s %g. "
            "From here on the run is no longer bit-identical to one with the old budget.",
            *(self.state.global_step, flag(name), half),
        )
        self.settle(**{name: half})
        if isinstance(self.settings, OnlineSettings):
            self.settle(replay_gb=0.0)
            self._budget_replay()
        self.metrics.sum("memory_retries", 1)
        self._on_smaller_budgets()


def _rewards_of(settings: Settings, director: Director | None) -> Rewards | None:
    if not isinstance(settings, OnlineSettings | GradedSettings):
        return None
    own = director.toolbox.reward_names if director and getattr(settings, "env", None) else None
    if not (settings.reward or own):
        if isinstance(settings, OnlineSettings) and settings.needs_reward:
            raise InputError("The environment has no get_reward. Add one, or give --reward.")
        return None
    return Rewards(
        settings.reward,
        settings.reward_weights or None,
        trust_remote_code=settings.trust_remote_code,
        workers=settings.reward_workers,
        timeout=settings.reward_timeout,
        environments=own,
        judging=Judging(
            settings.rubric or "", settings.judge_url, settings.judge_concurrency, settings.reward_timeout
        ),
    )
