"""A conversation with one model."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from burnish.config.target import Sampled, Target
from burnish.data import Row
from burnish.data.messages import Message
from burnish.errors import InputError
from burnish.groups import Completion
from burnish.inference.loading import as_trained, loaded, runtime_for
from burnish.rollout import Request
from burnish.runtime.runtime import Runtime
from burnish.runtime.sampling import Sampler

UNFINISHED_CHARACTER = "\ufffd"


@dataclass
class Chat:
    runtime: Runtime[Sampled]
    history: list[Message] = field(default_factory=list)

    def answer(self, text: str, turn: int, show: Callable[[str], None]) -> Completion:
        """`show` is given each new piece. An answer that is interrupted stays in the history as shown."""
        settings, renderer, context = self.runtime.settings, self.runtime.renderer, self.runtime.context
        messages: list[Message] = [*self.history, {"role": "user", "content": text}]
        prompt = renderer.prompt_as_ids(
            messages if renderer.text_is_chat else text, Row(0, "This message", {})
        )
        if len(prompt) >= context:
            raise InputError(f"The chat has outgrown the model's {context} tokens. Type /new.")
        reply = {"role": "assistant", "content": ""}
        self.history = [*messages, reply]

        def extend(so_far: str) -> None:
            show(so_far[len(reply["content"]) :])
            reply["content"] = max(reply["content"], so_far, key=len)

        show("")
        # A character can take several tokens, and reads as a replacement mark until its last.
        request = Request(prompt, 1, (turn,), lambda so_far: extend(so_far.rstrip(UNFINISHED_CHARACTER)))
        sampling = Sampler(self.runtime).sampling(settings.eval_temperature)
        ((answer,),) = self.runtime.engine.generate([request], sampling)
        extend(answer.text)
        return answer


@contextlib.contextmanager
def chats_with(target: Target, settings: Sampled, vs_base: bool) -> Iterator[dict[str, Chat]]:
    """One with the `model`, after one with its `base` if that is asked for."""
    models = {"base": target.for_base(settings), "model": settings} if vs_base else {"model": settings}
    with as_trained(target, vs_base), contextlib.ExitStack() as stack:
        chats = {name: Chat(runtime_for(each)) for name, each in models.items()}
        for chat in chats.values():
            stack.enter_context(loaded(chat.runtime))
        yield chats
