"""ShareGPT and Alpaca rows, the prompts that rows share, and the copy kept with a run."""

import csv
import json

import pytest
from hypothesis import given, strategies as st

from burnish.data import PAIRS, PROMPTS, TARGETS, open_table, split_holdout
from burnish.data.exposure import Exposure
from burnish.errors import InputError


def unseen(train, held_out):
    return [row.index for row in Exposure().after(train, len(train), seed=0).unseen(held_out)]


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[place % 2], "value": text} for place, text in enumerate(texts)]


ALPACA = {"instruction": "Add.", "input": "3, 4", "output": "007"}
SIDES = {"chosen": "Yes", "rejected": "No"}


@pytest.mark.parametrize(
    ("shape", "row", "expected"),
    [
        (TARGETS, {"conversations": sharegpt("a", "b")}, {"messages": turns("a", "b")}),
        (
            TARGETS,
            {"Conversation": turns("a", "b"), "system": "s"},
            {"messages": turns("a", "b", system="s")},
        ),
        (TARGETS, {"messages": sharegpt("a", "b")}, {"messages": turns("a", "b")}),
        (PROMPTS, {"conversations": sharegpt("a", "b", "c", "d")}, {"prompt": turns("a", "b", "c")}),
        (
            PAIRS,
            {"conversations": sharegpt("a"), "chosen": {"from": "gpt", "value": "b"}, "rejected": "c"},
            {"prompt": turns("a"), "chosen": turns("a", "b")[1:], "rejected": "c"},
        ),
        (TARGETS, ALPACA | {"text": "### Instruction"}, {"prompt": "Add.\n\n3, 4", "completion": "007"}),
        (TARGETS, {"Instruction": "a", "Context": " ", "Response": 7}, {"prompt": "a", "completion": "7"}),
        (
            TARGETS,
            ALPACA | {"input": None, "system": "s", "history": [["a", "b"]]},
            {"prompt": turns("a", "b", "Add.", system="s")},
        ),
        (PROMPTS, ALPACA, {"prompt": "Add.\n\n3, 4", "output": "007"}),
        (PROMPTS, ALPACA | {"prompt": "Mine"}, {"prompt": "Mine"}),
        (PAIRS, {"instruction": "a"} | SIDES, {"prompt": "a"} | SIDES),
    ],
)
def test_dialects(shape, row, expected, tmp_path):
    table = open_table([row], shape)
    assert {name: table[0].columns[name] for name in expected} == expected
    table.write_jsonl(tmp_path / "copy.jsonl")
    assert open_table(tmp_path / "copy.jsonl", shape).fingerprint == table.fingerprint


def test_dialects_with_renames():
    (row,) = open_table([ALPACA], PROMPTS, renames={"answer": "output"})
    assert (row.columns["prompt"], row.columns["answer"]) == ("Add.\n\n3, 4", "007")
    assert "prompt" not in open_table([ALPACA | {"text": "t"}], TARGETS, renames={"text": "text"}).columns


def test_sharegpt_in_a_csv_cell(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Chats"], [], ["conversations"], [json.dumps(sharegpt("a", "b"))]])
    assert open_table(tmp_path / "a.csv", TARGETS)[0].columns == {"messages": turns("a", "b")}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": [{"from": "bob", "value": "a"}]}, "'conversations' has message 1 from 'bob'"),
        (ALPACA | {"instruction": "", "input": ""}, "'instruction' is empty"),
        (ALPACA | {"history": ["a"]}, "'history' that is not a list of"),
        ({"instruction": "a", "reply": "b"}, "no column 'completion'.*--column completion=reply"),
    ],
)
def test_bad_dialect_rows(row, message):
    with pytest.raises(InputError, match=f"data row 1.*{message}"):
        open_table([row], TARGETS)


def hh(question, chosen, rejected):
    opening = f"\n\nHuman: {question}\n\nAssistant: "
    return {"chosen": opening + chosen, "rejected": opening + rejected}


@pytest.mark.parametrize(
    ("shape", "trained", "same", "other"),
    [
        (PROMPTS, {"prompt": "a", "n": 1}, {"prompt": turns("a ")}, {"prompt": turns("a", system="s")}),
        (
            PAIRS,
            {"prompt": "a"} | SIDES,
            {"prompt": "a", "chosen": "x", "rejected": "y"},
            {"prompt": "b"} | SIDES,
        ),
        (
            PAIRS,
            {"prompt": "a"} | SIDES,
            {"chosen": turns("a", "x"), "rejected": turns("a", "y")},
            {"chosen": turns("b", "Yes"), "rejected": turns("b", "No")},
        ),
        (PAIRS, hh("a", "Well. Yes", "Well. No"), hh("a", "x", "y"), hh("b", "x", "y")),
        (
            PAIRS,
            {"chosen": "Why? As x", "rejected": "Why? As y"},
            {"chosen": "Why? So", "rejected": "Why? No"},
            {"chosen": "Why x", "rejected": "Why y"},
        ),
        (
            TARGETS,
            {"messages": turns("a", "b")},
            {"prompt": "a", "completion": "c"},
            {"messages": turns(*"abcd")},
        ),
        (TARGETS, {"text": "a"}, {"text": "a"}, {"text": "b"}),
    ],
)
def test_overlap_and_holdout_see_the_prompt_of_every_layout(shape, trained, same, other):
    assert unseen(open_table([trained], shape), open_table([other, same], shape)) == [0]
    sides = split_holdout(open_table([trained, other, same], shape), 0.5, seed=0)
    assert sorted([row.index for row in side] for side in sides) == [[0, 2], [1]]


prompts = st.lists(st.text("abc", min_size=1, max_size=2), min_size=2)


@given(prompts, prompts)
def test_overlap_against_a_plain_search(trained, held_out):
    train, held = (open_table([{"prompt": each} for each in side], PROMPTS) for side in (trained, held_out))
    found = unseen(train.select(range(1, len(train))), held)
    assert found == [n for n, each in enumerate(held_out) if each not in trained[1:]]


@pytest.mark.parametrize(
    ("shape", "rows", "renames"),
    [
        (PAIRS, [{"prompt": "a"} | SIDES], {"chosen": "rejected", "rejected": "chosen"}),
        (PROMPTS, [{"question": "a", "prompt": "b"}], {"prompt": "question", "answer": "prompt"}),
        (PROMPTS, [{"q": [{"role": "User", "content": "a"}]}], {"prompt": "q", "answer": "q"}),
        (PROMPTS, [{"prompt": "a", "note": None}, {"prompt": "b"}], {"prompt": "question"}),
        (TARGETS, [{"text": "a"}, {"messages": turns("a", "b")}, {"prompt": "a", "completion": ""}], {}),
    ],
)
def test_the_copy_reads_back_under_the_same_renames(shape, rows, renames, tmp_path):
    table = open_table(rows, shape, renames=renames)
    table.write_jsonl(tmp_path / "copy.jsonl", renames)
    copy = open_table(tmp_path / "copy.jsonl", shape, renames=renames)
    assert [row.columns for row in copy] == [row.columns for row in table]
    assert copy.fingerprint == table.fingerprint
