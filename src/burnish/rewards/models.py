"""Rewards that a model gives: a classifier's probability for a label, and a reward model's output."""

import logging
from typing import Any

from burnish.data.chat.reasoning import after_reasoning
from burnish.errors import InputError
from burnish.model import family, hub
from burnish.model.classifier import Network
from burnish.model.device import tensor_dtype

logger = logging.getLogger("burnish")

Messages = list[dict[str, Any]]


class _ModelReward:
    """A model's config and tokenizer at once, and its weights between `start` and `close`."""

    def __init__(self, name: str, *, trust_remote_code: bool) -> None:
        self.name = name
        self._trust_remote_code = trust_remote_code
        self._config: Any = hub.load_config(name, trust_remote_code=trust_remote_code)
        _check_has_head(name, self._config)
        self._tokenizer: Any = hub.load_tokenizer(name, trust_remote_code=trust_remote_code)
        self._network: Network | None = None
        self._warned_of_length = False

    def start(self, device: str, dtype: str) -> None:
        if self._network is None:
            self._network = Network(self.name, self._tokenizer, trust_remote_code=self._trust_remote_code)
            self._network.move(device, tensor_dtype(dtype))

    def close(self) -> None:
        self._network = None

    @property
    def _started(self) -> Network:
        if self._network is None:
            raise RuntimeError(f"The reward model {self.name} was used before Rewards.start().")
        return self._network

    def _encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        positions = family.context_of(self._config) - self._started.reserved_positions
        # Tokenizers with no limit state an astronomical one.
        limit = min(int(self._tokenizer.model_max_length), positions)
        ids = self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        if len(ids) > limit:
            if not self._warned_of_length:
                self._warned_of_length = True
                logger.warning("The reward model %s reads %d tokens; longer texts are cut.", self.name, limit)
            cut = self._tokenizer(
                text, add_special_tokens=add_special_tokens, truncation=True, max_length=limit
            )
            ids = cut["input_ids"]
        # An empty completion deserves a score too, and a model needs one token to give it.
        return ids or [self._tokenizer.eos_token_id or 0]


class Classifier(_ModelReward):
    """The probability of one label, for the completion alone."""

    def __init__(self, name: str, label: str, *, trust_remote_code: bool) -> None:
        super().__init__(name, trust_remote_code=trust_remote_code)
        if self._config.problem_type == "regression":
            raise InputError(f"{name} gives scores, not probabilities of labels. Use model:{name}.")
        self._output = _find_label(name, label, self._config.id2label)
        self._tokenizer.truncation_side = "right"

    def __call__(self, completions: list[str | Messages], starts_in_reasoning: list[bool]) -> list[float]:
        logits = self._started.logits(
            list(map(self._encode, map(_text_of, completions, starts_in_reasoning)))
        )
        independent = self._config.problem_type == "multi_label_classification" or logits.shape[1] == 1
        probabilities = logits.sigmoid() if independent else logits.softmax(dim=1)
        return probabilities[:, self._output].tolist()


class RewardModel(_ModelReward):
    """A model's single output, for the prompt and the completion."""

    def __init__(self, name: str, *, trust_remote_code: bool) -> None:
        super().__init__(name, trust_remote_code=trust_remote_code)
        if self._config.num_labels != 1:
            raise InputError(
                f"{name} has {self._config.num_labels} outputs, but model:MODEL needs one. Use "
                f"classifier:{name}:LABEL with one of: {', '.join(map(str, self._config.id2label.values()))}."
            )
        # Cutting the end would give all completions of a long prompt the same score.
        self._tokenizer.truncation_side = "left"

    def __call__(
        self,
        prompts: list[str | Messages],
        completions: list[str | Messages],
        starts_in_reasoning: list[bool],
        system: list[Any] | None = None,
    ) -> list[float]:
        asked = map(_with_system, prompts, system or [None] * len(prompts))
        sequences = list(map(self._encode_exchange, asked, map(_text_of, completions, starts_in_reasoning)))
        return self._started.logits(sequences)[:, 0].tolist()

    def _encode_exchange(self, prompt: str | Messages, completion: str) -> list[int]:
        if self._tokenizer.chat_template:
            text = self._tokenizer.apply_chat_template(_conversation(prompt, completion), tokenize=False)
            return self._encode(text, add_special_tokens=False)
        if isinstance(prompt, str):
            return self._encode(prompt + completion)
        return self._encode("\n\n".join(turn["content"] for turn in _conversation(prompt, completion)))


def _text_of(completion: str | Messages, starts_in_reasoning: bool) -> str:
    """Without its reasoning."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    answer = after_reasoning(text, starts_in_reasoning)
    return text if answer == text else answer.strip()


def _with_system(prompt: str | Messages, system: Any) -> str | Messages:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not system or any(turn["role"] == "system" for turn in turns):
        return prompt
    return [{"role": "system", "content": str(system)}, *turns]


def _conversation(prompt: str | Messages, completion: str) -> Messages:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if turns[-1]["role"] == "assistant":  # The completion continues a reply that the prompt began.
        return [*turns[:-1], {**turns[-1], "content": turns[-1]["content"] + completion}]
    return [*turns, {"role": "assistant", "content": completion}]


def _check_has_head(name: str, config: Any) -> None:
    """The weights have the last word, when they load; most mistakes show in the config already."""
    architectures = config.architectures or []
    has_own_code = "AutoModelForSequenceClassification" in (getattr(config, "auto_map", None) or {})
    if architectures and not has_own_code and not any("SequenceClassif" in each for each in architectures):
        raise InputError(
            f"{name} is a {architectures[0]}, which has no trained head to score a text with. "
            "Give a sequence classifier or a reward model."
        )


def _find_label(name: str, label: str, labels: dict[int, Any]) -> int:
    matches = [index for index, each in labels.items() if str(each) == label]
    matches = matches or [index for index, each in labels.items() if str(each).lower() == label.lower()]
    if len(matches) == 1:
        return int(matches[0])
    problem = f"{name} has no label '{label}'." if label else f"Name the label of {name} to reward."
    choices = ", ".join(map(str, labels.values()))
    raise InputError(f"{problem} Write classifier:{name}:LABEL with one of: {choices}.")
