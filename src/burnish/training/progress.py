"""How far a run has come, beyond what trainer_state.json has room for."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from burnish.runlog.estimate import RowScore


@dataclass
class Result:
    """One evaluation of one set."""

    scores: list[RowScore]
    """In the method's first goal."""
    example: dict[str, Any] = field(default_factory=dict)
    others: dict[str, list[RowScore]] = field(default_factory=dict)
    """In its other goals."""
    failures: int = 0


@dataclass
class Progress:
    rows_drawn: int = 0
    extra_batches: int = 0
    """Drawn beyond one a step."""
    seconds: float = 0.0
    processes: int = 1
    steps_with_gradient: int = 0
    evaluated_step: int | None = None
    compared_from: int = 0
    """The step of `before`."""
    has_unlogged_change: bool = False
    """Of the measure. The log's next row says so."""
    before: dict[str, Result] = field(default_factory=dict)
    latest: dict[str, Result] = field(default_factory=dict)
    unlogged_metrics: dict[str, list[Any]] = field(default_factory=dict)
    samples_bytes: int = 0
    """The length of samples.jsonl at this point."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the data, by split."""
    measure: dict[str, str] = field(default_factory=dict)
    """A digest of each reward and of the chat template."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        values = json.loads(text)
        for key in ("before", "latest"):
            values[key] = {name: Result(**result) for name, result in values[key].items()}
        return cls(**values)
