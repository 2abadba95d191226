"""What a training method provides, and what the loop provides to it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from burnish.config.settings import Settings
from burnish.data import PROMPTS, Renderer, Row, Shape, Table
from burnish.groups import Batch, Completion, Group, completions_of
from burnish.model import hub
from burnish.model.backbone import Backbone, longest_sequence
from burnish.model.packing import micro_batches
from burnish.rewards import Rewards
from burnish.rollout import Engine
from burnish.runlog.estimate import RowScore
from burnish.runlog.metrics import Metrics
from burnish.runlog.state import TrainerState
from burnish.runtime.models import Models
from burnish.runtime.sharing import Sharing
from burnish.runtime.timer import Timer

S = TypeVar("S", bound=Settings)
T = TypeVar("T")


class UnusableRow(Exception):
    """Raised by `encode` for a row that is skipped and reported. The reason completes "The row ..."."""

    def __init__(self, reason: str, kind: str = "other") -> None:
        super().__init__(reason)
        self.kind = kind


class Method(ABC, Generic[S]):
    """`collect` prepares groups without gradients, and `loss` scores a micro-batch of them.

    The loop does the rest: it packs, divides the loss by `count`, steps, evaluates, logs and saves.
    """

    shape: Shape = PROMPTS
    default_lr: ClassVar[float] = 1e-6
    """For full weights. LoRA gets ten times as much."""
    lr_falls_by: ClassVar[float] = 0.0
    """The power of the model's size by which that rate falls, from a model of 135M parameters on."""
    whole_groups: ClassVar[bool] = False
    """Whether the loss needs all of a group's completions in one micro-batch."""
    shown: ClassVar[dict[str, str]] = {"loss": "loss"}
    """The labels and metrics of the live display."""
    no_gradient_advice: ClassVar[str] = ""
    trains: ClassVar[bool] = True

    backbone: Backbone
    """That of the trained model."""

    def __init__(self, settings: S, renderer: Renderer, context: int) -> None:
        """Check whatever can be checked before any weights load."""
        self.settings = settings
        self.renderer = renderer
        self.context = context
        self.metrics = Metrics()
        self.timer = Timer()
        self.state = TrainerState()
        self.memory: dict[str, Tensor] = {}
        """Whatever else carries over from step to step. Checkpoints hold it."""
        self.required_columns: dict[str, str] = {}
        """Columns beyond the shape's, and who needs each."""
        self.goals: dict[str, bool] = {"loss": False}
        """Held-out metrics that `--best` may name, and whether higher is better. The first decides."""
        self.companions: dict[str, list[str]] = {"trained": [], "frozen": [], "rewards": []}
        """The other models that `load` will load, for the estimate of memory."""
        self.rewards: Rewards | None = None
        self.sharing = Sharing()

    @property
    def uses_reference(self) -> bool:
        return False

    @classmethod
    def load_config(cls, name: str, trust_remote_code: bool) -> Any:
        """The config of the model to train, or an error if this method cannot train it."""
        return hub.load_causal_config(name, trust_remote_code=trust_remote_code)

    def read(self, tables: Iterable[Table]) -> None:
        """Is shown all the run's rows once, before any is encoded."""

    def load(self, models: Models) -> None:
        self.load_policy(models)

    def load_policy(self, models: Models) -> None:
        self.policy = models.policy()
        self.backbone = self.policy.backbone

    @abstractmethod
    def encode(self, row: Row) -> Group:
        """The row's token ids."""

    def survey(self, groups: Iterable[Group], skipped: Counter[str]) -> list[str]:
        """What to say of the rows before training. `skipped` counts by kind as `groups` is read."""
        return []

    def gather(self, draw: Callable[[], list[Group]]) -> list[Group]:
        """A step's groups. Each call of `draw` encodes one more batch of rows, if the run has one left."""
        return self.collect(self.roll_out(draw()))

    def roll_out(self, groups: list[Group]) -> list[Group]:
        """Give the groups their completions, if `encode` has not."""
        return groups

    def collect(self, groups: list[Group]) -> list[Group]:
        """Add what the loss needs, such as advantages. Returns the groups that count."""
        return groups

    def updates(self, groups: list[Group]) -> Iterator[list[Group]]:
        """The groups of each optimiser step."""
        yield groups

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """The loss of each token, of each completion or of each group. The loop sums it."""

    def count(self, groups: list[Group]) -> float:
        """What an update's summed loss is divided by."""
        return sum(map(len, completions_of(groups)))

    @abstractmethod
    def evaluate(self, groups: list[Group]) -> dict[str, list[RowScore]]:
        """Record held-out metrics, and return each group's part in each of `goals`."""

    def samples(self, groups: list[Group]) -> Iterator[dict[str, Any]]:
        """What samples.jsonl keeps of groups that were collected or evaluated."""
        yield from ()

    def recorded_settings(self) -> dict[str, Any]:
        """Settings that config.toml should hold in another form than they were given in."""
        return {}

    def close(self) -> None:
        """Release whatever `load` started."""

    def batches(self, groups: list[Group]) -> Iterator[Batch]:
        """The groups in micro-batches under the token budget."""
        assert self.settings.token_budget
        padded = not self.backbone.packs(longest_sequence(groups))
        budget = self.settings.token_budget
        for part in micro_batches(groups, budget, whole_groups=self.whole_groups, padded=padded):
            yield Batch(part, self.backbone.device)

    def annotate(self, groups: list[Group], fill: Callable[[Batch], None], phase: str) -> None:
        """Have `fill` store columns on every micro-batch of the groups. Its time goes to `timer/PHASE`."""

        def work(share: list[Group]) -> None:
            for batch in self.batches(share):
                fill(batch)

        with self.timer.phase(phase):
            self.share_out(groups, work)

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
        in tokens, counting `tokens_to_come` for each group. Work that is `in_step` holds collectives, so
        it is neither interrupted nor tried again.
        """
        return self.sharing.run(self, groups, work, tokens_to_come, in_step)

    def set_budgets(self, token_budget: int, cache_gb: float) -> None:
        self.settings = self.settings.settled(token_budget=token_budget, cache_gb=cache_gb)
        vars(self).pop("engine", None)

    def check_companion(self, name: str, role: str, kind: str = "frozen") -> Any:
        """Make sure that another model can read the policy's token ids. Returns its config."""
        self.companions[kind].append(name)
        trusted = self.settings.trust_remote_code
        config = hub.load_causal_config(name, trust_remote_code=trusted)
        hub.require_same_tokens(
            hub.load_tokenizer(name, trust_remote_code=trusted), self.renderer.tokenizer, role
        )
        self.context = min(self.context, hub.context_of(config))
        return config

    @cached_property
    def engine(self) -> Engine:
        assert self.settings.cache_gb and self.settings.token_budget
        return Engine(
            self.policy,
            end_ids=self.renderer.end_ids,
            decode=self.renderer.decode,
            context=self.context,
            cache_bytes=int(self.settings.cache_gb * 1e9),
            token_budget=self.settings.token_budget,
        )


def sample_row(group: Group, completion: Completion, prompt: Any) -> dict[str, Any]:
    """What every row of samples.jsonl starts with."""
    assert group.row
    return {
        "row": group.row.index,
        "prompt": prompt,
        "completion": completion.text,
        "length": len(completion),
        "truncated": completion.truncated,
    }
