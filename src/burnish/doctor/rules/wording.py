"""What the rules share in writing a finding."""

from burnish.doctor.findings import Finding, Severity
from burnish.doctor.noise import stride
from burnish.runlog.log import Series

DEAD_STEPS = 50
"""How long a run must have been dead for that to be beyond doubt."""
DEAD_ROWS = 5


def found(
    name: str, severity: Severity, rows: Series, evidence: str, advice: str, *keys: str, fatal: bool = False
) -> Finding:
    """A finding that covers the steps of `rows`."""
    first, last = int(rows.steps[0]), int(rows.steps[-1])
    return Finding(name, severity, first, last, evidence, advice, (rows.key, *keys), fatal=fatal)


def amount(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value + 0.0:.3g}"


def steps_of(rows: Series) -> str:
    first, last = rows.steps[0], rows.steps[-1]
    return f"step {first}" if first == last else f"steps {first}-{last}"


def steps_in(rows: Series) -> int:
    """How many steps these rows stand for."""
    return int(rows.steps[-1] - rows.steps[0]) + (stride(rows) if len(rows) > 1 else 1) if rows else 0


def is_long(streak: Series) -> bool:
    return len(streak) >= DEAD_ROWS and steps_in(streak) >= DEAD_STEPS
