"""What a run says at its end: whether the model got better, an example, and where the model is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from burnish import launcher
from burnish.display.text import duration, figure, inert, one_line
from burnish.runlog.estimate import RowScore, estimate, overall_verdict, paired_change, verdict_on

EXAMPLE_WIDTH = 300
COLOURS = {"Better": "green", "Worse": "red"}


@dataclass(frozen=True)
class Outcome:
    """One measure of one set, row by row, before and after training."""

    title: str
    higher_is_better: bool
    before: Sequence[RowScore]
    after: Sequence[RowScore]
    words: tuple[str, str] = ("Better", "Worse")
    """For a gain and a loss. Only a measure of the model's own answers to unseen prompts earns these two."""
    parts: Sequence["Outcome"] = ()
    """The rewards that it is the sum of."""
    notes: Sequence[str] = ()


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
    steps = "1 step" if summary.steps == 1 else f"{summary.steps} steps"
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
    notes = [Text(inert(note), "yellow") for note in outcome.notes]
    if not (found := _compared(outcome)):
        said = f"{inert(outcome.title)}: no row was scored both before and after, so there is no verdict."
        return [Text(said, "yellow"), *notes]
    lines, parts = [Text(f"{inert(outcome.title)}: {found.figures}")], {}
    for part in outcome.parts:
        name = inert(part.title)
        if each := _compared(part):
            parts[name] = each.verdict, each.fell
            lines.append(Text(f"  {name}: {each.figures}; {each.change}"))
        elif after := estimate(part.after):
            parts[name] = "", False
            lines.append(Text(f"  {name}: {figure(after.mean)} after, and no rows to compare with"))
    said = overall_verdict(found.verdict, parts)
    said = dict(zip(("Better", "Worse"), outcome.words, strict=True)).get(said, said)
    verdict = Text(said, f"bold {COLOURS.get(said, 'yellow')}")
    joint = ". In total: " if said.startswith("Mixed") else ": "
    return [*lines, Text.assemble(verdict, f"{joint}{found.change}."), *notes]


class _Comparison(NamedTuple):
    figures: str
    verdict: str
    change: str
    fell: bool


def _compared(outcome: Outcome) -> _Comparison | None:
    before, after = estimate(outcome.before), estimate(outcome.after)
    # A resume may have changed the set, or which of its rows can be used.
    same_rows = len(outcome.before) == len(outcome.after)
    paired = paired_change(outcome.before, outcome.after) if same_rows else None
    if not (before and after and paired):
        return None
    change, beyond_noise = paired
    low, high = figure(change.mean - change.margin), figure(change.mean + change.margin)
    # With no spread to go by, an interval would claim a certainty that a few rows cannot give.
    spread = f"95% interval {low} to {high}" if change.stderr else "the same on every row"
    return _Comparison(
        f"{figure(before.mean)} ± {figure(before.stderr)} before, "
        f"{figure(after.mean)} ± {figure(after.stderr)} after (standard errors, {change.rows} rows)",
        verdict_on(change, beyond_noise, higher_is_better=outcome.higher_is_better),
        f"{'+' if change.mean >= 0 else ''}{figure(change.mean)}, {spread}",
        change.mean < 0 if outcome.higher_is_better else change.mean > 0,
    )
