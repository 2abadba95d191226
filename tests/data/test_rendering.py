import pytest
from tiny import CHATML, END, PAD, START, tiny_tokenizer
from tokenizers import processors

from burnish.data import Renderer, Row
from burnish.errors import InputError

USER = {"role": "user", "content": "Hi"}
ASKED = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"


def ids(renderer, prompt="Hi"):
    return renderer.prompt_ids(Row(0, "a.jsonl line 7", {"prompt": prompt}))


def shown(renderer, prompt="Hi"):
    return renderer.tokenizer.decode(ids(renderer, prompt))


def test_text_becomes_a_user_message_unless_raw():
    assert shown(Renderer(tiny_tokenizer())) == shown(Renderer(tiny_tokenizer()), [USER]) == ASKED
    assert (
        shown(Renderer(tiny_tokenizer(), raw_prompts=True)) == shown(Renderer(tiny_tokenizer(None))) == "Hi"
    )


def test_the_start_token_comes_once():
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    raw = Renderer(tokenizer, raw_prompts=True)
    assert shown(Renderer(tokenizer)) == ASKED
    assert shown(raw) == shown(raw, "<|start|>Hi") == "<|start|>Hi"


def test_a_rows_own_system_message_wins():
    renderer = Renderer(tiny_tokenizer(), system_prompt="Ours")
    assert shown(renderer) == "<|start|>system\nOurs<|end|>\n" + ASKED
    own = [{"role": "system", "content": "Own"}, USER]
    assert shown(renderer, own) == "<|start|>system\nOwn<|end|>\n" + ASKED


def test_a_final_assistant_message_is_continued():
    assert shown(Renderer(tiny_tokenizer()), [USER, {"role": "assistant", "content": "So"}]) == ASKED + "So"


def test_template_file_and_arguments(tmp_path):
    template = CHATML + "{% if not think %}!{% endif %}"
    (tmp_path / "t.jinja").write_text(template, encoding="utf-8-sig")
    for think, expected in ((True, ASKED), (False, ASKED + "!")):
        renderer = Renderer(
            tiny_tokenizer(None), chat_template=str(tmp_path / "t.jinja"), template_args={"think": think}
        )
        assert (shown(renderer), renderer.tokenizer.chat_template) == (expected, template)


def test_end_ids_include_the_templates_own():
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|pad|>"
    assert Renderer(tokenizer).end_ids == {PAD, END}
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}.<|start|>{% endfor %}"
    assert Renderer(tokenizer).end_ids == {PAD}


def test_decode_keeps_spaces_and_drops_special_tokens():
    renderer = Renderer(tiny_tokenizer())
    assert renderer.decode([*renderer.tokenizer.encode(" it 's so ."), END]) == " it 's so ."


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        (None, {"system_prompt": "a"}, "--system-prompt has no effect"),
        (None, {"template_args": {"a": 1}}, "--template-arg has no effect"),
        (None, {}, "line 7: the prompt is a list of messages"),
        (CHATML, {"system_prompt": "a", "raw_prompts": True}, "--raw-prompts"),
        (CHATML, {"template_args": {"assistant": 1}}, "never mentions 'assistant'"),
        (CHATML, {"template_args": {"add_generation_prompt": False}}, "cannot be set"),
        (CHATML, {"chat_template": "absent.jinja"}, "does not exist"),
        ("{{ messages[-1].content }}", {"system_prompt": "a"}, "leaves system messages out"),
        (CHATML.replace("<|end|>", "<|eot_id|>"), {}, "tokenizer has no such token"),
        ("a\n{% for %}", {}, "syntax error on line 2"),
        ("{{ raise_exception('No users') }}", {}, "line 7.*No users"),
    ],
)
def test_settings_that_cannot_take_effect(template, settings, message):
    with pytest.raises(InputError, match=message):
        ids(Renderer(tiny_tokenizer(template), **settings), [USER])
