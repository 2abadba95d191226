"""What a training method provides, and what the loop provides to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from burnish.config.settings import Settings
from burnish.data import PROMPTS, Renderer, Row, Shape
from burnish.groups import Batch, Group, completions_of
from burnish.model.backbone import Backbone, longest_sequence
from burnish.model.packing import micro_batches
from burnish.runlog.estimate import RowScore
from burnish.runlog.metrics import Metrics
from burnish.runlog.state import TrainerState
from burnish.training.models import Models
from burnish.training.timer import Timer

S = TypeVar("S", bound=Settings)


class UnusableRow(Exception):
    """Raised by `encode` for a row that is skipped and reported. The message completes "The row ..."."""


class Method(ABC, Generic[S]):
    """`collect` prepares groups without gradients, and `loss` sums over a micro-batch of them.

    The loop does the rest: it packs, divides the loss by `count`, steps, evaluates, logs and saves.
    """

    shape: ClassVar[Shape] = PROMPTS
    default_lr: ClassVar[float] = 1e-6
    whole_groups: ClassVar[bool] = False
    """Whether the loss needs all of a group's completions in one micro-batch."""
    shown: ClassVar[dict[str, str]] = {"loss": "loss"}
    """The labels and metrics of the live display."""
    no_gradient_advice: ClassVar[str] = ""

    backbone: Backbone
    """That of the trained model; `load` sets it."""

    def __init__(self, settings: S, renderer: Renderer, context: int) -> None:
        """Check whatever can be checked before any weights load."""
        self.settings = settings
        self.renderer = renderer
        self.context = context
        self.metrics = Metrics()
        self.timer = Timer()
        self.state = TrainerState()
        self.required_columns: dict[str, str] = {}
        """Columns beyond the shape's, and who needs each."""
        self.goals: dict[str, bool] = {"loss": False}
        """Held-out metrics that `--best` may name, and whether higher is better. The first decides."""

    @abstractmethod
    def load(self, models: Models) -> None: ...

    @abstractmethod
    def encode(self, row: Row) -> Group:
        """The row's token ids."""

    def collect(self, groups: list[Group]) -> list[Group]:
        """Add what the loss needs, such as samples and advantages. Returns the groups that count."""
        return groups

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """The loss summed over the batch, never averaged."""

    def count(self, groups: list[Group]) -> float:
        """What an update's summed loss is divided by."""
        return sum(map(len, completions_of(groups)))

    @abstractmethod
    def evaluate(self, groups: list[Group]) -> list[RowScore]:
        """Record held-out metrics, and return each group's part in the first of `goals`."""

    def gather(self, draw: Callable[[], list[Group]]) -> list[Group]:
        """A step's groups. Each call of `draw` encodes one more batch of rows."""
        return self.collect(draw())

    def updates(self, groups: list[Group]) -> Iterator[list[Group]]:
        """The groups of each optimiser step."""
        yield groups

    def has_gradient(self, group: Group) -> bool:
        """A group whose gradient is exactly zero is counted but not computed."""
        return True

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
        for part in micro_batches(
            groups, self.settings.token_budget, whole_groups=self.whole_groups, padded=padded
        ):
            yield Batch(part, self.backbone.device)
