"""Each format, as people and their tools save it, gives the rows of the clean file."""

import csv
import datetime
import decimal
import gzip
import io
import json
import sys
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings, strategies as st

from burnish.data import PROMPTS, TARGETS, open_table
from burnish.data.formats import json_rows
from burnish.errors import InputError

ROWS = [{"prompt": "Café, or tea?", "answer": "007"}, {"prompt": 'Say "hi"\ntwice', "answer": "1.50"}]
GRID = [["prompt", "answer"], *(list(row.values()) for row in ROWS)]
CHAT = [{"role": "user", "content": "Hi"}]
ANSWER = {"answer": "a test"}


def as_jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def as_json(rows):
    return json.dumps(rows, indent=2, ensure_ascii=False).encode()


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue().encode()


def as_parquet(rows):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def as_xlsx(rows):
    def keep_as_text(book):
        for row in book.active.iter_rows():
            for cell in row:
                cell.data_type = "s"

    return workbook([list(rows[0]), *(list(row.values()) for row in rows)], edit=keep_as_text)


def workbook(*grids, edit=lambda book: None):
    book = openpyxl.Workbook()
    for number, grid in enumerate(grids):
        sheet = book.create_sheet() if number else book.active
        for row in grid:
            sheet.append(row)
    edit(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def with_sheet_xml(content, old, new):
    """What Excel and other programs write, and openpyxl cannot."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for part in source.namelist():
            copy.writestr(part, source.read(part).replace(old, new), zipfile.ZIP_DEFLATED)
    return file.getvalue()


WRITERS = {
    "jsonl": as_jsonl,
    "json": as_json,
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, "\t"),
    "txt": lambda rows: as_csv(rows, "\t").decode().encode("utf-16"),
    "parquet": as_parquet,
    "xlsx": as_xlsx,
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def read(name, content, shape=PROMPTS, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(folder / name, shape, **options)

    return read


def cells(table):
    return [row.columns for row in table]


texts = st.text(st.characters(exclude_categories=["Cc", "Cs", "Cn", "Cf"]) | st.sampled_from('\n\t",;=0'))
rows = st.builds(lambda prompt, answer: {"prompt": prompt, "answer": answer}, texts.filter(str.strip), texts)
tables = st.lists(rows, min_size=1)


@pytest.mark.parametrize("suffix", WRITERS)
@settings(max_examples=25)
@given(tables, st.booleans())
def test_rows_survive_every_format(read, suffix, rows, packed):
    content = WRITERS[suffix](rows)
    table = read(f"a.{suffix}.gz", gzip.compress(content)) if packed else read(f"a.{suffix}", content)
    assert cells(table) == rows
    assert table.fingerprint == open_table(rows, PROMPTS).fingerprint


@pytest.mark.parametrize("suffix", [*WRITERS, "csv.gz"])
@settings(max_examples=25)
@given(st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_damaged_files_give_rows_or_a_message_that_names_them(read, suffix, share, noise, cut):
    content = gzip.compress(as_csv(ROWS), mtime=0) if suffix == "csv.gz" else WRITERS[suffix](ROWS)
    place = int(share * len(content))
    try:
        table = read(
            f"hurt.{suffix}", content[:place] + noise + (b"" if cut else content[place + len(noise) :])
        )
    except InputError as error:
        assert f"hurt.{suffix}" in str(error)
    else:
        assert all(row.columns["prompt"].strip() for row in table)


def test_gzip_is_known_by_content(read):
    assert cells(read("a.CSV.GZ", as_csv(ROWS))) == cells(read("a.csv", gzip.compress(as_csv(ROWS)))) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", as_jsonl(ROWS)),
        ("a.txt", as_jsonl(ROWS)),
        ("a.txt", as_csv(ROWS)),
        ("a.jsonl", as_json(ROWS)),
        ("a.jsonl", b"\n".join(map(as_json, ROWS))),
        ("a.jsonl", as_jsonl(ROWS).replace(b"}\n", b"},\n")),
        ("a.json", as_json(ROWS[:1]) + as_json(ROWS[1:])),
        ("a.json", as_json(ROWS).replace(b"}\n]", b"},\n]")),
        ("a.json", as_json({"version": 2, "tags": ["x"], "authors": [{"name": "A"}], "data": ROWS})),
        ("a.json", as_json({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("a.json", as_json({"first": ROWS[0], "second": ROWS[1]})),
        ("a.json", as_json(ROWS).decode().replace("\n", "\r\n").encode("utf-16")),
    ],
)
def test_json_in_any_arrangement(read, name, content):
    assert cells(read(name, content)) == ROWS


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_json_from_pandas(read, orient):
    frame = pytest.importorskip("pandas").DataFrame(ROWS)
    table = read("a.json", frame.to_json(orient=orient))
    assert [{key: row.columns[key] for key in ROWS[0]} for row in table] == ROWS


@pytest.mark.parametrize("row", [ROWS[0], {"prompt": CHAT}, {"prompt": "a", "tests": [{"in": 1}]}])
def test_a_json_file_of_one_row(read, row):
    assert cells(read("a.json", as_json(row))) == [row]


def test_json_list_of_bare_prompts(read):
    assert cells(read("a.json", as_json(["a", CHAT]))) == [{"prompt": "a"}, {"prompt": CHAT}]


values = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner | st.none(), max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(values, min_size=1, max_size=5), st.integers(1, 40), st.sampled_from([None, 1]))
def test_json_rows_and_their_lines_do_not_depend_on_where_reads_end(read, answers, chunk, indent):
    rows = [{"prompt": "p", "answer": answer} for answer in answers]
    parts = [json.dumps(row, indent=indent) for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        table = read("a.json", "[\n" + ",\n".join(parts) + "]")
    assert cells(table) == rows
    lines = [2 + sum(part.count("\n") + 1 for part in parts[:place]) for place in range(len(parts))]
    assert [row.where for row in table] == [f"a.json line {line}" for line in lines]


def test_plain_text_is_a_row_a_line(read):
    content = 'Text, however, "is" 007\r\n\r\n {b}\tc \r\n'.encode("utf-8-sig")
    lines = ['Text, however, "is" 007', " {b}\tc"]
    assert cells(read("a.txt", content)) == [{"prompt": line} for line in lines]
    assert cells(table := read("a.txt", content, TARGETS)) == [{"text": line} for line in lines]
    assert table[1].where == "a.txt line 3"
    assert cells(read("a.txt", "Prompt\na, b\n")) == [{"prompt": "a, b"}]


@pytest.mark.parametrize(
    ("value", "number_format", "typed"),
    [
        ("007", "@", "007"),
        (7, "000", "007"),
        (7, "General", "7"),
        (7.0, "General", "7"),
        (-1.5, "0.00;[Red]-0.00", "-1.50"),
        (3.14159, "0.00", "3.14159"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (1234567890123456, "General", "1234567890123456"),
        (1234.5, '"$"#,##0.00_)', "1234.50"),
        (0.07, "0%", "7%"),
        (0.75, "# ?/?", "3/4"),
        (1.5, "# ?/?", "1 1/2"),
        (21340001, "00000\\-0000", "02134-0001"),
        (True, "General", "TRUE"),
        (datetime.date(2025, 3, 4), "d-mmm", "2025-03-04"),
        (datetime.time(9, 30), "h:mm", "9:30"),
        (datetime.time(9, 30), "hh:mm:ss", "09:30:00"),
        (datetime.time(21, 30), "h:mm AM/PM", "9:30 PM"),
        (datetime.time(0, 1, 10, 500_000), "mm:ss.0", "01:10.5"),
        (datetime.timedelta(hours=25, minutes=30), "[h]:mm", "25:30"),
        ("a_x000D_\nb_x0041_", "General", "a\nb_x0041_"),
        (None, "000", ""),
    ],
)
def test_workbook_cells_read_as_typed(read, value, number_format, typed):
    def style(book):
        book.active["B2"].number_format = number_format

    content = workbook([GRID[0], ["a", value]], edit=style)
    assert cells(read("a.xlsx", content)) == [{"prompt": "a", "answer": typed}]


def test_workbook_with_a_cover_sheet_a_title_and_gaps(read, caplog):
    grid = [["Sums, second batch"], [], [None, " PROMPT", "Answer"], [None, *GRID[1]], [], [None, *GRID[2]]]
    table = read("a.xlsx", workbook([["Read me first"]], grid, []), required=ANSWER)
    assert cells(table) == ROWS
    assert table[1].where == "a.xlsx row 6"
    assert "row 3 is the header" in caplog.text


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_header_that_was_sorted_among_the_rows(read, suffix):
    grid = [["a", "1"], ["b", "2"], GRID[0], ["z", "3"]]
    content = workbook(grid) if suffix == "xlsx" else "\n".join(map(",".join, grid))
    with pytest.raises(InputError, match="3 is the header, but has rows of data above it"):
        read(f"a.{suffix}", content, required=ANSWER)


def test_workbook_sheets_that_compete(read):
    with pytest.raises(InputError, match=r"several sheets.*'Sheet', 'Sheet1'"):
        read("a.xlsx", workbook(GRID[:2], GRID))
    content = workbook(GRID, GRID[:2], edit=lambda book: setattr(book["Sheet1"], "sheet_state", "hidden"))
    assert cells(read("a.xlsx", content)) == ROWS


def test_workbook_formulas_give_their_saved_result(read):
    content = workbook([GRID[0], ["a", 1], [], ["b", "=3+4"]])
    with pytest.raises(InputError, match=r"row 4: column 'answer' holds '=3\+4'.*no saved result"):
        read("a.xlsx", content, required=ANSWER)
    saved = with_sheet_xml(content, b"<f>3+4</f><v />", b"<f>3+4</f><v>7</v>")
    assert [row.columns["answer"] for row in read("a.xlsx", saved, required=ANSWER)] == ["1", "7"]


def test_workbook_merged_cells_fill_the_rows_that_they_span(read):
    grid = [["Title"], GRID[0], ["a", "007"], ["b"], ["c"], ["d", 2]]

    def merge(book):
        book.active.merge_cells("A1:B1")
        book.active.merge_cells("B3:B4")

    table = read("a.xlsx", workbook(grid, edit=merge))
    assert [row.columns["answer"] for row in table] == ["007", "007", "", "2"]


def test_workbook_that_understates_its_size(read):
    assert cells(read("a.xlsx", with_sheet_xml(workbook(GRID), b'ref="A1:B3"', b'ref="A1:A1"'))) == ROWS


def dated(header, number_format):
    def style(book):
        book.active["B2"].number_format = number_format

    return workbook([header, ["Three quarters?", datetime.date(2025, 3, 4)]], edit=style)


@pytest.mark.parametrize("number_format", ["d-mmm", "mmm-yy", "mm/dd/yy"])
def test_a_needed_date_that_may_have_been_typed_otherwise_is_refused(read, number_format):
    with pytest.raises(InputError, match=r"row 2: column 'answer' holds the date 2025-03-04.*as text"):
        read("a.xlsx", dated(GRID[0], number_format), required=ANSWER)
    with pytest.raises(InputError, match="column 'output' holds the date"):
        read("a.xlsx", dated(["instruction", "output"], number_format), TARGETS)


@pytest.mark.parametrize("number_format", ["yyyy-mm-dd", r"yyyy\-mm\-dd;@"])
def test_a_needed_date_that_is_shown_as_it_is_read(read, caplog, number_format):
    assert read("a.xlsx", dated(GRID[0], number_format), required=ANSWER)[0].columns["answer"] == "2025-03-04"
    assert not caplog.text


def test_workbook_with_hidden_rows(read):
    def hiding(number):
        grid = [*GRID[:2], [], GRID[2]]
        return workbook(grid, edit=lambda book: setattr(book.active.row_dimensions[number], "hidden", True))

    assert cells(read("a.xlsx", hiding(3))) == ROWS
    with pytest.raises(InputError, match=r"row 4 is hidden.*Show"):
        read("a.xlsx", hiding(4))


def test_workbook_with_a_hidden_column(read):
    content = workbook(GRID, edit=lambda book: book.active.column_dimensions.group("B", "D", hidden=True))
    assert cells(read("a.xlsx", content)) == ROWS
    with pytest.raises(InputError, match="hides the column 'answer'"):
        read("a.xlsx", content, required=ANSWER)


def test_parquet_values_become_json_values(read, caplog):
    row = {"prompt": CHAT, "day": datetime.date(2025, 3, 4), "price": decimal.Decimal("1.50"), "n": 7}
    table = read("a.parquet", as_parquet([row | {"gap": float("nan"), "hash": {"bytes": b"\xff"}}]))
    assert cells(table) == [{"prompt": CHAT, "day": "2025-03-04", "price": "1.50", "n": 7, "gap": None}]
    assert "left out: 'hash'" in caplog.text


def test_parquet_with_pictures_is_refused(read):
    with pytest.raises(InputError, match=r"pictures or sound in 'images'.*remove the column"):
        read("a.parquet", as_parquet([{"prompt": "What is this?", "images": [{"bytes": b"\xff"}]}]))


def test_parquet_text_saved_as_bytes_reaches_the_prompt(read):
    table = read("a.parquet", as_parquet([{"instruction": b"Add.", "input": b"3, 4"}]))
    assert table[0].columns["prompt"] == "Add.\n\n3, 4"


def test_parquet_without_pyarrow_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"extra 'parquet'\. Install it: pip install pyarrow"):
        read("a.parquet", b"PAR1")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"prompt": "a"},\n{"prompt":\n oops}]', "line 4, in the value that starts on line 3,"),
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3 needs a comma"),
        ("a.json", '[\n{"prompt": "a"},\n', "before its list does"),
        ("a.json", '[\n{"prompt": "a"},\n7]', "line 3 holds 7"),
        ("a.json", '```json\n[{"prompt": "a"}]\n```', "code fence"),
        ("a.json", as_json({"train": ROWS, "test": ROWS}), "several lists of rows: 'train', 'test'"),
        ("a.json", as_json({"data": [*ROWS, {"prompt": ""}]}), "a.json row 3: column 'prompt' is empty"),
        ("a.json", as_json({"prompt": ["a", "b"], "answer": [1]}), "'prompt' has 2, 'answer' has 1"),
        ("a.json", "[]", "no rows"),
        ("a.jsonl", '{"prompt": "a"}{"prompt": "b"}', "line 1 goes on after"),
        ("a.jsonl.gz", gzip.compress(as_jsonl(ROWS))[:-9], "unfinished gzip"),
        ("a.jsonl", "version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ("a.xlsx", as_csv(ROWS), "cannot be read as a workbook"),
        ("a.xlsx", workbook([GRID[0], ["#N/A", 1]]), "row 2: column 'prompt' holds '#N/A'"),
        ("a.xlsx", workbook([*GRID, [None, 1]]), "row 4: column 'prompt' is empty"),
        ("a.xlsx", workbook([*GRID, ["a", 1, "note"]]), "row 4 has 3 cells"),
        ("a.xlsx", workbook([["Title"], ["question", "answer"], ["a", 1]]), "--column prompt=question"),
        ("a.xlsx", workbook([]), "no rows"),
        ("a.txt", "\n \n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "', '"}'),
        ("a.json", '[\n{"prompt": "', '"}]'),
        ("a.csv", "prompt\n", "\n"),
        ("a.txt", "a\n", "\n"),
    ],
)
def test_row_size_limit(read, name, start, end):
    assert len(read(name, start + "x" * 2_000_000 + end)[-1].columns["prompt"]) == 2_000_000
    with pytest.raises(InputError, match=r"line 2 is longer than the limit of 32,000,000"):
        read(name, start + "x" * 32_000_001 + end)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("depth", [100, 100_000])
def test_nesting_limit(read, name, depth):
    def nested(depth):
        return f'{{"prompt": "{"[" * 200}", "x": {"[" * depth}{"]" * depth}}}'

    assert len(read(name, nested(99))) == 1
    with pytest.raises(InputError, match=r"line 1 nests.*100 levels"):
        read(name, nested(depth))


def test_column_limit(read):
    with pytest.raises(InputError, match="10,000 columns"):
        read("a.csv", "prompt," + ",".join(map(str, range(10_000))) + "\na")


def test_gzip_bomb_is_refused_before_any_row_is_read(read):
    with pytest.raises(InputError, match="250 times its size"):
        read("a.jsonl.gz", gzip.compress(b"not JSON\n") + gzip.compress(b"\n" * 1_000_000) * 1000)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"</sheetData>", b"<row/>" * 6_000_000 + b"</sheetData>", "250 times its size"),
        (b'<row r="3"', b'<row r="999999999999"', "1,048,576 rows"),
    ],
    ids=["expansion", "far row"],
)
def test_workbook_bombs(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read("a.xlsx", with_sheet_xml(workbook(GRID), old, new))
