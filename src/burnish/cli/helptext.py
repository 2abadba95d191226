"""Help that fits a screen: the main flags in full, and the rest by name unless all are asked for."""

import textwrap
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cyclopts.help import HelpEntry, HelpPanel
    from rich.console import Console

ALL_FLAGS = "--help-all"
SHOWN_IN_FULL = ("Main", "Commands", "Arguments", "Parameters")
LABEL_WIDTH = 26


class HelpFormatter:
    def __init__(self, show_all: bool) -> None:
        self._show_all = show_all

    def __call__(self, console: "Console", options: Any, panel: "HelpPanel") -> None:
        entries = [entry for entry in panel.entries if not {"--help", "--version"} & set(entry.names)]
        if not entries:
            return
        if self._show_all or panel.title in SHOWN_IN_FULL:
            rows = [_row(_label(entry), _description(entry), console.width) for entry in entries]
            console.out(f"{panel.title}:", *rows, "", sep="\n", highlight=False)
        else:
            names = " ".join(max(entry.names, key=lambda name: name.startswith("--no-")) for entry in entries)
            console.out(
                _row(f"{panel.title}:", names, console.width, indent=0, label_width=14), highlight=False
            )


def _label(entry: "HelpEntry") -> str:
    return " ".join(filter(None, [entry.positional_label or ", ".join(entry.names), entry.metavar]))


def _description(entry: "HelpEntry") -> str:
    text = getattr(entry.description, "primary_renderable", entry.description)
    choices = f"One of {', '.join(entry.choices)}." if entry.choices else None
    note = "[required]" if entry.required else entry.default and f"[{entry.default}]"
    return " ".join(filter(None, [str(text or "").strip(), choices, note]))


def _row(label: str, text: str, width: int, indent: int = 2, label_width: int = LABEL_WIDTH) -> str:
    start, hanging = f"{' ' * indent}{label} ".ljust(label_width), " " * label_width
    return textwrap.fill(text, width, initial_indent=start, subsequent_indent=hanging, break_on_hyphens=False)
