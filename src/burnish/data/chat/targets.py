"""From answers and conversations to token ids, with a mark on each token that the assistant wrote."""

from dataclasses import dataclass

from burnish.data.chat.rendering import Renderer
from burnish.data.chat.template import with_inline_reasoning
from burnish.data.chat.turns import opening_for, prompt_for, rest_of_turn, written_turn
from burnish.data.messages import Message, Prompt, is_trained
from burnish.data.table import Row
from burnish.errors import InputError


@dataclass
class Marked:
    ids: list[int]
    trainable: list[bool]


@dataclass(frozen=True)
class Exchange:
    """A prompt and its reply as one chat."""

    asked: list[Message]
    answered: list[Message]

    @property
    def is_begun(self) -> bool:
        """Whether the prompt has begun the reply's first turn."""
        return self.asked[-1]["role"] == self.answered[0]["role"] == "assistant"

    @property
    def messages(self) -> list[Message]:
        if not self.is_begun:
            return [*self.asked, *self.answered]
        content = with_inline_reasoning(self.asked[-1]) + self.answered[0]["content"]
        whole = self.answered[0] | {"content": content}
        return [*self.asked[:-1], whole, *self.answered[1:]]


def shared_length(*sequences: list[int]) -> int:
    """Of the prefix that all the sequences have."""
    first, last = min(sequences), max(sequences)
    start, block = 0, 128  # Whole blocks of a long prompt compare far faster.
    while start + block <= len(first) and first[start : start + block] == last[start : start + block]:
        start += block
    return next((n for n in range(start, len(first)) if first[n] != last[n]), len(first))


def mark_text(renderer: Renderer, opening: str, rest: str, row: Row) -> Marked:
    """One text, tokenised whole and trained from where `opening` ends. It gets one end token."""
    text = renderer.checked_text(opening + rest, row)
    ids = _through_end_token(renderer, renderer.text_ids(text), _end_of_text(renderer, text))
    start = max(1, shared_length(renderer.text_ids(opening), ids[:-1]))
    return Marked(ids, [place >= start for place in range(len(ids))])


def mark_turns(renderer: Renderer, messages: list[Message], row: Row) -> list[Marked]:
    """The assistant's turns, each after the context that it has at inference.

    That is one sequence, unless the template rewrites a turn once another follows it.
    """
    return _mark_exchange(renderer, messages[:1], messages[1:], row, is_begun=False)


def mark_reply(renderer: Renderer, prompt: Prompt, reply: Prompt, row: Row) -> list[Marked]:
    exchange = join(renderer, prompt, reply, row)
    if isinstance(exchange, Exchange):
        return _mark_exchange(renderer, exchange.asked, exchange.answered, row, exchange.is_begun)
    text, written = exchange
    context = renderer.prompt_as_ids(text, row)
    ids = _through_end_token(renderer, _ids_after(renderer, text, written), _end_of_text(renderer, text))
    return [Marked(context + ids, [False] * len(context) + [True] * len(ids))]


def exchange_ids(renderer: Renderer, prompt: Prompt, reply: Prompt, row: Row) -> list[int]:
    """All of an exchange, as a reward model is shown it."""
    exchange = join(renderer, prompt, reply, row)
    if not isinstance(exchange, Exchange):
        return renderer.text_ids(renderer.checked_text("".join(exchange), row))
    with renderer.reading(row) as template:
        messages = renderer.as_chat(exchange.messages, row)
        template.require_shown(messages)
        return renderer.chat_ids(template.render(messages))


def join(renderer: Renderer, prompt: Prompt, reply: Prompt, row: Row) -> Exchange | tuple[str, str]:
    """A chat, or two texts that get no template."""
    if isinstance(prompt, str) and renderer.is_plain(prompt):
        if isinstance(reply, str):
            return prompt, reply
        if renderer.is_templated(prompt):
            if len(reply) > 1 or reply[0]["role"] != "assistant" or reply[0].get("tool_calls"):
                raise InputError(f"{row.where}: the prompt is templated already, so give its reply as text.")
            return prompt, with_inline_reasoning(reply[0])
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    answered = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    goes_on = asked[-1]["role"] != "user" and not any(each in answered for each in asked)
    if answered[0]["role"] in ("assistant", "tool") or (answered[0]["role"] == "user" and goes_on):
        return Exchange(asked, answered)
    if len(answered) < 2:
        raise InputError(
            f"{row.where}: the reply is a message from {answered[0]['role']!r}. Give the assistant's."
        )
    size = len(asked) if answered[: len(asked)] == asked and len(asked) < len(answered) else len(answered) - 1
    return Exchange([*instructions_beside(asked, answered, row), *answered[:size]], answered[size:])


def instructions_beside(prompt: Prompt, chat: list[Message], row: Row) -> list[Message]:
    """Many data sets keep the whole chat in the reply, and a copy of some of it as the prompt.

    Returns the system messages that only the prompt has. All else of it must stand in the chat.
    """
    said = "".join("".join(each["content"].split()) for each in chat)
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    lacking = [each for each in asked if "".join(each["content"].split()) not in said]
    if any(each["role"] not in ("system", "developer") for each in lacking):
        raise InputError(
            f"{row.where}: the reply is a whole chat, and the prompt is no part of it. "
            "Make them agree, or leave the prompt out with --column other=prompt."
        )
    return lacking


def _mark_exchange(
    renderer: Renderer, asked: list[Message], answered: list[Message], row: Row, is_begun: bool
) -> list[Marked]:
    sequences: list[Marked] = []
    with renderer.reading(row) as template:
        whole = Exchange(asked, answered).messages if is_begun else [*asked, *answered]
        messages = renderer.as_chat(whole, row)
        for index in range(len(messages) - len(answered), len(messages)):
            turn, earlier = messages[index], messages[:index]
            if not is_trained(turn):
                continue
            if is_begun and index == len(messages) - len(answered):
                prompt = prompt_for(template, [*earlier, asked[-1]])
                written = rest_of_turn(template, earlier, asked[-1], answered[0], prompt)
            else:
                prompt = opening_for(template, earlier)
                written = written_turn(template, earlier, turn, prompt)
            context = renderer.chat_ids(prompt)
            ids = _ids_after(renderer, prompt, written.removesuffix(renderer.endings.trailer))
            end = renderer.endings.call if turn.get("tool_calls") else renderer.endings.answer
            ids = _through_end_token(renderer, ids, end)
            trained: list[bool] = []
            if sequences and context[: len(sequences[-1].ids)] == sequences[-1].ids:
                trained = sequences.pop().trainable
            untrained = [False] * (len(context) - len(trained))
            sequences.append(Marked(context + ids, trained + untrained + [True] * len(ids)))
    return sequences


def _ids_after(renderer: Renderer, prompt: str, written: str) -> list[int]:
    """The ids of `written`. The prompt keeps those that it has at inference, so no token spans the two."""
    alone, together = renderer.chat_ids(prompt), renderer.chat_ids(prompt + written)
    return together[len(alone) :] if together[: len(alone)] == alone else renderer.continued_ids(written)


def _end_of_text(renderer: Renderer, text: str) -> int | None:
    return renderer.endings.answer if renderer.is_templated(text) else None


def _through_end_token(renderer: Renderer, ids: list[int], end: int | None) -> list[int]:
    """Cut what follows the end token, which the model never writes. If there is none, add `end`."""
    length = None
    for place in reversed(range(len(ids))):
        if ids[place] in renderer.end_ids:
            length = place + 1
        elif str(renderer.tokenizer.decode(ids[place : place + 1])).strip():
            break
    end = renderer.tokenizer.eos_token_id if end is None else end
    return [*ids, end] if length is None and end is not None else ids[:length]
