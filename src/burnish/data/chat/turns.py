"""An assistant's turn as text: the prompt that it has at inference, and what the model writes after that."""

import itertools
import re

from burnish.data.chat.reasoning import CLOSING, OPENING, in_think_marks, opens_reasoning, split_reasoning
from burnish.data.chat.template import ANOTHER_TEMPLATE, MARK, Template, Unrenderable, with_inline_reasoning
from burnish.data.messages import REASONING_KEYS, Message, reasoning_of

_PIECES = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)


def opening_for(template: Template, messages: list[Message]) -> str:
    """The messages, and the start of a new turn of the assistant's."""
    template.require_shown(messages, opening=True)
    return template.render(messages, opening=True)


def prompt_for(template: Template, messages: list[Message]) -> str:
    """If the last message is the assistant's, its turn stays open."""
    *earlier, last = messages
    if last["role"] != "assistant":
        return opening_for(template, messages)
    if last.get("tool_calls"):
        raise Unrenderable("the prompt ends in a tool call. Add the tool's result, or remove the call.")
    begun = with_inline_reasoning(last)
    if earlier and (not begun or in_think_marks(begun) != begun or OPENING in begun or CLOSING in begun):
        # A template would close the reasoning, or drop it.
        opened = opening_for(template, earlier)
        return opened + _without_second_opening(opened, begun)
    template.require_shown(messages)
    text, _, rest = template.render([*earlier, last | {"content": f"{begun}{MARK} "}]).rpartition(MARK)
    # A template that trims a turn has never shown the model a space at its end.
    return text if rest.startswith(" ") else text.rstrip()


def written_turn(template: Template, earlier: list[Message], turn: Message, prompt: str) -> str:
    """What follows `prompt`, which is that of `earlier`, when the model writes `turn`."""
    template.require_shown([*earlier, turn], first=len(earlier))
    reasoning = reasoning_of(turn) + split_reasoning(turn["content"]).reasoning
    parts = [reasoning_of(turn), *split_reasoning(turn["content"])]
    written, unmatched = _after_prompt(template, earlier, turn, prompt)
    if not _shows(written, parts) and not template.reasoning_key:
        # The template strips reasoning from every turn, so it lends only what it puts around the text.
        written, unmatched = _after_prompt(template, earlier, _with_content(turn, MARK), prompt)
        written = written.replace(MARK, with_inline_reasoning(turn))
    is_open = opens_reasoning(prompt)
    if reasoning.strip() and not is_open and (unmatched.strip() or _has_closed_reasoning(prompt)):
        raise Unrenderable(
            f"the answer has reasoning, which {template.name} turns off in the prompt. Turn it on, as with "
            "--template-arg enable_thinking=true, or remove it."
        )
    if not _shows(written, parts):
        raise Unrenderable(
            f"{template.name} leaves out or changes the text or reasoning of message {len(earlier) + 1}. "
            f"Remove that part, or {ANOTHER_TEMPLATE}."
        )
    written = _without_second_opening(prompt, written)
    if is_open and not reasoning.strip() and CLOSING not in in_think_marks(written):
        return CLOSING + written
    return written


def rest_of_turn(
    template: Template, earlier: list[Message], begun: Message, rest: Message, prompt: str
) -> str:
    """What follows `prompt`, which ends in the `begun` turn, when the model goes on with `rest`."""
    if reasoning_of(rest):
        raise Unrenderable(
            "the prompt begins the answer, so its reasoning comes too late. Remove one of them."
        )
    messages = [*earlier, _with_content(rest, MARK)]
    template.require_shown(messages, first=len(earlier))
    closing = template.render(messages).partition(MARK)[2]
    space = begun["content"][len(begun["content"].rstrip()) :]
    return f"{'' if prompt.endswith(space) else space}{rest['content']}{closing}"


def _after_prompt(template: Template, earlier: list[Message], turn: Message, prompt: str) -> tuple[str, str]:
    """The turn as the template prints it, and the end of the prompt that it does not print before that."""
    whole = template.render([*earlier, turn])
    if whole.startswith(prompt):
        return whole[len(prompt) :], ""
    # The template rewrites what came before, or opens the turn otherwise. So only the ends are compared.
    marked = [*earlier[:-1], earlier[-1] | {"content": f"{earlier[-1]['content']}{MARK}e"}]
    texts = template.render(marked, opening=True), template.render([*marked, turn])
    if not all(f"{MARK}e" in text for text in texts):
        raise Unrenderable(
            f"{template.name} hides where message {len(earlier) + 1} starts, so {ANOTHER_TEMPLATE}."
        )
    opening, answered = (text.rpartition(f"{MARK}e")[2] for text in texts)
    pairs = zip(_PIECES.findall(opening), _PIECES.findall(answered), strict=False)
    shared = sum(len(piece) for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    shared = len(opening) if answered.startswith(opening) else shared
    return answered[shared:], opening[shared:]


def _with_content(turn: Message, content: str) -> Message:
    return {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": content}


def _shows(written: str, parts: list[str]) -> bool:
    """Templates are free to change the spacing."""
    text = "".join(in_think_marks(written).split())
    return all("".join(in_think_marks(part).split()) in text for part in parts)


def _has_closed_reasoning(prompt: str) -> bool:
    """gpt-oss closes its reasoning with the very marks that start every turn, so those alone say nothing."""
    unspaced = "".join(in_think_marks(prompt).split())
    return prompt.rstrip().endswith(CLOSING) or unspaced.endswith(OPENING + CLOSING)


def _without_second_opening(prompt: str, written: str) -> str:
    if not (opens_reasoning(prompt) and written.lstrip().startswith(OPENING)):
        return written
    written = written.lstrip().removeprefix(OPENING)
    return written.removeprefix("\n") if prompt.endswith("\n") else written
