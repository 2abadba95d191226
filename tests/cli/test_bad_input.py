import subprocess
import sys

import pytest
import transformers
from jobs import PROMPTS, write_rows

import burnish
from burnish.cli import main


@pytest.fixture
def flags(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "train.jsonl", PROMPTS)
    write_rows(tmp_path / "questions.jsonl", [{"question": "Why?", "answer": "1"}])
    write_rows(tmp_path / "unanswered.jsonl", [{"prompt": "Why?"}])
    (tmp_path / "broken.py").write_text("import not_installed\n")
    (tmp_path / "empty").mkdir()
    return {"--model": tiny_model, "--data": "train.jsonl", "--reward": "number", "--out": "run"}


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(
        transformers.PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("loaded")
    )


def command(flags):
    return [part for flag, value in flags.items() if value is not None for part in (flag, value)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"--stpes": "3"}, "Did you mean --steps?"),
        ({"--beta": "0.1"}, "--kl-coef"),
        ({"--steps": "many"}, "--steps"),
        ({"--steps": "0"}, "--steps should be greater than 0"),
        ({"--steps": "3", "--epochs": "1"}, "not both"),
        ({"--lr": "nan"}, "--lr should be a finite number"),
        ({"--preset": "dpo"}, "dapo"),
        ({"--group-size": "1"}, "2 or more"),
        ({"--data": None}, "--data is required"),
        ({"--data": "trian.jsonl"}, "trian.jsonl"),
        ({"--data": "questions.jsonl"}, "--column prompt=question"),
        ({"--data": "unanswered.jsonl"}, "no column 'answer'"),
        ({"--eval": "test=missing.jsonl"}, "missing.jsonl"),
        ({"--eval": "test=train.jsonl", "--best": "eval_tset_reward"}, "Did you mean eval_test_reward?"),
        ({"--best": "reward"}, "Add --eval"),
        ({"--model": "./no/such/model"}, "Cannot find the model"),
        ({"--model": "empty"}, "no config.json"),
        ({"--reward": "numbre"}, "number"),
        ({"--reward": "broken.py:score"}, "not_installed"),
        ({"--reward": "regex:("}, "regex"),
        ({"--device": "gpu"}, "names no device"),
        ({"--out": "train.jsonl"}, "Choose another --out"),
        ({"--out": "train.jsonl/run"}, "Choose another --out"),
    ],
)
def test_one_message_and_status_two_before_any_weights_load(
    changes, message, flags, no_weights, capsys, tmp_path
):
    assert main(["grpo", *command(flags | changes)]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ('method = "grpo"\nstpes = 3', "Did you mean 'steps'?"),
        ('method = "grop"', "Did you mean grpo?"),
        ("steps = 3", "names no method"),
        ("steps = ", "not valid TOML"),
        ('format = 99\nmethod = "grpo"', "Upgrade"),
    ],
)
def test_a_bad_recipe(recipe, message, flags, no_weights, capsys, tmp_path):
    (tmp_path / "recipe.toml").write_text(recipe)
    assert main(["run", "recipe.toml", *command(flags)]) == 2
    assert message in capsys.readouterr().err


def test_flags_override_a_recipe(flags, tmp_path):
    recipe = 'method = "grpo"\r\nepochs = 5\r\nmax-new-tokens = 2\r\ncolumn = {prompt = "question"}\r\n'
    (tmp_path / "recipe.toml").write_text(recipe, encoding="utf-8-sig")
    assert main(["run", "recipe.toml", *command(flags | {"--data": "questions.jsonl", "--steps": "1"})]) == 0
    (row,) = burnish.Run("run").history
    assert row["completions/max_length"] == 2


@pytest.mark.parametrize(
    "arguments", [["--help"], ["grpo", "--help-all"], ["grpo", "--stpes"], ["run", "-h"]]
)
def test_help_and_bad_flags_never_import_torch(arguments):
    script = f"import sys; from burnish.cli import main; main({arguments}); sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr
