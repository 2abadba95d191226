"""Data sets through `datasets`, on local folders laid out as the Hub's are."""

import sys
import zipfile

import pytest
from jobs import write_rows

from burnish.data import PROMPTS, absolute_source, open_table
from burnish.errors import InputError

datasets = pytest.importorskip("datasets")

TRAIN = [{"prompt": "Bond?", "answer": "007"}, {"prompt": "Half of 3?", "answer": "1.50"}]
TEST = [{"prompt": "Nothing?", "answer": "NA"}]
CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: a.parquet}, {split: test, path: b.parquet}]
- config_name: hard
  data_files: [{split: train, path: b.parquet}]
---
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums").mkdir()
    return tmp_path / "sums"


def rows(source):
    return [row.columns for row in open_table(source, PROMPTS)]


def test_csv_splits_keep_their_cells_as_typed(folder):
    (folder / "train.csv").write_text("prompt,answer\nBond?,007\nHalf of 3?,1.50\n")
    (folder / "test.csv").write_text("prompt,answer\nNothing?,NA\n")
    assert (rows("sums"), rows("sums:test")) == (TRAIN, TEST)
    assert open_table(folder, PROMPTS)[1].where == "sums (train.csv) line 3"
    with pytest.raises(InputError, match=r"no split 'dev'.*'train', 'test'"):
        rows("sums:dev")


def test_shards_are_read_in_order_and_a_broken_line_is_named(folder):
    mixed = [TRAIN[0], {"prompt": "3 + 4?", "answer": 7}]
    write_rows(folder / "train-0.jsonl", mixed)
    write_rows(folder / "train-1.jsonl", TEST)
    assert rows("sums") == mixed + TEST
    (folder / "train-2.jsonl").write_text('{"prompt": "a"}\n{"prompt"\n')
    with pytest.raises(InputError, match=r"train-2.jsonl\) line 2"):
        rows("sums")


def test_configs_and_splits(folder):
    datasets.Dataset.from_list(TRAIN).to_parquet(folder / "a.parquet")
    datasets.Dataset.from_list(TEST).to_parquet(folder / "b.parquet")
    (folder / "README.md").write_text(CARD)
    assert rows("sums:easy") == TRAIN
    assert rows("sums:easy:test") == rows("sums:hard") == rows("hf:sums:hard") == TEST
    with pytest.raises(InputError, match=r"easy.*hard.*NAME:CONFIG:SPLIT"):
        rows("sums")


def test_saved_to_disk(folder):
    splits = {"train": datasets.Dataset.from_list(TRAIN), "test": datasets.Dataset.from_list(TEST)}
    datasets.DatasetDict(splits).save_to_disk(folder)
    assert (rows("sums"), rows("sums:test"), rows("sums/test")) == (TRAIN, TEST, TEST)


def test_a_card_that_says_where_rows_end_is_not_passed_over(folder):
    (folder / "a.txt").write_text("One\nstory\n\nAnother\n")
    card = "---\nconfigs:\n- config_name: default\n  data_files: a.txt\n  sample_by: paragraph\n---\n"
    (folder / "README.md").write_text(card)
    with pytest.raises(InputError, match=r"sets 'sample_by'.*to_json"):
        rows("sums")


def test_zipped_csv_whose_types_would_be_guessed(folder):
    with zipfile.ZipFile(folder / "train.zip", "w") as archive:
        archive.writestr("train.csv", "prompt,answer\nBond?,007\n")
    with pytest.raises(InputError, match=r"packed CSV.*Unpack"):
        rows("sums")


def test_sources_named_from_any_directory(folder):
    assert absolute_source("sums:easy:test") == f"{folder.resolve()}:easy:test"
    assert absolute_source("sums:test[:1]") == f"{folder.resolve()}:test[:1]"


def test_what_is_no_data_set(folder, monkeypatch):
    with pytest.raises(InputError, match="Cannot load the data set sums"):
        rows("sums")
    with pytest.raises(InputError, match=r"does not exist.*write hf:owner/sums"):
        rows("owner/sums")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        rows("hf:owner/sums")
