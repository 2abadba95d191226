import csv
import datetime
import hashlib
import io
import json

import numpy as np
import pytest
from hypothesis import given, strategies as st

from burnish.data import PROMPTS, Shape, open_table, prompt_text, table as table_module
from burnish.data.messages import text_or_messages
from burnish.errors import InputError

CLEAN = 'prompt,answer\n"Café, or tea?",007\n"Say ""hi""\ntwice",1.50\n'
ROWS = [{"prompt": "Café, or tea?", "answer": "007"}, {"prompt": 'Say "hi"\ntwice', "answer": "1.50"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="train.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(tmp_path / name, PROMPTS, **options)

    return read


def cells(table):
    return [row.columns for row in table]


@pytest.mark.parametrize(("name", "text"), [("a.csv", CLEAN), ("a.jsonl", LINES)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(read, name, text, encoding, newline):
    table = read(text.replace("\n", newline).encode(encoding), name)
    assert cells(table) == ROWS
    assert table.fingerprint == open_table(ROWS, PROMPTS).fingerprint


@pytest.mark.parametrize(
    "text",
    [
        'prompt;answer\nCafé, or tea?;007\n"Say ""hi""\ntwice";1.50',
        'sep=;\nprompt;answer\nCafé, or tea?;007\n"Say ""hi""\ntwice";1.50',
        'answer, prompt\n007, "Café, or tea?"\n1.50, "Say ""hi""\ntwice"',
        'prompt,answer,,\n"Café, or tea?",007,,\n,,,\n\n"Say ""hi""\ntwice",1.50,,\n',
        "Prompt,\n\n" + CLEAN,
        "Sums, second batch\n" + CLEAN,
        CLEAN.replace("prompt,answer", " PROMPT ,Answer"),
        CLEAN.replace("007\n", "007\nprompt,answer\n"),
        CLEAN.replace("007\n", "007\nPrompt,Answer\n"),
        "Made by,Ann\nBatch,2\n\n" + CLEAN,
    ],
)
def test_spreadsheet_habits(read, text):
    assert cells(read(text, required={"answer": "a test"})) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "one, two,3\n", "a.csv line 5 has 3 cells"),
        ("a.csv", CLEAN + '"open,3\nnext,4\n', "a.csv line 5 has a stray or unclosed quote"),
        ("a.csv", CLEAN + "first half\nsecond half,3\n", "a.csv line 5 has only 1 of the header's 2 cells"),
        ("a.csv", CLEAN + "answer,prompt\n3,Sum?\n", "line 5 repeats the header in another order"),
        ("a.csv", CLEAN + " ,3\n", "a.csv line 5: column 'prompt' is empty"),
        ("a.csv", CLEAN.encode() + b"caf\xe9,1\n", "line 5 is not UTF-8"),
        ("a.csv", "Title\nquestion;answer\na;1\n", "'question', 'answer'.*--column prompt=question"),
        ("a.csv", "question\nplain\na;b\nmore\n", "Columns found: 'question'"),
        ("a.csv", "question,kind\nHi,prompt\nHo,other\n", "no column 'prompt'"),
        ("a.csv", "prompt,x,x\na,1,2\n", "'x' twice"),
        ("a.csv", "Prompt,PROMPT\na,b\n", "could each be 'prompt'"),
        ("a.csv", "prompt\n\"[{'role': 'user' 'content': 'a'}]\"\n", "line 2.*looks like a message list"),
        ("a.csv", f"```csv\n{CLEAN}```\n", "code fence"),
        ("a.csv", "prompt\n", "no rows"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.jsonl", LINES + '\n{"prompt": "cut', "a.jsonl line 4 is not valid JSON"),
        ("a.jsonl", LINES + "[1]", "line 3 is not a JSON object"),
        ("a.jsonl", LINES + '{"answer": 1}', "line 3 has no column 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "given twice"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a Unicode character"),
        ("a.jsonl", '{"prompt": 7}', "must be text"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": " "}]}', "empty message"),
        ("a.jsonl", '{"prompt": [{"role": "usr", "content": "a"}]}', "role 'usr'"),
        ("a.docx", "", "not of a known type"),
    ],
)
def test_bad_files_name_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_table(tmp_path / "none.csv", PROMPTS)


def test_json_cells_keep_their_types_and_absent_ones_are_none(read):
    table = read('{"prompt":"a","answer":"007"}\n\n{"Prompt":"b","answer":7}\n{"prompt":"c"}', "t.jsonl")
    assert [row.columns["answer"] for row in table] == ["007", 7, None]
    assert (table[1].index, table[1].where, table.columns) == (1, "t.jsonl line 3", ("prompt", "answer"))


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_message_list_in_a_csv_cell(read, write):
    table = read('prompt\n"{}"\n"[1, 2]"\n'.format(write(CHAT).replace('"', '""')))
    assert [row.columns["prompt"] for row in table] == [CHAT, "[1, 2]"]
    assert prompt_text([*CHAT, {"role": "assistant", "content": "Well"}]) == "Hi"


def test_renames():
    renames = {"prompt": "the question"}
    both = {"The_Question": "a", "prompt": "old"}
    for row in ({"The_Question": "a"}, {"prompt": "a"}, both):
        assert cells(open_table([{**row, "My Note": 1}], PROMPTS, renames=renames)) == [
            {"prompt": "a", "My Note": 1}
        ]
    with pytest.raises(InputError, match="some rows have both"):
        open_table([both, {"prompt": "old"}], PROMPTS, renames=renames)


def test_required_column_says_who_needs_it():
    with pytest.raises(InputError, match=r"the reward 'number' needs.*--column answer=result"):
        open_table([{"prompt": "a", "result": 1}], PROMPTS, required={"answer": "the reward 'number'"})


def test_shape_with_two_layouts():
    shape = Shape(({"messages": text_or_messages}, {"text": text_or_messages}))
    assert cells(open_table([{"Text": "a"}], shape)) == [{"text": "a"}]


@pytest.mark.parametrize("value", [datetime.date(2020, 1, 1), float("nan"), b"x", {1: 2}, [{3}]])
def test_values_that_json_cannot_hold(value):
    with pytest.raises(InputError, match="data row 2: column 'x'"):
        open_table([{"prompt": "a"}, {"prompt": "b", "x": value}], PROMPTS)


def test_dataset_and_numpy_values():
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": CHAT}, {"prompt": [{**CHAT[0], "name": "A"}]}]
    dataset = datasets.Dataset.from_list(rows)
    assert cells(open_table(dataset, PROMPTS)) == rows
    assert open_table([{"prompt": "a", "x": np.arange(2)}], PROMPTS)[0].columns["x"] == [0, 1]
    with pytest.raises(InputError, match="DatasetDict"):
        open_table(datasets.DatasetDict(train=dataset), PROMPTS)


def hashed(rows):
    compact = (json.dumps(row, sort_keys=True, ensure_ascii=False, separators=(",", ":")) for row in rows)
    return hashlib.sha256("".join([json.dumps(sorted(rows[0])), *compact]).encode()).hexdigest()


def test_views_of_rows_kept_on_disk(monkeypatch):
    monkeypatch.setattr(table_module, "_MEMORY_BYTES", 128)
    table = open_table(
        [{"prompt": f"é{n}", "list": [n], "n": n, "odd": n % 2 > 0} for n in range(50)], PROMPTS
    )
    view = table.select([40, 3, 7]).select([2, 0])
    view[0].columns["list"].clear()
    assert [(row.index, row.columns["list"]) for row in view] == [(7, [7]), (40, [40])]
    rows = cells(table)
    assert table.fingerprint == hashed(rows)
    assert table.select([5, 6, 7, 2, 3, 49]).fingerprint == hashed([rows[n] for n in (5, 6, 7, 2, 3, 49)])
    assert view.fingerprint != table.select([40, 7]).fingerprint


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"))
rows = st.lists(st.fixed_dictionaries({"prompt": texts.filter(str.strip), "answer": texts}), min_size=1)


@given(rows, st.sampled_from(",;\t"))
def test_rows_survive_csv_and_jsonl(tmp_path_factory, rows, delimiter):
    folder = tmp_path_factory.mktemp("rows")
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "answer"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    (folder / "a.csv").write_bytes(text.getvalue().encode())
    table = open_table(folder / "a.csv", PROMPTS)
    table.write_jsonl(folder / "a.jsonl")
    again = open_table(folder / "a.jsonl", PROMPTS)
    assert cells(table) == cells(again) == rows
    assert table.fingerprint == again.fingerprint
