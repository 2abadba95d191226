"""Which tokens of a conversation or a text are trained, and after which context."""

from itertools import compress

import pytest
from hypothesis import given, strategies as st
from tiny import CHATML, END, START, tiny_tokenizer
from tokenizers.processors import TemplateProcessing

from burnish.data import Renderer, Row
from burnish.data.chat.targets import exchange_ids, mark_reply, mark_text, mark_turns, shared_length

# As SmolLM2's: no generation marks, and a system message of its own where a chat has none.
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n{% endif %}" + CHATML
# As Qwen3's: a turn loses its reasoning once another follows it.
REWRITING = CHATML.replace(
    "{{ message.content }}", "{{ message.content if loop.last else message.content.split('</think>')[-1] }}"
)
UNENDED = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
RENDERERS = {
    name: Renderer(tiny_tokenizer(template))
    for name, template in {"chatml": CHATML, "default system": DEFAULT_SYSTEM, "rewriting": REWRITING}.items()
}
ROW = Row(0, "row 1", {})
CHATML_RENDERER = RENDERERS["chatml"]
TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "é", "assistant", "hm</think>"]), max_size=4).map("".join)
TURNS = st.lists(st.tuples(st.sampled_from(["user", "assistant", "assistant", "tool"]), TEXTS), max_size=6)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def trained(renderer, sequences):
    return [renderer.tokenizer.decode(list(compress(each.ids, each.trainable))) for each in sequences]


def with_special_tokens(single, template=None):
    tokenizer = tiny_tokenizer(template)
    tokenizer.bos_token = "<|start|>"
    specials = [("<|start|>", START), ("<|end|>", END)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=single, special_tokens=specials)
    return Renderer(tokenizer)


@given(st.sampled_from(sorted(RENDERERS)), TURNS)
def test_each_assistant_turn_is_trained_once_after_the_context_it_has_at_inference(name, turns):
    renderer = RENDERERS[name]
    messages = chat("Hi") + [{"role": role, "content": text} for role, text in turns]
    expected = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            options = {"add_generation_prompt": True, "return_dict": False}
            context = renderer.tokenizer.apply_chat_template(messages[:index], **options)
            written = [*renderer.tokenizer.encode(message["content"]), END]
            expected += [context + written[: place + 1] for place in range(len(written))]
    sequences = mark_turns(renderer, messages, ROW)
    actual = [each.ids[: place + 1] for each in sequences for place, on in enumerate(each.trainable) if on]
    assert actual == expected
    assert name == "rewriting" or len(sequences) <= 1


def test_a_chat_is_split_only_where_the_template_rewrites_it():
    renderer = RENDERERS["rewriting"]
    sequences = mark_turns(renderer, chat("1", "one", "2", "hm</think>two", "3", "so</think>three"), ROW)
    assert trained(renderer, sequences) == ["one<|end|>hm</think>two<|end|>", "so</think>three<|end|>"]
    assert "hm" not in renderer.decode(sequences[1].ids)


def test_a_turn_that_the_template_does_not_end_gets_an_end_token():
    renderer = Renderer(tiny_tokenizer(UNENDED))
    assert trained(renderer, mark_turns(renderer, chat("1", "one", "2", "two"), ROW)) == [
        "one\n<|end|>",
        "two\n<|end|>",
    ]


def test_a_chat_has_the_templates_ids_with_one_start_token():
    renderer = with_special_tokens("<|start|> $A", CHATML)
    (marked,) = mark_turns(renderer, chat("Hi", "Yes"), ROW)
    whole = renderer.tokenizer.apply_chat_template(chat("Hi", "Yes"), return_dict=False)
    assert marked.ids == whole[:-1] and marked.ids[:2] != [START, START]
    assert exchange_ids(renderer, "Hi", "Yes", ROW) == whole


@pytest.mark.parametrize("single", ["$A", "<|start|> $A", "<|start|> $A <|end|>"])
@pytest.mark.parametrize("ending", ["", "<|end|>", "<|end|>\n"])
def test_plain_text_gets_one_end_token(single, ending):
    renderer = with_special_tokens(single)
    marked = mark_text(renderer, "Q: ", f"yes{ending}", ROW)
    assert mark_reply(renderer, "Q: ", f"yes{ending}", ROW) == [marked]
    assert renderer.tokenizer.decode(marked.ids) == "<|start|>" * (single != "$A") + "Q: yes<|end|>"
    assert trained(renderer, [marked]) == ["yes<|end|>"]


def test_a_whole_text_is_tokenised_whole_but_a_prompt_keeps_its_own_tokens():
    tokenizer = tiny_tokenizer(None)
    tokenizer.add_tokens([": y"])
    renderer = Renderer(tokenizer)
    marked = mark_text(renderer, "Q: ", "yes", ROW)
    assert marked.ids == [*tokenizer.encode("Q: yes"), END] and trained(renderer, [marked]) == [
        ": yes<|end|>"
    ]
    (marked,) = mark_reply(renderer, "Q: ", "yes", ROW)
    assert marked.ids == [*tokenizer.encode("Q: "), *tokenizer.encode("yes"), END]
    assert trained(renderer, [marked]) == ["yes<|end|>"]


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("Hi", "Yes", "Yes<|end|>"),
        (chat("Hi", "Old", "More"), "Yes", "Yes<|end|>"),
        (chat("Hi", "Well, "), "yes", "yes<|end|>"),
        (chat("Hi"), chat("Hi", "Yes"), "Yes<|end|>"),
        ("More", chat("Hi", "Old", "More", "Yes"), "Yes<|end|>"),
        (chat("Hi"), chat("Hi", "One", "More", "Two")[1:], "One<|end|>Two<|end|>"),
    ],
    ids=["text", "earlier turn", "begun turn", "repeated prompt", "whole chat as reply", "two turns"],
)
def test_only_the_reply_is_trained(prompt, reply, expected):
    sequences = mark_reply(CHATML_RENDERER, prompt, reply, ROW)
    assert trained(CHATML_RENDERER, sequences) == [expected]
    assert CHATML_RENDERER.decode(sequences[0].ids).count("Hi") == 1


@given(st.lists(st.lists(st.integers(0, 1), max_size=5), min_size=1, max_size=4))
def test_shared_length_is_that_of_the_longest_common_prefix(sequences):
    common = [n for n in range(min(map(len, sequences)) + 1) if len({tuple(s[:n]) for s in sequences}) == 1]
    assert shared_length(*sequences) == max(common)
