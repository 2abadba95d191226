"""What a run says at its end: whether the model got better, an example, and where the model is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from burnish import launcher
from burnish.display.text import duration, figure, inert, one_line
from burnish.runlog.estimate import RowScore, estimate, paired_change, verdict_on

EXAMPLE_WIDTH = 300
COLOURS = {"Better": "green", "Worse": "red"}


@dataclass(frozen=True)
class Outcome:
    """One held-out set, row by row, before and after training."""

    title: str
    higher_is_better: bool
    before: Sequence[RowScore]
    after: Sequence[RowScore]


@dataclass(frozen=True)
class Summary:
    steps: int
    seconds: float
    outcomes: list[Outcome]
    example: dict[str, str]
    remarks: list[str]
    paths: dict[str, Path]
    doctor: list[str]
    """The doctor's verdict, and a line for each finding."""


def print_summary(summary: Summary) -> None:
    steps = f"{summary.steps} step{'s' * (summary.steps != 1)}"
    lines = [Text(f"\nTrained {steps} in {duration(summary.seconds)}.", "bold")]
    for outcome in summary.outcomes:
        lines += _verdict(outcome)
    if not summary.outcomes:
        advice = "Nothing was held out, so nothing shows that the model got better."
        lines.append(Text(f"{advice} Add --eval FILE or --holdout 0.1.", "yellow"))
    lines += [Text(inert(remark), "yellow") for remark in summary.remarks]
    lines += [Text(inert(line)) for line in summary.doctor]
    for table in (
        {label: one_line(text, EXAMPLE_WIDTH) for label, text in summary.example.items()},
        summary.paths,
    ):
        if table:
            lines.append(Text())
            lines += [
                Text.assemble((f"{label:<8}", "dim"), inert(str(value))) for label, value in table.items()
            ]
    Console(highlight=False, quiet=launcher.rank() > 0).print(Text("\n").join(lines), soft_wrap=True)


def _verdict(outcome: Outcome) -> list[Text]:
    title = inert(outcome.title)
    before, after = estimate(outcome.before), estimate(outcome.after)
    # A resume may have changed the set, or which of its rows can be used.
    same_rows = len(outcome.before) == len(outcome.after)
    paired = paired_change(outcome.before, outcome.after) if same_rows else None
    if not (before and after and paired):
        return [Text(f"{title}: no row was scored both before and after, so there is no verdict.", "yellow")]
    change, beyond_noise = paired
    said = verdict_on(change, beyond_noise, higher_is_better=outcome.higher_is_better)
    verdict = Text(said, f"bold {COLOURS.get(said, 'yellow')}")
    low, high = figure(change.mean - change.margin), figure(change.mean + change.margin)
    # With no spread to go by, an interval would claim a certainty that a few rows cannot give.
    spread = f"95% interval {low} to {high}" if change.stderr else "the same on every row"
    return [
        Text(
            f"{title}: {figure(before.mean)} ± {figure(before.stderr)} before, "
            f"{figure(after.mean)} ± {figure(after.stderr)} after (standard errors, {change.rows} rows)"
        ),
        Text.assemble(verdict, f": {'+' * (change.mean >= 0)}{figure(change.mean)}, {spread}."),
    ]
