"""A workbook keeps `007`, `1.50` and `50%` as numbers with a format. This gives back what was typed."""

import datetime
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

# Colours, locales, currency signs and padding, none of which is part of a number.
_DECORATION = re.compile(r'\[[^\]]*\]|"[^"]*"|[_*].|[\\$€£¥]')
_DIGIT_GROUPS = re.compile(r"0+([- ]0+)+")
_FIXED = re.compile(r"[#,]*(?P<whole>0[0,]*)?(\.(?P<decimals>0*)#*)?\s*(?P<percent>%)?")
_FRACTION = re.compile(r"[?#]+/([?#]+|\d+)")
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_LINE_END = re.compile(r"\r\n?")


def as_typed(value: Any, number_format: str | None) -> str:
    if isinstance(value, str):
        return _LINE_END.sub("\n", _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, _DECORATION.sub("", (number_format or "").partition(";")[0]).strip())
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.time | datetime.timedelta):
        return _clock(value, (number_format or "").lower())
    return str(value)


def is_shown_as_read(value: Any, number_format: str) -> bool:
    """Not so a date in any form but year, month and day: what was typed is lost."""
    pattern = _DECORATION.sub("", number_format).lower()
    return not isinstance(value, datetime.date) or pattern.startswith("yyyy-mm-dd")


def _clock(value: datetime.time | datetime.timedelta, pattern: str) -> str:
    """A time of day, or a length of time such as the 25:30 that was typed."""
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    minutes, rest = divmod(abs(value), datetime.timedelta(minutes=1))
    hours, minutes = divmod(minutes, 60)
    half = ""
    if "am/pm" in pattern:
        hours, half = hours % 12 or 12, " AM" if hours < 12 else " PM"
    parts = [f"{hours:02}" if "hh" in pattern else str(hours), f"{minutes:02}"]
    if "h" not in pattern and "s" in pattern and not hours:
        del parts[0]
    if rest or "s" in pattern:
        parts.append(f"{rest.total_seconds():09.6f}".rstrip("0").rstrip("."))
    sign = "-" if value < datetime.timedelta() else ""
    return f"{sign}{':'.join(parts)}{half}"


def _number(value: float, pattern: str) -> str:
    """Zeros that the format adds are kept. Digits that it hides are kept too."""
    # A spreadsheet works to 15 digits: what it stores beyond them is rounding noise.
    number = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")
    sign = "-" if number < 0 else ""
    size = number.copy_abs()
    if _FRACTION.search(pattern) and size.is_finite():
        fraction = Fraction(size).limit_denominator(999)
        if Decimal(f"{float(fraction):.15g}") == size:
            units, rest = divmod(fraction, 1)
            mixed = units and rest and " " in pattern
            return f"{sign}{units} {rest}" if mixed else f"{sign}{fraction}"
    if _DIGIT_GROUPS.fullmatch(pattern) and str(number).isdigit() and len(str(number)) <= pattern.count("0"):
        digits = iter(str(number).zfill(pattern.count("0")))
        return "".join(next(digits) if mark == "0" else mark for mark in pattern)
    parts = match.groupdict("") if (match := _FIXED.fullmatch(pattern)) else {}
    percent = parts.get("percent", "")
    whole, _, decimals = f"{size.scaleb(2) if percent else size:f}".partition(".")
    decimals = decimals.ljust(len(parts.get("decimals", "")), "0")
    whole = whole.zfill(parts.get("whole", "").count("0"))
    point = "." if decimals else ""
    return f"{sign}{whole}{point}{decimals}{percent}"
