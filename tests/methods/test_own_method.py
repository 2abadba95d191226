"""The example of a user's own method, run in each way that its page shows."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from architectures import assert_same_gradients
from harness import PAIRS, REWARDS, given_rewards, gradient_of, stock_model, token_logps, train
from jobs import HELD_OUT, PROMPTS, letters, read_rows, training_rows, write_rows

import burnish
from burnish.cli import main
from burnish.config.references import load_object

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/best_of_n.py"
PAGE = ROOT / "docs/own-method.md"


@pytest.fixture(scope="module")
def best_of_n():
    return load_object(f"{EXAMPLE}:BestOfN")


def shown(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)


def test_the_page_shows_the_example_as_it_is():
    assert shown("python")[0] == EXAMPLE.read_text()


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_it_imitates_the_best_of_each_group_that_is_not_flat(temperature, best_of_n, model):
    """Its loss names no temperature, and gets that of sampling."""
    settings = {"model": model, "max_new_tokens": 8, "top": 2, "temperature": temperature}
    (step,) = train(best_of_n.Settings, best_of_n, **settings, **given_rewards(REWARDS)).steps
    (update,), module = step.updates, stock_model(model)
    assert {(each.row, each.number) for each in update.sequences} == {(0, 1), (0, 3), (2, 1), (2, 3)}
    (-torch.cat([token_logps(module, each, temperature) for each in update.sequences]).mean()).backward()
    assert_same_gradients(update.gradient, gradient_of(module.named_parameters()))
    assert step.log["best_reward"] == pytest.approx(5.1 / 4)


def test_it_raises_held_out_reward(best_of_n, tiny_model, tmp_path):
    settings = {
        "data": PROMPTS,
        "eval": HELD_OUT,
        "reward": letters,
        "steps": 12,
        "max_new_tokens": 6,
        "lr": 1e-2,
    }
    run = burnish.train(best_of_n.Settings(model=tiny_model, out=tmp_path, **settings), method=best_of_n)
    assert run.history[-1]["eval_reward"] > run.history[0]["eval_reward"] + 0.3


def test_the_pages_recipe_takes_flags_and_resumes_from_anywhere(tiny_model, tmp_path, monkeypatch):
    recipe, out = tmp_path / "recipe.toml", tmp_path / "run"
    recipe.write_text(shown("toml")[0])
    flags = {"model": tiny_model, "data": write_rows(tmp_path / "rows.jsonl", PROMPTS), "out": out}
    flags |= {"reward": "regex:[a-z]", "steps": 1, "max-new-tokens": 4, "top": 3, "lora-rank": 2}
    monkeypatch.chdir(ROOT)
    assert not main(["run", str(recipe), *(f"--{name}={value}" for name, value in flags.items())])
    monkeypatch.chdir(tmp_path)
    rows = training_rows(burnish.resume(out, steps=2))
    assert [row["step"] for row in rows if "best_reward" in row] == [1, 2]
    assert "top = 3" in (out / "config.toml").read_text()


def test_its_settings_are_checked(best_of_n):
    given = {"model": "m", "data": "d.jsonl", "reward": "exact", "out": "o"}
    with pytest.raises(burnish.InputError, match="--top"):
        best_of_n.Settings(**given, top=0)
    with pytest.raises(burnish.InputError, match=r"Mine\.Settings"):
        burnish.train(burnish.GRPO(**given), method=best_of_n)


def test_the_pages_pair_method_raises_held_out_accuracy(tiny_model, tmp_path):
    names = {"burnish": burnish}
    exec(shown("python")[1], names)
    method = names["Ranking"]
    settings = method.Settings(model=tiny_model, data=PAIRS, eval=PAIRS, steps=5, lr=1e-2, out=tmp_path)
    history = burnish.train(settings, method=method).history
    assert history[0]["eval_accuracy"] < history[-1]["eval_accuracy"] == 1


def test_the_example_runs_as_a_script(tiny_model, tmp_path, monkeypatch):
    real, smaller = burnish.train, {"model": tiny_model, "out": str(tmp_path), "steps": 1, "batch_size": 2}
    monkeypatch.setattr(
        burnish, "train", lambda given, method: real(given.model_copy(update=smaller), method=method)
    )
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "eval_reward" in read_rows(tmp_path / "metrics.jsonl")[-1] and (tmp_path / "final").is_dir()


def test_a_reference_that_it_loads_itself_gives_no_gradient_by_rounding(model):
    class StayClose(burnish.OnlineMethod):
        def load(self, models):
            super().load(models)
            self.start = models.reference()

        def collect(self, groups):
            self.add_logps(groups, "start", self.start)
            return groups

        def loss(self, batch):
            return (self.policy.logps(batch) - batch["start"]).square()

    settings = {"model": model, "max_new_tokens": 8, "steps": 2, "replay_gb": 0.1}
    trace = train(StayClose.Settings, StayClose, **settings, **given_rewards(REWARDS))
    assert [step.log["grad_norm"] for step in trace.steps] == [0, 0]
