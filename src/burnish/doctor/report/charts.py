"""Draws one metric as inline SVG. No text of the user's reaches matplotlib: the page holds the names."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

from burnish.doctor.findings import Finding
from burnish.doctor.report.thinning import extremes, trend
from burnish.runlog.log import Floats, Series, is_evaluation

# Each can be told from the others, on white and on near black.
COLOURS = ("#2f7ed8", "#e0741b", "#18a077", "#b564c9", "#c9a100", "#1cb0c9", "#e0568c", "#8b7d6b")
DASHES = ("solid", "dashed", "dotted")
SEVERITY_COLOURS = {"error": "#d93a3a", "warning": "#c97d00", "note": "#76808f"}
STYLE: dict[str, object] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "path.simplify": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#88888880",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#88888830",
    "xtick.color": "#88888880",
    "xtick.labelcolor": "black",
    "ytick.left": False,
    "ytick.major.pad": 1,
}
MOST_DOTS, MOST_WITHOUT_TREND, MOST_LANES = 30, 120, 6
LANE = 0.085
"""The height of a finding's bar above the curves, as a share of the axes."""
LARGEST = 1e50
"""Beyond it the arithmetic of an axis can overflow."""
WIDE_RANGE = 300


@dataclass(frozen=True)
class Line:
    series: Series
    colour: str
    dashes: str
    stderr: Series | None = None
    kept_step: int | None = None


@dataclass(frozen=True)
class Mark:
    label: str
    finding: Finding
    colour: str


@dataclass(frozen=True)
class Chart:
    key: str
    svg: str
    marks: Sequence[Mark]
    remarks: list[str]
    """How to read it."""


def draw(key: str, lines: Sequence[Line], marks: Sequence[Mark], last_step: int, serial: int) -> Chart:
    """`serial` keeps the ids in the SVG apart from those of the page's other charts."""
    # The user's own style, which may call for LaTeX, is set aside and then put back.
    with matplotlib.style.context(["default", STYLE | {"svg.hashsalt": str(serial)}]):
        figure = Figure((4.0, 2.35), frameon=False)
        axes = figure.add_axes((0.135, 0.11, 0.825, 0.86), facecolor="none")
        remarks = _scale(axes, key, lines)
        for line in lines:
            remarks += _plot(axes, line)
        if key == "learning_rate":  # From 0, or a slight decay would look like the whole schedule.
            axes.axhline(0, lw=0)
        _frame(axes, last_step, min(len(marks), MOST_LANES))
        for lane, mark in enumerate(marks[:MOST_LANES]):
            # To shade the whole curve would point at nothing, and with several curves at the wrong one.
            steps, finding = lines[0].series.steps, mark.finding
            whole = finding.first_step <= steps[0] and finding.last_step >= steps[-1]
            _mark(axes, mark, lane, shaded=len(lines) == 1 and not whole)
        text = io.StringIO()
        FigureCanvasSVG(figure).print_svg(text, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))  # type: ignore[no-untyped-call]
    return Chart(key, _inline(text.getvalue()), marks, list(dict.fromkeys(remarks)))


def tick(value: float, unit: float) -> str:
    """As short as can be, and with the digits to tell it from a tick that is `unit` away."""
    size = abs(value)
    if size < unit / 1000 or not size:
        return "0"
    digits = max(math.floor(math.log10(size)) - math.floor(math.log10(unit)), 0) + 2
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if 10 * scale <= size < 1e12 or (scale > 1e3 and scale <= size < 1e12):
            return f"{float(f'{value / scale:.{digits}g}'):.12g}{suffix}"
    if 1e-3 <= size < 1e4:
        return f"{float(f'{value:.{digits}g}'):.12g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.12g}e{int(exponent)}"


def _scale(axes: Axes, key: str, lines: Sequence[Line]) -> list[str]:
    """Logarithmic where a few values would flatten all the others."""
    values = np.concatenate([_bounded(line.series.finite().values) for line in lines])
    sizes = np.abs(values[np.abs(values) > 1 / LARGEST])
    typical = np.median(sizes) if len(sizes) else 0
    if key != "learning_rate" and typical and sizes.max() > WIDE_RANGE * typical:
        if values.min() > 1 / LARGEST:
            axes.set_yscale("log")
        else:
            axes.set_yscale("symlog", linthresh=10.0 ** math.floor(math.log10(typical)))
        return ["log scale"]
    return []


def _plot(axes: Axes, line: Line) -> list[str]:
    series, shown, remarks = line.series, extremes(line.series), []
    values = _bounded(shown.values)
    if len(series) > MOST_WITHOUT_TREND and not is_evaluation(series.key):
        middle = trend(series.holding(_bounded(series.values)))
        axes.plot(shown.steps, values, color=line.colour, lw=0.7, alpha=0.45)
        axes.plot(middle.steps, middle.values, color=line.colour, lw=1.6, ls=line.dashes)
        remarks.append("bold: running median")
    else:
        gaps = np.isnan(values).any()  # A value between two gaps has no line to show it.
        dot = "o" if gaps or len(series) <= MOST_DOTS else ""
        axes.plot(shown.steps, values, color=line.colour, lw=1.5, ls=line.dashes, marker=dot, ms=2.6)
    if line.stderr and np.array_equal(line.stderr.steps, series.steps):
        error = _bounded(line.stderr.values[np.searchsorted(series.steps, shown.steps)])
        axes.fill_between(shown.steps, values - error, values + error, color=line.colour, alpha=0.15, lw=0)
        remarks.append("band: one standard error")
    if kept := series[series.steps == line.kept_step].finite():
        axes.plot(kept.steps, _bounded(kept.values), "o", ms=9, mfc="none", mec=line.colour, mew=1.4)
        remarks.append("ring: checkpoint to keep")
    if len(lost := series.steps[~np.isfinite(series.values)]):
        lost = lost[np.unique(lost * 50 // max(series.steps[-1], 1), return_index=True)[1]]
        floor = axes.get_xaxis_transform()
        axes.plot(lost, [0.03] * len(lost), "x", ms=4, color=line.colour, transform=floor, scaley=False)
        remarks.append("crosses: NaN or infinite")
    return remarks


def _frame(axes: Axes, last_step: int, lanes: int) -> None:
    """The ticks, and room above the curves for the findings."""
    end = max(last_step, 1)
    axes.set_xlim(-0.02 * end, 1.02 * end)
    steps = MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]).tick_values(0, end)
    steps = [step for step in steps if 0 <= step <= 1.02 * end]
    axes.set_xticks(steps, [tick(step, steps[1]) for step in steps])

    low, high = axes.get_ylim()
    if 0 < high - low < 1e-3 * abs(high):  # What is all but constant is drawn so.
        low, high = low - 0.05 * abs(high), high + 0.05 * abs(high)
    if linear := axes.get_yscale() == "linear":
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3).tick_values(low, high)
    else:
        ticks = axes.yaxis.get_major_locator().tick_values(low, high)
    ticks = [value for value in ticks if low <= value <= high]
    ticks = ticks[:: max(math.ceil(len(ticks) / 6), 1)]
    unit = ticks[1] - ticks[0] if linear and len(ticks) > 1 else None
    axes.yaxis.set_major_locator(FixedLocator(ticks))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_yticklabels([tick(value, unit or abs(value)) for value in ticks])
    scale = axes.yaxis.get_transform()
    bottom, top = scale.transform(np.array([low, high]))
    roof = bottom + (top - bottom) / (1 - LANE * lanes)
    axes.set_ylim(low, scale.inverted().transform(np.array([roof]))[0])


def _mark(axes: Axes, mark: Mark, lane: int, shaded: bool) -> None:
    """A bar over the finding's steps, which starts with its number."""
    first, last, height = mark.finding.first_step, mark.finding.last_step, 1 - LANE * (lane + 0.5)
    above = axes.get_xaxis_transform()
    if shaded:
        axes.axvspan(first, last, ymax=height, facecolor=(mark.colour, 0.09), edgecolor="none", zorder=0)
        for step in {first, last}:
            axes.axvline(step, ymax=height, color=mark.colour, lw=0.6, alpha=0.45, zorder=0)
    axes.plot([first, last], [height] * 2, color=mark.colour, lw=2, solid_capstyle="butt", transform=above)
    badge = {"boxstyle": "round,pad=0.2,rounding_size=0.5", "facecolor": mark.colour, "linewidth": 0}
    centred = {"ha": "center", "va": "center_baseline", "size": 8, "color": "white", "bbox": badge}
    axes.text(first, height, mark.label, centred, transform=above, gid="badge")


def _bounded(values: Floats) -> Floats:
    return np.where(np.isfinite(values), np.clip(values, -LARGEST, LARGEST), np.nan)


def _inline(svg: str) -> str:
    """Without what the page's style sheet decides, and at a tenth of a point, which halves the size."""
    box = re.search(r'viewBox="[^"]+"', svg)
    assert box
    body = svg[svg.index("</defs>") + len("</defs>") :].replace('<g id="badge"', '<g class="badge"')
    body = re.sub(r'(?<=<g) id="[^"]*"|font[^;"]*; ', "", body)
    body = re.sub(r' d="[^"]+"', lambda path: re.sub(r"(\.\d)\d+", r"\1", path[0]), body)
    return f'<svg {box[0]} aria-hidden="true">{" ".join(body.split())}'
