"""The terminal's side of `burnish chat`."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from burnish.data.prompt_template import PromptTemplate
from burnish.display.text import inert
from burnish.errors import InputError
from burnish.inference.chat import Chat

log = logging.getLogger("burnish")


def converse(chats: dict[str, Chat], prompt_template: str | None) -> None:
    """Each line goes into the template, if that has one field."""
    template = PromptTemplate(prompt_template) if prompt_template else None
    if template and not template.has_one_field:
        log.info("The run's prompts had this form, so type yours in it: %s", prompt_template)
        template = None
    for turn, line in enumerate(_lines()):
        for name, chat in chats.items():
            if line == "/new":
                chat.history = []
                continue
            try:
                _print_answer(
                    name, chat, template.fill({template.columns[0]: line}) if template else line, turn
                )
            except InputError as error:
                log.warning("%s", error)


def _print_answer(name: str, chat: Chat, text: str, turn: int) -> None:
    label = f"{name + '>':<7}"

    def show(piece: str) -> None:
        nonlocal label
        print(label + inert(piece), end="", flush=True)
        label = ""

    try:
        print(" [cut off by --max-new-tokens]" if chat.answer(text, turn, show).truncated else "")
    except KeyboardInterrupt:
        print(" [stopped]")


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        log.info("Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("\nyou>   " if is_typed else "").strip():
                yield line
    if is_typed:
        print()
