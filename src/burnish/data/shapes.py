"""What each method needs of a row."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from burnish.data.messages import text_or_messages

# Each column that must be there, with the function that returns its cell normalised or raises CellError.
Layout = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Shape:
    """The layouts that a method accepts, the preferred one first. Other columns pass through."""

    layouts: tuple[Layout, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for layout in self.layouts for name in layout))

    def recognise(self, columns: Collection[str]) -> Layout:
        """The first layout that the columns satisfy, or else the one that lacks the fewest."""
        return min(self.layouts, key=lambda layout: sum(name not in columns for name in layout))


PROMPTS = Shape(layouts=({"prompt": text_or_messages},))
