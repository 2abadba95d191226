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
    if isinstance(value, datetime.time) and not value.second and "s" not in (number_format or ""):
        return f"{value:%H:%M}" if "hh" in (number_format or "") else f"{value.hour}:{value:%M}"
    return str(value)


def _number(value: float, pattern: str) -> str:
    """Zeros that the format adds are kept. Digits that it hides are kept too."""
    # A spreadsheet works to 15 digits: what it stores beyond them is rounding noise.
    number = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")
    sign, size = "-" * (number < 0), number.copy_abs()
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
    return f"{sign}{whole}{'.' * bool(decimals)}{decimals}{percent}"
