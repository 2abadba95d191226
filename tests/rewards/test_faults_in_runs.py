"""Faulty graders and classifiers, met as a user meets them: in whole runs."""

import re
from pathlib import Path

import pytest
from jobs import PROMPTS, grpo, read_rows, training_rows, without_timings, write_rows
from tiny import save_tiny_model
from transformers import AutoModelForSequenceClassification, pipeline

from burnish.cli import main
from burnish.config.references import load_object

ACT = f"{Path(__file__).with_name('graders.py')}:act"


@pytest.fixture
def command(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(rows, *flags):
        given = ["--model", tiny_model, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", "run"]
        sizes = ["--steps", "1", "--batch-size", str(len(rows)), "--group-size", "2", "--max-new-tokens", "4"]
        return main(["grpo", *given, *sizes, *flags])

    return command


def rows_that(fault):
    """Each action is its row's prompt too. Most rows are fine."""
    return [{"prompt": action, "action": action} for action in (fault, "ok", "ok", "ok", "ok", "ok")]


def check_only_the_fault_is_unscored(run, fault):
    rewards = {(row["prompt"], row["reward"]) for row in read_rows(Path(run, "samples.jsonl"))}
    assert rewards == {("ok", 1), (fault, None)}
    row = read_rows(Path(run, "metrics.jsonl"))[0]
    assert (row["reward"], row["reward_failures"]) == ((1, 0) if fault == "none" else (10 / 12, 2))


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("raise", r"raised ZeroDivisionError.*Traceback.*1 / 0"),
        ("nan", "returned nan"),
        ("inf", "returned inf"),
        ("text", r"returned '1\.0'"),
        ("exit", "crashed.*exit status 3"),
        ("segfault", "crashed.*Segmentation fault.* in segfault"),
        ("spin", r"timed out after 0\.4 s.* in spin"),
        ("c_call", "timed out.* in act"),
        ("wait_for_child", "timed out.* in wait_for_child"),
        ("none", None),
    ],
)
def test_a_fault_costs_only_its_samples_and_is_reported_once(command, capsys, fault, report):
    assert command(rows_that(fault), "--reward", ACT, "--reward-timeout", "0.4") == 0
    check_only_the_fault_is_unscored("run", fault)
    shown = capsys.readouterr().err
    assert shown.count("The reward 'act'") == bool(report)
    assert not report or re.search(report, shown, re.DOTALL)


def test_a_callable_that_hangs_is_stopped_where_it_is(tiny_model, tmp_path, capsys):
    sizes = {"steps": 1, "batch_size": 6, "group_size": 2}
    grpo(
        tiny_model,
        tmp_path / "run",
        data=rows_that("spin"),
        reward=load_object(ACT),
        reward_timeout=0.2,
        **sizes,
    )
    check_only_the_fault_is_unscored(tmp_path / "run", "spin")
    assert re.search("timed out.* in spin", capsys.readouterr().err, re.DOTALL)


def test_closures_give_the_same_run_in_any_number_of_workers(tiny_model, tmp_path):
    seen = []

    def each(completion, trainer_state, log_metric):
        seen.append(completion)
        log_metric("loss", len(trainer_state.log_history))
        return sum(map(ord, completion)) % 7

    async def ranks(completions):
        return [sorted(completions).index(text) for text in completions]

    here, apart = (
        grpo(tiny_model, tmp_path / str(n), reward=[each, ranks], reward_workers=n) for n in (None, 3)
    )
    assert len(seen) == 2 * 3 * 4
    assert [row["logged/loss"] for row in training_rows(here)] == [0, 1]
    assert without_timings(here.history) == without_timings(apart.history)
    for name in ("samples.jsonl", "final/model.safetensors"):
        assert (tmp_path / "None" / name).read_bytes() == (tmp_path / "3" / name).read_bytes()


def test_a_classifier_rewards_the_label_that_is_named(command, tiny_model, tmp_path, capsys):
    judge, labels = tmp_path / "judge", {0: "RUDE", 1: "POLITE"}
    save_tiny_model(judge, "bert", auto_class=AutoModelForSequenceClassification, id2label=labels)
    assert command(PROMPTS[:2], "--reward", f"classifier:{judge}") == 2
    assert "RUDE, POLITE" in capsys.readouterr().err
    assert command(PROMPTS[:2], "--reward", f"classifier:{tiny_model}:LABEL_1") == 2
    assert "no trained head" in capsys.readouterr().err

    # No timeout applies to a model.
    assert command(PROMPTS[:2], "--reward", f"classifier:{judge}:POLITE", "--reward-timeout", "1e-6") == 0
    classify = pipeline("text-classification", str(judge), top_k=None, device="cpu")
    for row in read_rows(Path("run/samples.jsonl")):
        expected = {each["label"]: each["score"] for each in classify(row["completion"])[0]}
        assert row["reward"] == pytest.approx(expected["POLITE"], abs=1e-5)
        assert row["reward"] != pytest.approx(expected["RUDE"], abs=1e-5)
