import errno
import itertools
import math
import os
import resource
import signal
import time
from unittest.mock import patch

import pytest
import torch
from jobs import HELD_OUT, PROMPTS, grpo, letters
from resuming import outcome
from safetensors.torch import load_file

import burnish
from burnish.cli import main
from burnish.methods.grpo import GRPOMethod
from burnish.runtime.models import Models
from burnish.training.saving import logbook


def poisoned(steps, only_gradient=False):
    real = GRPOMethod.loss

    def loss(method, batch):
        value = real(method, batch)
        if method.runtime.state.global_step + 1 not in steps:
            return value
        return value + (value - value.detach()).sqrt() if only_gradient else value * math.nan

    return patch.object(GRPOMethod, "loss", loss)


def weights(folder):
    return torch.cat([each.flatten() for each in load_file(folder / "model.safetensors").values()])


@pytest.mark.parametrize("only_gradient", [False, True])
def test_a_non_finite_update_is_skipped_and_reported(only_gradient, tiny_model, tmp_path, capsys):
    with poisoned({2}, only_gradient):
        run = grpo(tiny_model, tmp_path, steps=3, save_every=1, keep=3)
    first, second, third = (weights(tmp_path / f"checkpoint-{step}") for step in (1, 2, 3))
    assert torch.equal(first, second) and not torch.equal(second, third) and third.isfinite().all()
    printed = capsys.readouterr()
    assert "Step 2: the loss or gradient is not finite" in printed.err and "not finite: 1." in printed.out
    assert [row.get("skipped_updates", 0) for row in run.history] == [0, 1, 0]


def test_a_streak_of_them_halts_with_the_last_good_weights_kept(tiny_model, tmp_path):
    with poisoned(range(3, 99)), pytest.raises(burnish.BurnishError, match="5 updates in a row") as caught:
        grpo(tiny_model, tmp_path, steps=20, save_every=1, keep=1)
    assert caught.value.exit_status == 1 and "burnish resume" in str(caught.value)
    assert torch.equal(weights(tmp_path / "checkpoint-2"), weights(tmp_path / "checkpoint-7"))
    # Nothing tells whether step 2's weights or the later data are at fault, so step 1's are kept too.
    assert "after step 1 to go back" in str(caught.value) and (tmp_path / "checkpoint-1").is_dir()


@pytest.mark.parametrize("save_every", [1, 99])
@pytest.mark.parametrize("lr", ["1e37", "1e300"])
def test_an_update_that_blows_up_never_costs_the_good_weights(lr, save_every, tiny_model, tmp_path):
    grpo(tiny_model, tmp_path, save_every=save_every, keep=1)
    good, config = weights(tmp_path / "checkpoint-2"), tmp_path / "config.toml"
    config.write_text(config.read_text().replace("lr = 0.01", f"lr = {lr}"))
    with pytest.raises(burnish.BurnishError, match="not finite"):
        burnish.resume(tmp_path, steps=20)
    assert torch.equal(weights(tmp_path / "checkpoint-2"), good)
    assert all(weights(folder).isfinite().all() for folder in tmp_path.glob("checkpoint-*"))


def test_rewards_that_keep_failing_halt_the_run_saved(tiny_model, tmp_path):
    def flaky(completion, trainer_state):
        if trainer_state.global_step >= 2:
            raise ConnectionError("the judge is away")
        return letters(completion)

    with pytest.raises(burnish.BurnishError, match=r"3 batches in a row.*judge is away.*Step 4 is saved"):
        grpo(tiny_model, tmp_path, steps=9, reward=flaky)
    run = burnish.resume(tmp_path, reward=letters)
    assert [row["reward_failures"] for row in run.history] == [0, 0, 12, 12, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_crash_inside_a_step_saves_the_one_before(error, tiny_model, tmp_path):
    real = GRPOMethod.loss

    def loss(method, batch):
        if method.runtime.state.global_step == 2:
            raise error
        return real(method, batch)

    with patch.object(GRPOMethod, "loss", loss), pytest.raises(error):
        grpo(tiny_model, tmp_path / "run", steps=4)
    assert (tmp_path / "run" / "checkpoint-2").is_dir()
    assert outcome(burnish.resume(tmp_path / "run")) == outcome(grpo(tiny_model, tmp_path / "whole", steps=4))


def test_a_disk_that_fills_in_a_save_costs_only_the_steps_since_the_last(tiny_model, tmp_path):
    expected, limits = (
        outcome(grpo(tiny_model, tmp_path / "whole", steps=4)),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    real, saves = Models.save, itertools.count()

    def save(models, folder):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000 if next(saves) else limits[0], limits[1]))
        try:
            real(models, folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with (
        patch.object(Models, "save", save),
        pytest.raises(burnish.BurnishError, match=r"Make room.*Step 2 is"),
    ):
        grpo(tiny_model, tmp_path / "run", steps=4, save_every=2, keep=1)
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-2"]
    assert outcome(burnish.resume(tmp_path / "run")) == expected


def test_a_disk_that_fills_in_the_middle_of_a_line(tiny_model, tmp_path):
    real = logbook.append_lines

    def append(path, rows):
        rows = list(rows)
        if all(row["step"] < 3 for row in rows):
            return real(path, rows)
        with path.open("a") as file:
            file.write('{"step": 3, "spl')
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        patch.object(logbook, "append_lines", append),
        pytest.raises(burnish.BurnishError, match="No space left"),
    ):
        grpo(tiny_model, tmp_path / "run", steps=4, save_every=2)
    assert outcome(burnish.resume(tmp_path / "run")) == outcome(grpo(tiny_model, tmp_path / "whole", steps=4))


def test_a_second_ctrl_c_leaves_without_saving(tiny_model, tmp_path):
    def interrupting(completion, trainer_state):
        if trainer_state.global_step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return letters(completion)

    def slow_save(*_):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)
        pytest.fail("the save went on")

    handler = signal.getsignal(signal.SIGINT)
    with patch.object(Models, "save", slow_save), pytest.raises(KeyboardInterrupt):
        grpo(tiny_model, tmp_path, reward=interrupting)
    assert not list(tmp_path.glob("*checkpoint*")) and signal.getsignal(signal.SIGINT) is handler


def test_checkpoints_are_taken_by_time_too(tiny_model, tmp_path):
    grpo(tiny_model, tmp_path, steps=3, save_minutes=1e-9, keep=9)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 3


def test_a_folder_that_a_live_run_uses_is_refused(tiny_model, tmp_path, capsys):
    real, statuses = GRPOMethod.gather, []

    def gather(method, draw):
        statuses.append(main(["resume", str(tmp_path)]))
        statuses.append(main(["run", str(tmp_path / "config.toml")]))
        return real(method, draw)

    with patch.object(GRPOMethod, "gather", gather):
        grpo(tiny_model, tmp_path, steps=1, reward="number")
    assert statuses == [2, 2] and "in use by a live run" in capsys.readouterr().err


def test_a_step_whose_rows_are_all_unusable_is_counted_and_passed(tiny_model, tmp_path):
    run = grpo(tiny_model, tmp_path, data=[PROMPTS[0], {"prompt": "x" * 600}], batch_size=1)
    assert sorted(row.get("skipped_rows", 0) for row in run.history) == [0, 1]


def test_held_out_prompts_that_are_trained_on_are_reported(tiny_model, tmp_path, capsys):
    grpo(tiny_model, tmp_path, steps=1, eval=[*HELD_OUT[:3], PROMPTS[5]])
    assert "1 of the 4 prompts" in capsys.readouterr().err


def test_a_row_that_the_template_rejects_midway_is_skipped(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("burnish.runtime.inputs.ROWS_CHECKED", 1)
    template = tmp_path / "picky.jinja"
    template.write_text(
        "{{ raise_exception('Too rude') if messages[0].content == 'Bah' else messages[0].content }}"
    )
    rows = [{"prompt": "Hello"}, {"prompt": "Bah"}]
    run = grpo(tiny_model, tmp_path / "run", data=rows, batch_size=2, steps=1, chat_template=str(template))
    assert run.history[-1]["skipped_rows"] == 1
    assert "Too rude" in capsys.readouterr().err
