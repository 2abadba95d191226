"""What a user's file comes to in a whole run."""

from pathlib import Path

import pytest
from jobs import grpo, read_rows

from burnish.cli import main


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "seven"),
    [
        ("a.csv", "Prompt,answer\nBond?,007\n3 + 4?,7\n", "7"),
        ("a.jsonl", '{"Prompt": "Bond?", "answer": "007"}\n{"Prompt": "3 + 4?", "answer": 7}\n', 7),
    ],
    ids=["csv", "jsonl"],
)
def test_the_reward_gets_the_prompt_and_the_answer_as_typed(tiny_model, name, content, seven):
    def as_typed(completion, answer):
        return {repr("007"): 1.0, repr(seven): 2.0}.get(repr(answer), 0.0)

    Path(name).write_text(content)
    grpo(tiny_model, "run", data=name, reward=as_typed, steps=1)
    samples = read_rows(Path("run/samples.jsonl"))
    assert {(sample["prompt"], sample["reward"]) for sample in samples} == {("Bond?", 1), ("3 + 4?", 2)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,1\n", "has no column 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "answer": 1}\n{"answer": 2}\n', "a.jsonl line 2 has no column 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "answer": 1}\n\n{"prompt": "b\n', "a.jsonl line 3 is not valid JSON"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc, d,2\n', "a.csv line 4 has 3 cells"),
    ],
)
def test_a_missing_prompt_or_a_broken_line_stops_the_command(tiny_model, capsys, name, content, message):
    Path(name).write_text(content)
    assert main(["grpo", "--model", tiny_model, "--data", name, "--reward", "exact", "--out", "run"]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not Path("run/metrics.jsonl").exists()


def test_evaluation_prompts_in_the_training_data_are_reported(tiny_model, capsys):
    Path("train.txt").write_text("One?\nTwo?\n")
    Path("test.json").write_text('[\n"Three?",\n"Two?"\n]')
    flags = ["--data", "train.txt", "--eval", "test.json", "--reward", "regex:a", "--max-new-tokens", "2"]
    assert main(["grpo", "--model", tiny_model, *flags, "--out", "run", "--dry-run"]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "1 of the 2 prompts in test.json also stand in the training data" in said
    assert "test.json line 3" in said
