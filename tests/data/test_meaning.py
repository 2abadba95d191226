"""What is trained is what the row says, and a column means the same in every layout and method."""

import pytest
from jobs import read_rows, write_rows
from tiny import CHATML, tiny_tokenizer

import burnish
from burnish.data import PAIRS, PROMPTS, TARGETS, Renderer, Row, open_table
from burnish.errors import InputError
from burnish.methods.dpo import DPOMethod
from burnish.methods.grpo import GRPOMethod
from burnish.methods.reward_model import RewardModelMethod
from burnish.methods.sft import SFTMethod
from burnish.runtime.inputs import UnusableRow
from burnish.runtime.runtime import Runtime

METHODS = {
    "sft": (burnish.SFT, SFTMethod, {}),
    "dpo": (burnish.DPO, DPOMethod, {}),
    "reward-model": (burnish.RewardModel, RewardModelMethod, {}),
    "grpo": (burnish.GRPO, GRPOMethod, {"reward": "regex:a"}),
}
EXTRAS = (
    "{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}{% if loud %}!{% endif %}"
    + CHATML.replace(
        "{{ message.content }}",
        "{{ message.content }}{% for call in message.tool_calls or [] %}"
        "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}",
    )
)
ASKED = "<|start|>user\nQ<|end|>\n<|start|>assistant\n"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def encoded(name, row, template=CHATML, **settings):
    """Each sequence as the text before its first trained token, and the trained text."""
    kind, method_class, more = METHODS[name]
    given = kind(model="M", data=[row], out="out", **more | settings)
    renderer = Renderer(tiny_tokenizer(template), system_prompt=given.system_prompt)
    method = method_class(Runtime(given, renderer, 512))
    (row,) = open_table([row], method.shape, renames=given.column, prompt_template=given.prompt_template)
    group, decode = method.encode(row), renderer.tokenizer.decode
    return [
        (decode(group.prompt + each.ids[: each.scored[0]]), decode([each.ids[n] for n in each.scored]))
        for each in group.completions
    ] or [(decode(group.prompt), "")]


LAYOUTS = [
    ("sft", {"prompt": "Q", "completion": "A"}),
    ("sft", {"messages": [say("user", "Q"), say("assistant", "A")]}),
    ("sft", {"messages": [say("user", "Q")], "completion": "A"}),
    ("sft", {"instruction": "Q", "output": "A"}),
    ("dpo", {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    ("dpo", {"messages": [say("user", "Q")], "chosen": "A", "rejected": "B"}),
    ("dpo", {side: [say("user", "Q"), say("assistant", side)] for side in ("chosen", "rejected")}),
    ("reward-model", {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    ("grpo", {"prompt": "Q"}),
    ("grpo", {"messages": [say("user", "Q"), say("assistant", "A")]}),
]


@pytest.mark.parametrize(("method", "row"), LAYOUTS)
def test_system_tools_and_template_variables_reach_the_prompt_in_every_layout(method, row):
    row = row | {"System": "S", "tools": '[{"name": "f"}]', "chat_template_kwargs": {"loud": True}}
    assert encoded(method, row, EXTRAS)[0][0] == f"[f]!<|start|>system\nS<|end|>\n{ASKED}"


@pytest.mark.parametrize(("method", "row"), LAYOUTS)
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"tools": [{"name": "f"}]}, "leaves out the tool 'f'"),
        ({"tools": ["hammer"]}, "--column other=tools"),
        ({"chat_template_kwargs": {"loud": True}}, "never mentions 'loud'"),
    ],
)
def test_a_column_that_cannot_take_effect_is_refused(method, row, column, message):
    with pytest.raises(InputError, match=message):
        encoded(method, row | column)


@pytest.mark.parametrize("column", [{"system": "S"}, {"tools": [{"name": "f"}]}])
def test_text_that_gets_no_template_cannot_take_its_columns(column):
    with pytest.raises(InputError, match="has no effect"):
        encoded("sft", {"text": "Once upon"} | column)


def test_a_named_completion_is_never_passed_over_for_a_text_column():
    row = {"text": "Q", "category": "A"}
    with pytest.raises(InputError, match="--column prompt=text"):
        encoded("sft", row, column={"completion": "category"})
    with pytest.raises(InputError, match="--column prompt=text"):
        encoded("sft", {"text": "Q", "completion": "A"})
    both = {"prompt": "text", "completion": "category"}
    assert encoded("sft", row, column=both) == [(ASKED, "A<|end|>")]
    chat = {"messages": [say("user", "Old"), say("assistant", "Older")]}
    assert encoded("sft", row | chat, column=both) == [(ASKED, "A<|end|>")]


@pytest.mark.parametrize("column", ["answer", "chosen"])
def test_a_named_column_that_the_method_never_reads_is_refused(column, tiny_model, tmp_path):
    rows = [{"text": "Q", "category": "A"}]
    with pytest.raises(InputError, match=f"--column {column}=category has no effect"):
        burnish.train(burnish.SFT(model=tiny_model, data=rows, column={column: "category"}, out=tmp_path))


def test_a_whole_chat_as_the_prompt_does_not_give_its_answer_away():
    row = {"messages": [say("user", "Q"), say("assistant", "A")]}
    assert encoded("grpo", row, column={"prompt": "messages"}) == [(ASKED, "")]


@pytest.mark.parametrize("key", ["weight", "loss", "train", "step_loss_mask"])
def test_a_masked_turn_is_only_context(key):
    chat = [say("user", "Q"), say("assistant", "No", **{key: False}), say("user", "Q"), say("assistant", "A")]
    assert encoded("sft", {"messages": chat}) == [(f"{ASKED}No<|end|>\n{ASKED}", "A<|end|>")]
    with pytest.raises(InputError, match=key):
        encoded("sft", {"messages": [say("user", "Q"), say("assistant", "A", **{key: 0.5})]})


@pytest.mark.parametrize(
    "call",
    [
        {"tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
        {"tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
        {"tool_calls": [{"name": "f", "arguments": {"a": 1}}]},
        {"function_call": {"name": "f", "arguments": '{"a": 1}'}},
    ],
)
def test_a_tool_call_is_the_same_in_every_spelling(call):
    row = {"messages": [say("user", "Q"), say("assistant", None, **call)]}
    assert encoded("sft", row, EXTRAS) == [(ASKED, 'f{"a": 1}<|end|>')]
    with pytest.raises(InputError, match="leaves out the call to 'f' in message 2"):
        encoded("sft", row)


def test_a_role_that_the_template_skips_is_translated_or_refused():
    picky = CHATML.replace("in messages", "in messages if message.role in ['system', 'user', 'assistant']")
    row = {"messages": [say("developer", "S"), say("human", "Q"), say("gpt", "A")]}
    assert encoded("sft", row, picky) == [(f"<|start|>system\nS<|end|>\n{ASKED}", "A<|end|>")]
    with pytest.raises(InputError, match="leaves out message 1, from 'narrator'"):
        encoded("grpo", {"prompt": [say("narrator", "N"), say("user", "Q")]}, picky)


def test_a_system_message_that_only_the_prompt_of_inference_has_is_kept():
    template = (
        "{% for m in messages if m.role != 'system' %}{% if loop.last and m.role == 'user' %}"
        "{{ messages[0].content }}:{% endif %}{{ m.content }}<|end|>{% endfor %}"
    )
    row = {"messages": [say("system", "S"), say("user", "Q"), say("assistant", "A")]}
    assert encoded("sft", row, template) == [("S:Q<|end|>", "A<|end|>")]


@pytest.mark.parametrize("prompt", ["Q", [say("user", "Q")], [say("system", "S"), say("user", "R")]])
def test_a_pair_of_whole_chats_scores_only_where_they_differ(prompt):
    history = [say("system", "S"), say("user", "Q"), say("assistant", "Old"), say("user", "R")]
    sides = {side: [*history, say("assistant", side)] for side in ("chosen", "rejected")}
    assert encoded("dpo", sides | {"prompt": prompt}) == encoded("dpo", sides)
    assert [trained for _, trained in encoded("dpo", sides)] == ["chosen<|end|>", "rejected<|end|>"]
    with pytest.raises(InputError, match="the prompt is no part of it"):
        encoded("dpo", sides | {"prompt": "Something else"})


def test_sides_that_ask_different_questions_are_no_pair():
    sides = {
        side: [say("system", "S"), say("user", side), say("assistant", "A")]
        for side in ("chosen", "rejected")
    }
    with pytest.raises(UnusableRow, match="differ before the assistant's turn"):
        encoded("dpo", sides)


def test_templated_text_is_taken_as_it_is():
    assert encoded("grpo", {"prompt": ASKED + "So"}) == [(ASKED + "So", "")]
    assert encoded("sft", {"prompt": ASKED, "completion": [say("assistant", "A")]}) == [(ASKED, "A<|end|>")]
    assert "What is <|start|>?<|end|>" in encoded("grpo", {"prompt": "What is <|start|>?"})[0][0]
    with pytest.raises(InputError, match="--system-prompt has no effect"):
        encoded("grpo", {"prompt": ASKED}, system_prompt="Be brief.")
    with pytest.raises(InputError, match="templated already"):
        encoded("grpo", {"prompt": [say("user", ASKED)]})


@pytest.mark.parametrize("marks", [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_rewards_see_marks_of_reasoning_that_are_special_tokens(marks):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(marks), special_tokens=True)
    text = "{}Hm{}Oslo".format(*marks)
    assert Renderer(tokenizer).decode(tokenizer.encode(f"<|start|>{text}<|end|>")) == text


def test_a_prompt_that_opens_the_reasoning_is_known_to():
    opening = CHATML.replace("assistant{{ '\\n' }}", "assistant<think>{{ '\\n' }}")
    for template, expected in ((CHATML, False), (opening, True)):
        renderer, row = Renderer(tiny_tokenizer(template)), Row(0, "", {"prompt": "Why <think>"})
        assert renderer.starts_in_reasoning(renderer.prompt_ids(row), row) == expected


@pytest.mark.parametrize(
    ("shape", "rest"),
    [(PROMPTS, {}), (TARGETS, {"completion": "A"}), (PAIRS, {"chosen": "A", "rejected": "B"})],
)
def test_a_prompt_template_builds_the_prompt_for_every_method(shape, rest):
    rows = [{"Text": "Hi {you}", "n": 7, "options": ["a", "b"], "prompt": "Old", **rest}]
    (row,) = open_table(rows, shape, prompt_template="{{{text}}} {n} {options[1]} {prompt}")
    assert row.columns["prompt"] == "{Hi {you}} 7 b Old"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("No field", "same prompt"),
        ('{"a": 1} {text}', "write {{ and }}"),
        ("{txet}", "no column 'txet'"),
        ("{options}", "pick a text"),
        ("{options[2]}", r"has no \[2\]"),
        ("{blank}", "is empty"),
    ],
)
def test_a_prompt_template_that_cannot_work(template, message):
    with pytest.raises(InputError, match=message):
        open_table([{"text": "Hi", "options": ["a"], "blank": " "}], PROMPTS, prompt_template=template)


def test_a_prompt_template_is_applied_once_to_rows_that_a_run_has_copied(tiny_model, tmp_path):
    rows = [{"prompt": "Q", "completion": "A"}]
    settings = burnish.SFT(model=tiny_model, data=rows, prompt_template="Say {prompt}", steps=1, out=tmp_path)
    burnish.resume(burnish.train(settings), steps=2)
    assert [each["prompt"] for each in read_rows(tmp_path / "samples.jsonl")] == ["Say Q"] * 2


def test_a_rows_target_is_its_answer_unless_it_has_one(tmp_path):
    rows = [
        {"prompt": "Q", "completion": "A"},
        {"messages": [say("user", "Q"), say("assistant", "A")]},
        {
            side: [say("user", "Q"), say("assistant", text)]
            for side, text in (("chosen", "A"), ("rejected", "B"))
        },
        {"prompt": "Q", "completion": "B", "answer": "A"},
    ]
    for row in rows:
        (found,) = open_table(write_rows(tmp_path / "a.jsonl", [row]), PROMPTS, required={"answer": "it"})
        assert found.columns["answer"] == "A" and found.columns["prompt"] in ("Q", [say("user", "Q")])


def test_a_prompt_beside_a_longer_chat_is_answered_by_the_reply_to_it():
    chat = [
        say("user", "Q"),
        say("assistant", [{"type": "text", "text": "A"}]),
        say("user", "R"),
        say("gpt", "B"),
    ]
    (row,) = open_table([{"prompt": "Q", "messages": chat}], PROMPTS, required={"answer": "it"})
    assert row.columns["answer"] == "A"


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ({"output": "fixed"}, ("S", "Q", "New")),
        ({"system": "fixed"}, ("New", "Q", "Old")),
        ({"input": "fixed"}, ("S", "Q\n\nNew", "Old")),
        ({"other": "system"}, (None, "Q", "Old")),
    ],
)
def test_renamed_columns_hold_in_alpacas_layout(column, expected):
    system, asked, answer = expected
    row = {"instruction": "Q", "output": "Old", "system": "S", "fixed": "New"}
    opening = f"<|start|>system\n{system}<|end|>\n" if system else ""
    assert encoded("sft", row, column=column) == [(opening + ASKED.replace("Q", asked), f"{answer}<|end|>")]


def test_no_part_of_a_row_is_passed_over_for_another():
    chat = [say("system", ""), say("user", "Q"), say("assistant", "It is")]
    with pytest.raises(InputError, match="no part of its 'messages'"):
        encoded("sft", {"messages": chat, "completion": " 72"})
    with pytest.raises(InputError, match="Alpaca 'input'"):
        encoded("grpo", {"instruction": "Q", "input": "More"}, column={"prompt": "instruction"})
    assert encoded("sft", {"messages": chat, "system": "S"})[0][0] == f"<|start|>system\nS<|end|>\n{ASKED}"
    flags = {"prompt_template": "{messages[1][content]}", "column": {"completion": "label"}}
    assert encoded("sft", {"messages": chat, "label": "A"}, **flags) == [(ASKED, "A<|end|>")]


def test_older_layouts_of_tools():
    turns = [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
    ]
    row = {"conversations": turns, "functions": [{"name": "f", "parameters": {}}]}
    template = EXTRAS.replace("tool.name", "tool.function.name")
    assert encoded("sft", row, template) == [(f"[f]{ASKED}", "f{}<|end|>")]
    strict = CHATML.replace("{{ message.content }}", "{{ message.content if 'tool_calls' not in message }}")
    row = {"messages": [say("user", "Q"), say("assistant", "A", tool_calls=[])]}
    assert encoded("sft", row, strict) == [(ASKED, "A<|end|>")]
