"""What each method needs of a row."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from burnish.data.messages import conversation, plain_text, reply, text_or_messages
from burnish.errors import InputError

# Each column that must be there, with the function that returns its cell normalised or raises CellError.
Layout = Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Shape:
    """The layouts that a method accepts, the preferred one first. Other columns pass through."""

    layouts: tuple[Layout, ...]
    summary: str = ""
    """Said when a row has none of them."""
    is_asked: bool = False
    """Whether each row's `prompt` is to be all that comes before its last reply."""

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for layout in self.layouts for name in layout))

    @property
    def has_replies(self) -> bool:
        return self.is_pair or "completion" in self.columns or "messages" in self.columns

    @property
    def is_pair(self) -> bool:
        return "rejected" in self.columns

    def recognise(self, columns: Collection[str]) -> Layout:
        """The first layout that the columns satisfy, or else the one that they come closest to."""
        whole = (layout for layout in self.layouts if all(name in columns for name in layout))
        return next(whole, None) or max(
            self.layouts, key=lambda layout: sum(name in columns for name in layout)
        )

    def having(self, named: Collection[str]) -> "Shape":
        """Only the layouts that use every one of their columns that the user has named."""
        named = [name for name in self.columns if name in named]
        layouts = tuple(layout for layout in self.layouts if all(name in layout for name in named))
        if not layouts:
            raise InputError(f"{self.summary} No layout has {' and '.join(map(repr, named))}. Drop one.")
        return replace(self, layouts=layouts)


PROMPTS = Shape(layouts=({"prompt": text_or_messages},), summary="This method reads prompts.")
PAIRS = Shape(
    layouts=(
        {"prompt": text_or_messages, "chosen": reply, "rejected": reply},
        {"chosen": reply, "rejected": reply},
    ),
    summary="This method reads preference pairs: 'prompt', 'chosen' and 'rejected', or the last two alone.",
)
TARGETS = Shape(
    layouts=(
        {"messages": conversation},
        {"prompt": text_or_messages, "completion": reply},
        {"text": plain_text},
    ),
    summary="This method reads 'messages', or 'prompt' and 'completion', or 'text'.",
)


def asked(method: str | None) -> Shape:
    """How to read prompts for a model that this method has trained, so that it is asked as it was then."""
    own = {"sft": TARGETS.layouts[:2], "dpo": PAIRS.layouts}.get(method or "")
    return Shape((*own, *PROMPTS.layouts), PROMPTS.summary, is_asked=True) if own else PROMPTS
