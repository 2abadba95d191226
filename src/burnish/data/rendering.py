"""From a row's prompt to the ids that the model sees, and from ids back to text."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import jinja2

from burnish.data.messages import Message, Prompt
from burnish.data.table import Row
from burnish.data.textfile import open_text
from burnish.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = "burnish0probe0text"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_NO_TEMPLATE = "the tokenizer has no chat template. Give one with --chat-template FILE"


class Renderer:
    """Applies the rendering settings, and refuses those that could have no effect."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        system_prompt: str | None = None,
        template_args: Mapping[str, Any] = {},
        chat_template: str | None = None,
        raw_prompts: bool = False,
    ) -> None:
        if chat_template is not None:
            tokenizer.chat_template = _read_template(Path(chat_template).expanduser())
        self.tokenizer = tokenizer
        self._system_prompt = system_prompt
        self._template_args = dict(template_args)
        self._has_template = bool(tokenizer.chat_template)
        self.text_is_chat = self._has_template and not raw_prompts
        self._template_name = f"the chat template {chat_template or 'of the tokenizer'}"

        self._check_settings_apply()
        ends = {tokenizer.eos_token_id}
        if self._has_template:
            self._check_template_args()
            self._check_system_prompt_shows()
            ends.add(self._end_of_turn_id())
        self.end_ids: frozenset[int] = frozenset(token for token in ends if token is not None)

    def prompt_ids(self, row: Row) -> list[int]:
        return self.prompt_as_ids(row.columns["prompt"], row.where)

    def prompt_as_ids(self, prompt: Prompt, where: str) -> list[int]:
        if not isinstance(prompt, str):
            continued = prompt[-1]["role"] == "assistant"
            ids = self.chat_ids(prompt, where, opening=not continued, continued=continued)
        elif self.text_is_chat:
            ids = self.chat_ids([{"role": "user", "content": prompt}], where, opening=True)
        else:
            ids = self.text_ids(prompt)
        if not ids:
            raise InputError(f"{where}: the prompt comes to no tokens. Check it and the chat template.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text = self.tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return cast(str, text)

    def text_ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, verbose=False)
        # Text that was rendered beforehand already starts with the token that the tokenizer adds.
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            plain = self.tokenizer.encode(text, add_special_tokens=False)
            if ids[1 : len(plain) + 1] == plain:
                return ids[1:]
        return ids

    def chat_ids(
        self, messages: list[Message], where: str, *, opening: bool = False, continued: bool = False
    ) -> list[int]:
        """With `opening`, an assistant's turn is begun after them. With `continued`, the last stays open."""
        if not self._has_template:
            raise InputError(f"{where}: the prompt is a list of messages, but {_NO_TEMPLATE}, or use text.")
        if self._system_prompt is not None and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        try:
            return self._apply(messages, add_generation_prompt=opening, continue_final_message=continued)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(
                f"{where}: {self._template_name} fails on this prompt ({error}). "
                "Change the messages, or give another template with --chat-template FILE."
            ) from None

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(
            messages, return_dict=False, tokenizer_kwargs={"verbose": False}, **options, **self._template_args
        )

    def _probe(self, messages: list[Message]) -> str | None:
        """A made-up chat as text, or None if the template refuses it."""
        try:
            return self._apply(messages, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise self._syntax_error(error) from None
        except Exception:  # If real rows fail too, they are reported with their place.
            return None

    def _syntax_error(self, error: jinja2.TemplateSyntaxError) -> InputError:
        return InputError(
            f"There is a syntax error on line {error.lineno} of {self._template_name}: {error.message}"
        )

    def _check_settings_apply(self) -> None:
        given = {"--system-prompt": self._system_prompt is not None, "--template-arg": self._template_args}
        for flag in filter(given.get, given):
            if not self._has_template:
                raise InputError(f"{flag} has no effect, because {_NO_TEMPLATE}, or drop {flag}.")
            if not self.text_is_chat:
                raise InputError(f"{flag} needs the chat template, which --raw-prompts turns off. Drop one.")

    def _check_template_args(self) -> None:
        try:
            tokens = jinja2.Environment().lex(self.tokenizer.get_chat_template())
            mentioned = {text for _, kind, text in tokens if kind == "name"}
        except jinja2.TemplateSyntaxError as error:
            raise self._syntax_error(error) from None
        except ValueError:
            raise InputError(
                "The tokenizer has several chat templates and no default. Give one with --chat-template FILE."
            ) from None
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        reserved = {"messages", *parameters} - {"tools", "documents"}
        for key in self._template_args:
            if key in reserved:
                raise InputError(f"--template-arg {key} cannot be set, because rendering sets it. Drop it.")
            if key not in mentioned:
                raise InputError(
                    f"--template-arg {key} has no effect, because {self._template_name} never mentions "
                    f"{key!r}. Check its spelling, or drop it."
                )

    def _check_system_prompt_shows(self) -> None:
        if self._system_prompt is None:
            return
        text = self._probe([{"role": "system", "content": _MARK}, _QUESTION])
        if text is not None and _MARK not in text.lower():
            raise InputError(
                f"--system-prompt has no effect, because {self._template_name} leaves system messages out. "
                "Drop it, or give another template with --chat-template FILE."
            )

    def _end_of_turn_id(self) -> int | None:
        """The special token that follows an assistant's text, if the template puts one there."""
        text = self._probe([_QUESTION, {"role": "assistant", "content": _MARK}]) or ""
        closing = text.partition(_MARK)[2].lstrip()
        added = self.tokenizer.get_added_vocab()
        matches = [token for token in added if token.strip() and closing.startswith(token)]
        return added[max(matches, key=len)] if matches else None


def _read_template(path: Path) -> str:
    if "{{" in str(path) or "{%" in str(path):
        raise InputError("--chat-template takes a file's path, not the template. Save it to a file.")
    with open_text(path) as file:
        template = file.read()
    if not template.strip():
        raise InputError(f"The chat template {path} is empty. Put a Jinja template in it.")
    return template
