"""What the loop calls of a training method."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from burnish.config.settings import Settings
from burnish.data import PROMPTS, Row, Shape, Table
from burnish.groups import Batch, Group, completions_of
from burnish.model import hub
from burnish.model.language_model import LanguageModel
from burnish.runlog.estimate import RowScore
from burnish.runlog.metrics import Metrics
from burnish.runtime.models import Models
from burnish.runtime.runtime import Runtime
from burnish.runtime.sampling import Sampler

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Needs:
    """What must be known of a method before any weights load."""

    goals: dict[str, bool]
    """Held-out metrics that `--best` may name, and whether higher is better. The first decides."""
    reference: bool = False
    frozen: dict[str, str] = field(default_factory=dict)
    """Other language models that read the policy's token ids, by their role."""
    scorers: dict[str, str] = field(default_factory=dict)
    """The same of models with one output, which are trained."""


class Method(ABC, Generic[S]):
    """`collect` prepares groups without gradients, and `loss` scores a micro-batch of them.

    The loop does the rest: it packs, divides the loss by `count`, steps, evaluates, logs and saves.
    """

    shape: Shape = PROMPTS
    default_lr: ClassVar[float] = 1e-6
    """For full weights. LoRA gets ten times as much."""
    lr_falls_by: ClassVar[float] = 0.0
    """The power of the model's size by which that rate falls, from a model of 135M parameters on."""
    balances_experts: ClassVar[bool] = False
    """Whether a mixture's router loss has its config's weight by default, as in TRL, and not 0."""
    whole_groups: ClassVar[bool] = False
    """Whether the loss needs all of a group's completions in one micro-batch."""
    shown: ClassVar[dict[str, str]] = {"loss": "loss"}
    """The labels and metrics of the live display."""
    no_gradient_advice: ClassVar[str] = ""
    reference: LanguageModel | None = None

    def __init__(self, runtime: Runtime[S]) -> None:
        self.runtime = runtime
        self._sampler = Sampler(runtime)
        self.memory: dict[str, Tensor] = {}
        """Whatever else carries over from step to step. Checkpoints hold it."""

    @property
    def settings(self) -> S:
        return self.runtime.settings

    @property
    def metrics(self) -> Metrics:
        return self.runtime.metrics

    @property
    def needs(self) -> Needs:
        return Needs(self._sampler.goals)

    @classmethod
    def load_config(cls, name: str, trust_remote_code: bool) -> Any:
        """The config of the model to train, or an error if this method cannot train it."""
        return hub.load_causal_config(name, trust_remote_code=trust_remote_code)

    def quick_start(self) -> dict[str, Any]:
        """The defaults of a run on all weights that is given neither a rate nor a schedule."""
        return {}

    @property
    def remarks(self) -> list[str]:
        """What to say at the start, of settings that act in ways that the user may not expect."""
        return []

    @property
    def lr_scale(self) -> float:
        """What the schedule's rate is multiplied by, for the groups that were gathered last."""
        return 1.0

    def load(self, models: Models) -> None:
        self.policy = self.runtime.model = models.policy()
        if self.needs.reference:
            self.reference = models.reference()

    @abstractmethod
    def encode(self, row: Row) -> Group:
        """The row's token ids."""

    def settled_by(self, train: Table) -> dict[str, Any]:
        """The settings that follow from the training data."""
        return {}

    def survey(self, groups: Iterable[Group], skipped: Counter[str]) -> list[str]:
        """What to say of the rows before training. `skipped` counts by kind as `groups` is read."""
        return []

    def gather(self, draw: Callable[..., list[Group]]) -> list[Group]:
        """A step's groups. `draw()` encodes one more batch of rows, and `draw(n)` n, if the run has them."""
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
        """Record held-out metrics, and return each group's part in each of its goals."""

    def samples(self, groups: list[Group]) -> Iterator[dict[str, Any]]:
        """What samples.jsonl keeps of groups that were collected or evaluated."""
        yield from ()

    def annotate(self, groups: list[Group], fill: Callable[[Batch], None], phase: str) -> None:
        """Have `fill` store columns on every micro-batch of the groups. Its time goes to `timer/PHASE`."""

        def work(share: list[Group]) -> None:
            for batch in self.runtime.batches(share, self.whole_groups):
                fill(batch)

        with self.runtime.timer.phase(phase):
            self.runtime.share_out(groups, work)
