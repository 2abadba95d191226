import contextlib
import itertools
import json
import os
import random
import shutil
import signal
from unittest.mock import patch

import numpy as np
import pytest
import torch
from engines import TOKEN_BYTES, set_pages
from jobs import PROMPTS, grpo, read_rows, training_rows, write_rows
from resuming import jobs, outcome

import burnish
from burnish.cli import main
from burnish.rollout import Engine
from burnish.training import loop
from burnish.training.optimizer import Optimizer
from burnish.training.update import Updater


@contextlib.contextmanager
def signalled(owner, name, call, number=signal.SIGINT):
    """Send this process a signal when `owner.name` is called for the `call`th time."""
    real, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), number)
        return real(*arguments)

    with patch.object(owner, name, wrapper), pytest.raises((KeyboardInterrupt, SystemExit)) as caught:
        yield caught


def start(model, name, out, **changes):
    settings, values = jobs(model)[name]
    return burnish.train(settings(out=out, **values | changes))


@pytest.fixture(scope="module")
def whole(tiny_model, tmp_path_factory):
    return start(tiny_model, "grpo", tmp_path_factory.mktemp("whole"), save_every=1, keep=9)


@pytest.fixture
def copy(whole, tmp_path):
    return burnish.Run(shutil.copytree(whole.folder, tmp_path / "moved"))


@pytest.mark.parametrize("name", list(jobs("")))
def test_a_resumed_run_is_bit_identical(name, tiny_model, tmp_path):
    expected = outcome(start(tiny_model, name, tmp_path / "whole"))
    with signalled(Updater, "run", 2):
        start(tiny_model, name, tmp_path / "run")
    with signalled(loop, "evaluate", 1):
        burnish.resume(tmp_path / "run")
    with signalled(Optimizer, "step", 1, signal.SIGTERM):
        burnish.resume(tmp_path / "run")
    assert outcome(burnish.resume(tmp_path / "run")) == expected


def test_a_signal_between_two_updates_waits_for_the_step_and_says_how_to_go_on(
    tiny_model, whole, tmp_path, capsys
):
    with signalled(Updater, "run", 6, signal.SIGTERM) as caught:
        start(tiny_model, "grpo", tmp_path)
    assert caught.value.code == 143
    assert f"Step 2 is saved. To go on: burnish resume {tmp_path}" in capsys.readouterr().err
    assert main(["resume", str(tmp_path)]) == 0
    assert outcome(burnish.Run(tmp_path)) == outcome(whole)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_byte),
        ("resume/optimizer-00001.safetensors", lambda path: os.truncate(path, 100)),
        ("trainer_state.json", os.unlink),
        ("manifest.json", os.unlink),
        ("manifest.json", lambda path: os.truncate(path, 20)),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(name, damage, whole, copy, capsys):
    damage(copy.folder / "checkpoint-7" / name)
    burnish.resume(copy)
    printed = capsys.readouterr().err
    assert "checkpoint-7 is damaged" in printed and "from step 6" in printed
    assert outcome(copy) == outcome(whole) and (copy.folder / "damaged-checkpoint-7").is_dir()


def test_a_run_with_no_checkpoint_starts_again(whole, copy):
    for folder in [copy.final, *copy.folder.glob("checkpoint-*")]:
        shutil.rmtree(folder)
    assert outcome(burnish.resume(copy)) == outcome(whole)


def test_a_start_that_was_killed_before_its_config_was_written_can_be_made_again(whole, tiny_model, tmp_path):
    shutil.copytree(whole.folder / "data", tmp_path / "data")
    with pytest.raises(burnish.InputError, match="not an empty folder"):
        grpo(tiny_model, tmp_path)
    (tmp_path / ".config.toml.unfinished").touch()
    assert len(grpo(tiny_model, tmp_path).history) == 2


def test_a_finished_run_without_its_checkpoints_is_not_trained_over(copy):
    log = copy.history
    for folder in copy.folder.glob("checkpoint-*"):
        shutil.rmtree(folder)
    with pytest.raises(burnish.InputError, match=r"--model .*final"):
        burnish.resume(copy, steps=9)
    assert copy.history == log


def test_a_damaged_best_checkpoint_is_not_handed_out(tiny_model, tmp_path, capsys):
    def falling(completion, trainer_state):
        return -trainer_state.global_step

    run = grpo(tiny_model, tmp_path, eval=PROMPTS[:1], eval_every=1, reward=falling)
    flip_a_byte(run.folder / "checkpoint-1" / "model.safetensors")
    assert burnish.resume(run, steps=4, reward=falling).best.name == "checkpoint-3"
    assert "checkpoint-1 no longer counts as the best" in capsys.readouterr().err


def test_checkpoints_do_not_pile_up_on_a_machine_that_is_stopped_often(tiny_model, tmp_path):
    run = grpo(tiny_model, tmp_path, steps=1, keep=1)
    for _ in range(3):
        with signalled(Optimizer, "step", 1, signal.SIGTERM):
            burnish.resume(run, steps=9)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_reward_that_draws_random_numbers_resumes_too(workers, tiny_model, tmp_path):
    torch_draw = int if workers else lambda: float(torch.rand(()))  # Workers would take seconds to import it.

    def noisy(completion, trainer_state):
        noise = random.random() + np.random.random() + torch_draw()
        return noise + trainer_state.global_step

    changes = {"reward": noisy, "eval": PROMPTS[:1], "eval_every": 1}
    whole = grpo(tiny_model, tmp_path / "whole", **changes, reward_workers=min(workers, 1))
    callers_own = random.getstate()
    run = grpo(tiny_model, tmp_path / "run", **changes, reward_workers=workers, steps=1)
    assert outcome(burnish.resume(run, steps=2, reward=noisy)) == outcome(whole)
    assert random.getstate() == callers_own
    samples = read_rows(run.folder / "samples.jsonl")
    assert len({row["reward"] % 1 for row in samples if row["split"] == "train"}) == 24


def test_a_crash_while_a_checkpoint_is_replaced_loses_neither(copy, capsys):
    (copy.folder / "checkpoint-7").rename(copy.folder / ".checkpoint-7.replaced")
    (copy.folder / ".checkpoint-7.unfinished").mkdir()
    burnish.resume(copy)
    assert "from step 7" in capsys.readouterr().err and not list(copy.folder.glob(".checkpoint*"))


def test_steps_extends_a_finished_run_and_says_so(tiny_model, tmp_path, capsys):
    longer = grpo(tiny_model, tmp_path / "longer", steps=4)
    run = grpo(tiny_model, tmp_path / "run", steps=2)
    assert main(["resume", str(run.folder), "--steps", "4"]) == 0
    assert "ends at step 4, not 2" in capsys.readouterr().err
    assert outcome(run) == outcome(longer)
    assert main(["resume", str(run.folder), "--steps", "3"]) == 2
    assert outcome(burnish.resume(run)) == outcome(longer)


def test_the_rest_of_a_schedule_is_planned_anew(tiny_model, tmp_path):
    run = burnish.resume(grpo(tiny_model, tmp_path, lr_schedule="linear", lr=1e-3), steps=4)
    assert [row["learning_rate"] for row in training_rows(run)] == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])


def test_changed_data_is_refused_until_it_is_allowed(tiny_model, tmp_path, capsys):
    data, held_out = (write_rows(tmp_path / name, PROMPTS) for name in ("train.jsonl", "test.jsonl"))
    run = grpo(tiny_model, tmp_path / "run", data=data, eval=held_out)
    write_rows(tmp_path / "train.jsonl", [dict(reversed(row.items())) for row in PROMPTS])
    burnish.resume(run, steps=3)
    for name in ("train.jsonl", "test.jsonl"):
        write_rows(tmp_path / name, PROMPTS[1:])
    capsys.readouterr()
    assert main(["resume", str(run.folder), "--steps", "4"]) == 2
    assert "test.jsonl has changed" in capsys.readouterr().err and run.history[-1]["step"] == 3
    assert main(["resume", str(run.folder), "--steps", "4", "--allow-changed-data"]) == 0
    printed = capsys.readouterr()
    assert "train.jsonl has changed" in printed.err and "there is no verdict" in printed.out


def test_a_changed_setting_is_reported(copy, capsys):
    config = copy.folder / "config.toml"
    text = config.read_text()
    config.write_text(text.replace("lora_rank = 0", "lora_rank = 4"))
    with pytest.raises(burnish.InputError, match="lora_rank = 4"):
        burnish.resume(copy)
    config.write_text(text.replace("lr = 0.003", "lr = 0.001"))
    burnish.resume(copy, steps=8)
    assert "--lr was 0.003 until now" in capsys.readouterr().err
    assert training_rows(copy)[-1]["learning_rate"] == 0.001


def test_a_setting_edited_during_the_run_is_reported_when_it_applies(tiny_model, tmp_path, capsys):
    def editing(completion):
        config = tmp_path / "config.toml"
        config.write_text(config.read_text().replace("lr = 0.01", "lr = 0.5"))
        return 0

    burnish.resume(grpo(tiny_model, tmp_path, reward=editing), steps=3, reward="number")
    printed = capsys.readouterr().err
    assert "--lr was 0.01 until now" in printed and "--reward was" in printed


def test_a_closure_is_given_again_and_keeps_its_own_state(tiny_model, tmp_path, capsys):
    seen = []

    def closure(completion):
        seen.append(completion)
        return len(seen)

    with signalled(Optimizer, "step", 1):
        grpo(tiny_model, tmp_path, reward=closure)
    assert f"To go on: burnish.resume({str(tmp_path)!r}, reward=[...])" in capsys.readouterr().err
    with pytest.raises(burnish.InputError, match=r"reward=\[\.\.\.\]"):
        burnish.resume(tmp_path)
    run = burnish.resume(tmp_path, reward=[closure])
    assert [row["rewards/closure/mean"] for row in run.history] == [6.5, 18.5]


def test_a_moved_run_points_into_its_new_folder(copy, whole, tmp_path):
    burnish.resume(copy)
    assert str(whole.folder) not in (copy.folder / "config.toml").read_text()
    best = json.loads((copy.folder / "trainer_state.json").read_bytes())["best_model_checkpoint"]
    assert best == str(copy.best)


def test_what_is_no_run_is_refused(whole, tmp_path, capsys):
    assert main(["resume", str(tmp_path / "nothing")]) == main(["resume", str(whole.best)]) == 2
    assert f"Give the run itself: {whole.folder}" in capsys.readouterr().err
    assert not (tmp_path / "nothing").exists()


def test_an_edited_kl_weight_applies_to_rlhf(tiny_model, tmp_path):
    run, config = start(tiny_model, "rloo", tmp_path, steps=1, reward_workers=0), tmp_path / "config.toml"
    config.write_text(config.read_text().replace("kl_coef = 0.05", "kl_coef = 0.2"))
    assert [row["objective/kl_coef"] for row in training_rows(burnish.resume(run, steps=2))] == [0.05, 0.2]


def test_a_run_in_which_rows_give_way_resumes_bit_identical(tiny_model, tmp_path, monkeypatch):
    set_pages(monkeypatch, 4)
    real, recomputed = Engine.generate, []

    def generate(engine, *arguments, **options):
        completions = real(engine, *arguments, **options)
        recomputed.append(engine.usage.recomputed_tokens)
        return completions

    monkeypatch.setattr(Engine, "generate", generate)
    settings = {"steps": 3, "max_new_tokens": 24, "cache_gb": 120 * TOKEN_BYTES / 1e9}
    whole = start(tiny_model, "grpo", tmp_path / "whole", **settings)
    with signalled(Optimizer, "step", 1):
        start(tiny_model, "grpo", tmp_path / "stopped", **settings)
    assert outcome(burnish.resume(tmp_path / "stopped")) == outcome(whole) and any(recomputed)
