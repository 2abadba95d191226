import contextlib
import itertools
import json
import os
import shutil
import signal
from unittest.mock import patch

import pytest
from jobs import PROMPTS, grpo, letters, training_rows, write_rows
from resuming import jobs, outcome

import burnish
from burnish.cli import main
from burnish.training import loop
from burnish.training.optimizer import Optimizer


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
    with signalled(loop.Trainer, "_update", 2):
        start(tiny_model, name, tmp_path / "run")
    with signalled(loop, "evaluate", 1):
        burnish.resume(tmp_path / "run")
    with signalled(Optimizer, "step", 1, signal.SIGTERM):
        burnish.resume(tmp_path / "run")
    assert outcome(burnish.resume(tmp_path / "run")) == expected


def test_a_signal_between_two_updates_waits_for_the_step_and_says_how_to_go_on(
    tiny_model, whole, tmp_path, capsys
):
    with signalled(loop.Trainer, "_update", 6, signal.SIGTERM) as caught:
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


def test_a_crash_while_a_checkpoint_is_replaced_loses_neither(copy, capsys):
    (copy.folder / "checkpoint-7").rename(copy.folder / ".checkpoint-7.replaced")
    (copy.folder / ".checkpoint-7.unfinished").mkdir()
    burnish.resume(copy)
    assert "from step 7" in capsys.readouterr().err and not list(copy.folder.glob(".checkpoint*"))


def test_a_checkpoint_holds_nothing_pickled(whole):
    suffixes = {path.suffix for path in whole.best.rglob("*") if path.is_file()}
    assert suffixes <= {".safetensors", ".json", ".toml", ".jinja"}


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
    assert "train.jsonl has changed" in capsys.readouterr().err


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


def test_a_closure_is_given_again(tiny_model, tmp_path):
    def closure(completion):
        return letters(completion)

    run = grpo(tiny_model, tmp_path, reward=closure)
    with pytest.raises(burnish.InputError, match=r"reward=\[\.\.\.\]"):
        burnish.resume(run, steps=3)
    assert "rewards/closure/mean" in burnish.resume(run, steps=3, reward=[closure]).history[2]


def test_a_moved_run_points_into_its_new_folder(copy, whole, tmp_path):
    burnish.resume(copy)
    assert str(whole.folder) not in (copy.folder / "config.toml").read_text()
    best = json.loads((copy.folder / "trainer_state.json").read_bytes())["best_model_checkpoint"]
    assert best == str(copy.best)


def test_what_is_no_run_is_refused(whole, tmp_path, capsys):
    assert main(["resume", str(tmp_path / "nothing")]) == main(["resume", str(whole.best)]) == 2
    assert f"Give the run itself: {whole.folder}" in capsys.readouterr().err
    assert not (tmp_path / "nothing").exists()
