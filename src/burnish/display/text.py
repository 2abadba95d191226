"""Figures and users' text, made fit for a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spell out control characters, so that no text can move the cursor or recolour the screen."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int) -> str:
    """At most `width` characters. The middle goes, since a question or an answer tends to come last."""
    line = inert(" ".join(text.split()))
    head = (width - 5) // 2
    return line if len(line) <= width else f"{line[:head]} ... {line[head + 5 - width :]}"


def figure(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:.1f}"
    return f"{value:.3f}" if abs(value) >= 0.01 or value == 0 else f"{value:.2g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def never_applied(reward: str) -> str:
    return f"The reward '{inert(reward)}' has returned None for every sample, so it counts for nothing."
