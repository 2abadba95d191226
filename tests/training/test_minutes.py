"""A run that is measured in minutes, on a clock that gives each step a known time."""

import json
import math
import tomllib
from collections import Counter

import pytest
from jobs import HELD_OUT, PROMPTS, grpo, training_rows, write_rows
from resuming import outcome

import burnish
from burnish.cli import main
from burnish.errors import InputError
from burnish.runlog.run import read_lines
from burnish.runtime.timer import Timer
from burnish.training.length import Spent
from burnish.training.loop import Trainer


class Killed(BaseException):
    pass


@pytest.fixture
def clock(monkeypatch):
    """Sets the seconds of a step, as a function of how many were made before it."""

    def set_clock(seconds):
        def step(trainer):
            taken = seconds(trainer.state.global_step)
            with monkeypatch.context() as patch:
                patch.setattr(Timer, "lap", lambda _: {"other": taken})
                take_step(trainer)

        monkeypatch.setattr(Trainer, "_step", step)

    take_step = Trainer._step
    return set_clock


def timed(model, out, **changes):
    return grpo(model, out, **{"steps": None, "minutes": 1, "lr_schedule": "linear"} | changes)


def spent(run):
    return sum(row["step_time"] for row in training_rows(run))


def config_of(run):
    return tomllib.loads((run.folder / "config.toml").read_text())


@pytest.mark.parametrize(
    "seconds",
    [lambda _: 3.0, lambda n: 1.5 + n / 4, lambda n: max(8.0 - n, 2), lambda n: 2.0 if n else 25.0],
    ids=["steady", "slowing", "quickening", "slow start"],
)
def test_it_takes_its_minutes_and_the_schedule_ends_with_them(tiny_model, tmp_path, clock, seconds):
    clock(seconds)
    run = timed(tiny_model, tmp_path / "run", eval=HELD_OUT)
    rows = training_rows(run)
    assert spent(run) == pytest.approx(60, abs=rows[-1]["step_time"])
    assert rows[0]["learning_rate"] == 1e-2 and rows[-1]["learning_rate"] < 2.2e-2 / len(rows)
    assert config_of(run)["steps"] == len(rows) == run.history[-1]["step"]
    assert "eval_reward" in run.history[-1] and run.final.exists()


def test_a_step_longer_than_the_budget_is_the_only_one(tiny_model, tmp_path, clock):
    clock(lambda _: 100.0)
    assert len(training_rows(timed(tiny_model, tmp_path / "run"))) == 1


def test_a_run_that_was_resumed_is_repeated_bit_for_bit_on_another_clock(tiny_model, tmp_path, clock):
    def dying(step):
        if step == 7:
            raise Killed
        return 2.0 + step / 2

    clock(dying)
    with pytest.raises(Killed):
        timed(tiny_model, tmp_path / "run", save_every=3, eval=HELD_OUT)
    clock(lambda _: 4.0)
    run = burnish.resume(tmp_path / "run")
    assert spent(run) == pytest.approx(60, abs=2)

    clock(lambda _: 20.0)
    recipe = str(run.folder / "config.toml")
    assert not main(["run", recipe, "--out", str(tmp_path / "again")])
    assert outcome(burnish.Run(tmp_path / "again")) == outcome(run)
    assert config_of(burnish.Run(tmp_path / "again"))["pace"] == config_of(run)["pace"]

    assert not main(["run", recipe, "--out", str(tmp_path / "wider"), "--batch-size", "4"])
    assert len(training_rows(burnish.Run(tmp_path / "wider"))) == 3


def test_a_finished_run_stays_finished_until_it_is_given_more(tiny_model, tmp_path, clock):
    clock(lambda _: 20.0)
    run = timed(tiny_model, tmp_path / "run")
    for more, steps in [({}, 3), ({"minutes": 2}, 6), ({}, 6), ({"steps": 7}, 7), ({"minutes": 3}, 9)]:
        assert len(training_rows(burnish.resume(run.folder, **more))) == steps == config_of(run)["steps"]
    assert config_of(run)["minutes"] == 3
    path = run.folder / "config.toml"
    path.write_text(path.read_text().replace("minutes = 3.0", "minutes = 4"))
    assert len(training_rows(burnish.resume(run.folder))) == 12


@pytest.mark.parametrize("has_times", [True, False])
def test_a_run_of_steps_goes_on_to_so_many_minutes_in_all(
    tiny_model, tmp_path, clock, monkeypatch, has_times
):
    clock(lambda _: 10.0)
    with monkeypatch.context() as patch:
        if not has_times:  # As in a checkpoint of format 1.
            patch.setattr(Spent, "count_step", lambda *_: None)
        run = grpo(tiny_model, tmp_path / "run", lr_schedule="linear")
    assert spent(burnish.resume(run.folder, minutes=1)) == 60
    clock(lambda _: 30.0)
    assert not main(["run", str(run.folder / "config.toml"), "--out", str(tmp_path / "again")])
    assert outcome(burnish.Run(tmp_path / "again"))[1] == outcome(run)[1]


def test_a_restart_keeps_the_interval_of_evaluations(tiny_model, tmp_path, clock, monkeypatch):
    def dying(step):
        if step == 13:
            raise Killed
        return 2.0

    monkeypatch.setattr("burnish.launcher.restarts", lambda: True)
    data = write_rows(tmp_path / "many.jsonl", [{"prompt": f"Say {n}"} for n in range(900)])
    settings = {"data": data, "eval": HELD_OUT, "max_new_tokens": 2}
    clock(dying)
    with pytest.raises(Killed):
        timed(tiny_model, tmp_path / "run", **settings)
    clock(lambda _: 2.0)
    run = timed(tiny_model, tmp_path / "run", **settings)
    assert [row["step"] for row in run.history if "eval_reward" in row] == [0, 10, 20, 30]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"steps": 3}, "--steps or --minutes"),
        ({"epochs": 1}, "--epochs or --minutes"),
        ({"minutes": 0}, "greater than 0"),
        ({"pace": "fast"}, "--pace is what"),
        ({"minutes": None, "pace": "1.0 minutes: 0/3 3/3"}, "--pace is what"),
    ],
)
def test_it_is_refused_beside_another_length(tiny_model, tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        timed(tiny_model, tmp_path / "run", **given)


@pytest.mark.parametrize(
    ("given", "settled"),
    [
        ({}, (True, 2)),
        ({"adapt_batch": False, "oversample": 1}, (False, 1)),
        ({"batch_size": 8}, (False, 2)),
        ({"preset": "dapo"}, (True, 1)),
        ({"normaliser": "token"}, (True, 1)),
        ({"group_size": 8}, (True, 1)),
        ({"kl_coef": 0.1}, (True, 1)),
        ({"passes": 2}, (True, 1)),
        ({"max_new_tokens": 32}, (True, 1)),
        ({"lr": 1e-5}, (False, 1)),
        ({"minutes": None, "steps": 1}, (False, 1)),
    ],
)
def test_only_a_run_that_is_left_free_sizes_its_own_steps(given, settled, tiny_model, tmp_path, clock):
    clock(lambda _: 100.0)
    job = {"model": tiny_model, "data": PROMPTS, "reward": "regex:a", "max_new_tokens": 33, "device": "cpu"}
    run = burnish.train(burnish.GRPO(**job | {"minutes": 1} | given, out=tmp_path / "run"))
    assert (config_of(run)["adapt_batch"], config_of(run)["oversample"]) == settled


def test_steps_that_size_themselves_are_resumed_and_repeated_bit_for_bit(
    tiny_model, tmp_path, clock, monkeypatch
):
    def dying(step):
        if step == 3:
            raise Killed
        return 8.0

    monkeypatch.setattr("burnish.methods.step_size.STEP_TOKENS", 70)
    monkeypatch.setattr("burnish.config.grpo.SHORT_TOKENS", 2)
    job = {
        "model": tiny_model,
        "data": PROMPTS,
        "reward": "regex:[a-k]",
        "max_new_tokens": 4,
        "device": "cpu",
    }
    clock(dying)
    with pytest.raises(Killed):
        burnish.train(burnish.GRPO(**job, minutes=1, save_every=2, out=tmp_path / "run"))
    clock(lambda _: 8.0)
    run = burnish.resume(tmp_path / "run")
    rows = Counter(each["step"] for each in read_lines(run.folder / "samples.jsonl"))
    assert len(set(rows.values())) > 1
    assert any(row["completions/dropped_ratio"] for row in training_rows(run))
    assert main(["run", str(run.folder / "config.toml"), "--out", str(tmp_path / "again")]) == 0
    assert outcome(burnish.Run(tmp_path / "again")) == outcome(run)


@pytest.mark.parametrize(
    "given",
    [
        {"steps": 3},
        {"steps": 4},
        {"epochs": 2},
        {"minutes": 1},
        {"steps": 5, "adapt_batch": True},
        {"steps": 2, "resample": 2, "reward": "regex:never"},
    ],
)
def test_the_logged_epochs_are_those_that_the_run_began(given, tiny_model, tmp_path, clock):
    clock(lambda _: 20.0)
    rows = [{"prompt": f"Row {number}"} for number in range(10)]
    job = {"model": tiny_model, "data": rows, "reward": "regex:[a-k]", "max_new_tokens": 2, "batch_size": 4}
    run = burnish.train(burnish.GRPO(**job | given, out=tmp_path / "run"))
    state = json.loads((run.folder / "trainer_state.json").read_bytes())
    assert state["num_train_epochs"] == math.ceil(state["epoch"])


def test_the_command_line_can_keep_steps_from_adapting(tiny_model, tmp_path, clock):
    clock(lambda _: 100.0)
    data, out = write_rows(tmp_path / "rows.jsonl", PROMPTS), tmp_path / "run"
    job = ["--model", tiny_model, "--data", data, "--reward", "regex:a", "--max-new-tokens", 2, "--out", out]
    assert main(["grpo", *map(str, job), "--minutes", "1", "--no-adapt-batch"]) == 0
    assert len(list(read_lines(out / "samples.jsonl"))) == 64


def test_oversampling_is_refused_where_no_answer_can_be_long():
    with pytest.raises(InputError, match="--oversample acts only on answers of over 32 tokens"):
        burnish.GRPO(model="m", data="d", out="o", reward="exact", oversample=2, max_new_tokens=32)


def test_adapting_the_batch_needs_a_length_that_is_not_in_rows():
    with pytest.raises(InputError, match="--adapt-batch needs a length in --minutes or --steps"):
        burnish.GRPO(model="m", data="d", out="o", reward="exact", adapt_batch=True)
