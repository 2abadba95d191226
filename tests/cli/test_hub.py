"""Names on the Hub: revisions, a branch that moves, and a Hub that is down."""

import json
import tomllib

import pandas
import pytest
import torch
from families import PROCESSOR, build, publish, published
from huggingface_hub import constants
from jobs import HELD_OUT, PROMPTS, grpo_in_process as grpo, training_rows, without_timings, write_rows
from mock_hub import Hub
from tiny import save_tiny_model
from transformers import AutoModelForSequenceClassification

import burnish
from burnish import revisions
from burnish.cli import main
from burnish.data import PROMPTS as PROMPT_ROWS, open_table
from burnish.distributed import processes

datasets = pytest.importorskip("datasets")


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """The clients read their settings as they are imported, so those are replaced where they keep them."""
    with Hub().serving() as hub:
        files = "/{repo_id}/resolve/{revision}/{filename}"
        ours = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + files, "HF_HUB_OFFLINE": False}
        ours |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_ASSETS_CACHE": str(tmp_path / "assets")}
        for name, value in (ours | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        theirs = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        theirs |= {"HF_DATASETS_CACHE": tmp_path / "arrow", "USE_PARQUET_EXPORT": False}
        theirs |= {"HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"}
        for name, value in theirs.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        (folder := tmp_path / "rows").mkdir()
        for split, rows in {"train": PROMPTS, "test": HELD_OUT}.items():
            write_rows(folder / f"{split}.jsonl", rows)
        hub.data_commit, hub.commit = hub.push("lab/rows", folder), hub.push("lab/tiny", tiny_model)
        revisions.forget()
        yield hub
        revisions.forget()


def config_of(run):
    return tomllib.loads((run.folder / "config.toml").read_text())


def test_a_run_keeps_its_commits_when_the_branches_move(hub, tiny_model, tmp_path):
    run = grpo("lab/tiny", tmp_path / "run", data="hf:lab/rows:train[:6]", lora_rank=2, steps=1)
    assert config_of(run)["model"] == f"lab/tiny@{hub.commit}"
    assert config_of(run)["data"] == f"hf:lab/rows@{hub.data_commit}:train[:6]"
    adapter = json.loads((run.final / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("lab/tiny", hub.commit)

    hub.repos["lab/tiny"]["v1"] = hub.repos["lab/tiny"]["main"]
    moved = hub.push("lab/tiny", save_tiny_model(tmp_path / "other", seed=1))
    write_rows(tmp_path / "rows/train.jsonl", HELD_OUT)
    hub.push("lab/rows", tmp_path / "rows")
    assert config_of(grpo("lab/tiny", tmp_path / "new", steps=1))["model"] == f"lab/tiny@{moved}"
    whole = grpo("lab/tiny@v1", tmp_path / "whole", data=PROMPTS[:6], lora_rank=2)
    assert without_timings(burnish.resume(run, steps=2).history) == without_timings(whole.history)

    assert main(["export", str(run.folder), "--out", str(tmp_path / "export")]) == 0
    assert torch.equal(published(tmp_path / "export").lm_head.weight, published(tiny_model).lm_head.weight)
    assert 'base_model: "lab/tiny"\n' in (tmp_path / "export/README.md").read_text()


@pytest.mark.parametrize("outage", ["status 503", "offline"])
def test_what_is_cached_needs_no_hub(outage, hub, tmp_path, monkeypatch, capsys):
    judge = save_tiny_model(tmp_path / "judge", auto_class=AutoModelForSequenceClassification, num_labels=1)
    commit = hub.push("lab/judge", judge)
    given = {"data": "hf:lab/rows", "reward": "model:lab/judge", "lora_rank": 2, "steps": 1}
    run = grpo("lab/tiny", tmp_path / "run", **given)
    assert config_of(run)["reward"] == [f"model:lab/judge@{commit}"]
    hub.status, hub.requests = 503, 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    capsys.readouterr()
    again = grpo("lab/tiny", tmp_path / "again", **given)
    assert without_timings(again.history) == without_timings(run.history)
    assert hub.requests == (0 if outage == "offline" else 3)
    assert len(training_rows(burnish.resume(run, steps=2))) == 2
    assert "changed" not in capsys.readouterr().err
    assert main(["export", str(run.folder), "--out", str(tmp_path / "export")]) == 0
    with pytest.raises(burnish.InputError, match=r"data set 'lab/rows'.* the cache does not have all of it"):
        grpo("lab/tiny", tmp_path / "other", data="hf:lab/rows:test")


def test_a_processor_is_exported_with_the_hub_down(hub, tmp_path):
    hub.push("lab/towers", publish(build("gemma3"), tmp_path / "towers"))
    run, hub.status = grpo("lab/towers", tmp_path / "run", lora_rank=2, steps=1), 503
    assert main(["export", str(run.folder), "--out", str(tmp_path / "export")]) == 0
    assert {name: (tmp_path / "export" / name).read_text() for name in PROCESSOR} == PROCESSOR


def test_processes_that_found_different_commits_are_refused(hub, tmp_path, monkeypatch):
    def with_a_stale_process(work, real=processes.gather):
        (own,) = found = real(work)
        is_agreeing = isinstance(own, tuple) and own[1:2] == (revisions.commits(),)
        return [own, (own[0], dict.fromkeys(own[1], "0" * 40), *own[2:])] if is_agreeing else found

    monkeypatch.setattr(processes, "gather", with_a_stale_process)
    with pytest.raises(burnish.InputError, match="different commits of 'lab/tiny'"):
        grpo("lab/tiny", tmp_path / "run")


def test_a_run_that_recorded_no_commit_keeps_to_the_cached_one(
    hub, tiny_model, tmp_path, capsys, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("burnish.training.saving.logbook.pinned", str)
        run = grpo("lab/tiny", tmp_path / "run", lora_rank=2, steps=1)
    hub.push("lab/tiny", save_tiny_model(tmp_path / "other", seed=1))
    assert main(["export", str(run.folder), "--out", str(tmp_path / "export")]) == 0
    assert torch.equal(published(tmp_path / "export").lm_head.weight, published(tiny_model).lm_head.weight)
    assert config_of(burnish.resume(run, steps=2))["model"] == f"lab/tiny@{hub.commit}"
    assert "from here on" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "status", "message"),
    [
        ("lab/tiny", None, "'lab/tiny' is gated. Ask for access"),
        ("lab/tinny", None, "has none of that name. Check the spelling"),
        ("lab/tiny@v9", None, "has no revision 'v9'"),
        ("lab/tiny", 503, "cannot be reached (status 503)"),
        ("lab/tiny", 429, "cannot be reached (status 429)"),
    ],
)
def test_each_failure_has_its_own_message_at_once(model, status, message, hub, tmp_path, capsys):
    hub.gated, hub.status = {"lab/tiny"}, status
    flags = ["--data", write_rows(tmp_path / "a.jsonl", PROMPTS), "--reward", "number"]
    assert main(["grpo", "--model", model, *flags, "--out", str(tmp_path / "run")]) == 2
    assert message in " ".join(capsys.readouterr().err.split()) and hub.requests == 1


def answers(source):
    table = open_table(source, PROMPT_ROWS)
    return [int(table[index].columns["answer"]) for index in range(len(table))]


def test_parquet_is_read_again_with_the_hub_down(hub, tmp_path):
    (tmp_path / "packed").mkdir()
    for shard in range(2):
        pandas.DataFrame(PROMPTS[shard::2]).to_parquet(
            tmp_path / f"packed/train-0000{shard}-of-00002.parquet"
        )
    hub.push("lab/packed", tmp_path / "packed")
    online, hub.status = answers("hf:lab/packed"), 503
    revisions.forget()
    assert answers("hf:lab/packed") == online and sorted(online) == list(range(12))


@pytest.mark.parametrize("bounds", ["[:5]", "[3:7]", "[-2:]", "[:25%]", "[30%:-10%]", "[:100]"])
def test_a_slice_takes_the_rows_that_datasets_does(bounds, hub, tmp_path):
    expected = datasets.load_dataset(str(tmp_path / "rows"), split=f"train{bounds}")["answer"]
    assert answers(f"{tmp_path / 'rows'}:train{bounds}") == list(map(int, expected))


def test_a_slice_with_a_step_is_refused(tmp_path):
    with pytest.raises(burnish.InputError, match=r"Write train\[:100\]"):
        answers(f"{tmp_path}:train[::2]")
