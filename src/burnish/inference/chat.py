"""A conversation on the terminal. Each model keeps a history of its own."""

import contextlib
import itertools
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from burnish.config.target import Sampled
from burnish.data import Row
from burnish.data.messages import Message
from burnish.data.prompt_template import PromptTemplate
from burnish.display.text import inert
from burnish.errors import InputError
from burnish.inference.sampler import Sampler, opened
from burnish.rollout import Request

log = logging.getLogger("burnish")

UNFINISHED_CHARACTER = "\ufffd"


@dataclass
class Speaker:
    label: str
    sampler: Sampler
    history: list[Message] = field(default_factory=list)

    def answer(self, text: str, turn: int) -> None:
        sampler, renderer, shown = self.sampler, self.sampler.renderer, ""
        messages: list[Message] = [*self.history, {"role": "user", "content": text}]
        prompt = renderer.prompt_as_ids(
            messages if renderer.text_is_chat else text, Row(0, "This message", {})
        )
        if len(prompt) >= sampler.context:
            raise InputError(f"The chat has outgrown the model's {sampler.context} tokens. Type /new.")

        def show(so_far: str) -> None:
            nonlocal shown
            print(inert(so_far[len(shown) :]), end="", flush=True)
            shown = max(shown, so_far, key=len)

        # A character can take several tokens, and reads as a replacement mark until its last.
        request = Request(prompt, 1, (turn,), lambda so_far: show(so_far.rstrip(UNFINISHED_CHARACTER)))
        print(self.label, end="", flush=True)
        try:
            ((answer,),) = sampler.engine.generate(
                [request], sampler.sampling(sampler.settings.eval_temperature)
            )
            show(answer.text)
            print(" [cut off by --max-new-tokens]" * answer.truncated)
        except KeyboardInterrupt:
            print(" [stopped]")
        self.history = [*messages, {"role": "assistant", "content": shown}]


def converse(models: dict[str, Sampled], prompt_template: str | None = None) -> None:
    """Each line goes into the template, if that has one field."""
    template = PromptTemplate(prompt_template) if prompt_template else None
    if template and not template.has_one_field:
        log.info("The run's prompts had this form, so type yours in it: %s", prompt_template)
        template = None
    with contextlib.ExitStack() as stack:
        samplers = {name: stack.enter_context(opened(settings))[0] for name, settings in models.items()}
        speakers = [Speaker(f"{name + '>':<7}", sampler) for name, sampler in samplers.items()]
        for turn, line in zip(itertools.count(), _lines()):
            for speaker in speakers:
                if line == "/new":
                    speaker.history = []
                    continue
                try:
                    speaker.answer(template.fill({template.columns[0]: line}) if template else line, turn)
                except InputError as error:
                    log.warning("%s", error)


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        log.info("Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("\nyou>   " * is_typed).strip():
                yield line
    print(end="\n" * is_typed)
