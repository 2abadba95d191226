"""What a release has offered or written keeps working."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from cluster import assert_same_up_to_rounding

import burnish
from burnish.cli import main
from burnish.config.recipe import FORMAT, read_recipe

HERE = Path(__file__).parent


def test_the_public_api_and_the_flags_are_as_recorded():
    recorded = set((HERE / "surface.txt").read_text().splitlines())
    present = set(runpy.run_path(str(HERE / "surface.py"))["surface"]())
    assert not recorded - present, "These are kept for good."
    assert not present - recorded, "To keep these for good, run tests/released/surface.py."


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_opens_and_resumes(number, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / f"format-{number}", tmp_path / "copy"))
    run = burnish.Run("run")
    stored = run.history
    assert run.best.name == "checkpoint-2" and burnish.diagnose(run).method == "ppo"
    for command in ("samples run", "eval run", "export run --out exported", "report run"):
        assert main(command.split()) == 0

    assert burnish.resume(run, steps=4).history[: len(stored)] == stored
    # Its config.toml is a recipe too, and from the start it comes to the same.
    assert main(["run", "run/config.toml", "--out", "again", "--eval-every", "2"]) == 0
    assert_same_up_to_rounding(run, burnish.Run("again"))


def test_the_first_format_is_known_to_have_trained_on_its_prompts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(HERE / "format-1", tmp_path / "copy"))
    assert main(["eval", "run", "--data", "train.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["on_trained_rows"]


def test_the_first_formats_default_rate_is_kept_for_the_same_weights_only(tmp_path):
    text = (HERE / "format-1/run/config.toml").read_text().replace("lr = 0.01", "lr = 1e-06")
    (tmp_path / "config.toml").write_text(text)
    recipe = read_recipe(tmp_path / "config.toml")
    assert recipe.changed({"steps": 9})["lr"] == 1e-6 and "lr" not in recipe.changed({"lora_rank": 4})
