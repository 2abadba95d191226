"""From answers and conversations to token ids, with a mark on each token that the assistant wrote."""

from dataclasses import dataclass

from burnish.data.messages import Message, Prompt
from burnish.data.rendering import Renderer


@dataclass
class Marked:
    ids: list[int]
    trainable: list[bool]


def shared_length(*sequences: list[int]) -> int:
    """Of the prefix that all the sequences have."""
    first, last = min(sequences), max(sequences)
    return next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def mark_text(renderer: Renderer, prompt: str, target: str) -> Marked:
    """Tokenised as one text, which gets one end token."""
    ids = _through_end_token(renderer, renderer.text_ids(prompt + target), 0)
    start = max(1, shared_length(renderer.text_ids(prompt), ids[:-1]))
    return Marked(ids, [place >= start for place in range(len(ids))])


def mark_turns(renderer: Renderer, messages: list[Message], first: int, where: str) -> list[Marked]:
    """The assistant's turns from message `first` on, each after the context that it has at inference.

    That is one sequence, unless the template rewrites a turn once another follows it.
    """
    sequences: list[Marked] = []
    for index in range(max(first, 1), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        ids = renderer.chat_ids(messages[: index + 1], where)
        start = shared_length(renderer.chat_ids(messages[:index], where, opening=True), ids)
        ids = _through_end_token(renderer, ids, start)
        earlier: list[bool] = []
        if sequences and ids[:start][: len(sequences[-1].ids)] == sequences[-1].ids:
            earlier = sequences.pop().trainable
        sequences.append(Marked(ids, earlier + [place >= start for place in range(len(earlier), len(ids))]))
    return sequences


def mark_reply(renderer: Renderer, prompt: Prompt, reply: Prompt, where: str) -> list[Marked]:
    exchange = join(renderer, prompt, reply)
    if isinstance(exchange, str):
        assert isinstance(prompt, str) and isinstance(reply, str)
        return [mark_text(renderer, prompt, reply)]
    messages, first = exchange
    sequences = mark_turns(renderer, messages, first, where)
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant" and sequences:
        # The prompt began the assistant's turn, and that beginning is context.
        given = shared_length(renderer.prompt_as_ids(prompt, where), sequences[0].ids)
        sequences[0].trainable[:given] = [False] * given
    return sequences


def exchange_ids(renderer: Renderer, prompt: Prompt, reply: Prompt, where: str) -> list[int]:
    """All of an exchange, as a reward model is shown it."""
    exchange = join(renderer, prompt, reply)
    return renderer.text_ids(exchange) if isinstance(exchange, str) else renderer.chat_ids(exchange[0], where)


def join(renderer: Renderer, prompt: Prompt, reply: Prompt) -> str | tuple[list[Message], int]:
    """Plain text, or the messages and the index of the reply's first."""
    if isinstance(prompt, str) and isinstance(reply, str) and not renderer.text_is_chat:
        return prompt + reply
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    answered = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    if answered[: len(asked)] == asked:
        return answered, len(asked)
    if isinstance(prompt, str) and answered[0]["role"] in ("system", "user"):
        # Many data sets keep the whole conversation in the reply, and a copy of its question beside it.
        return answered, len(answered) - 1
    if asked[-1]["role"] == answered[0]["role"] == "assistant":
        continued = answered[0] | {"content": asked[-1]["content"] + answered[0]["content"]}
        return [*asked[:-1], continued, *answered[1:]], len(asked) - 1
    return [*asked, *answered], len(asked)


def _through_end_token(renderer: Renderer, ids: list[int], start: int) -> list[int]:
    """Cut what the template puts after a turn's end token, which the model never writes."""
    end = None
    for place in reversed(range(start, len(ids))):
        if ids[place] in renderer.end_ids:
            end = place + 1
        elif str(renderer.tokenizer.decode(ids[place : place + 1])).strip():
            break
    if end is None and renderer.tokenizer.eos_token_id is not None:
        return [*ids, renderer.tokenizer.eos_token_id]
    return ids[:end]
