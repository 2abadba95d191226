"""A run stays the run that it was, whatever happens to the files around it."""

import itertools
import json
import shutil
import tomllib
from types import SimpleNamespace

import pytest
import torch
from jobs import HELD_OUT, PROMPTS, grpo, training_rows, write_rows
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tiny import save_tiny_model

import burnish
from burnish.cli import main
from burnish.methods.grpo import GRPOMethod
from burnish.methods.sft import SFTMethod
from burnish.rewards.versions import version_of
from burnish.training.job import default_rate
from burnish.training.optimizer import lr_factor

LENGTH = "def size(completion):\n    from helper import BONUS\n\n    return len(completion) + BONUS\n"


def config_of(folder):
    return tomllib.loads((folder / "config.toml").read_text())


def edit(run, old, new):
    path = run.folder / "config.toml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def exported(run, out):
    assert main(["export", str(run.folder), "--out", str(out), "--checkpoint", "last"]) == 0
    return load_file(out / "model.safetensors")


def small(model, out, **changes):
    return grpo(model, out, **{"reward": "regex:[a-m]", "eval": HELD_OUT[:2], "steps": 1} | changes)


@pytest.mark.parametrize(
    "command", ["export --out exported", "eval --no-vs-base", "resume --steps 2", "chat"]
)
def test_an_adapter_is_never_put_on_other_weights(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small(save_tiny_model(tmp_path / "base"), "run", lora_rank=2)
    save_tiny_model(tmp_path / "base", seed=1)
    assert main([*command.split(), "run"]) == 2
    assert "no longer has the weights that the run was trained with" in capsys.readouterr().err


def test_a_replaced_base_matters_only_where_it_is_read(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    free, tied = small(base, tmp_path / "free"), small(base, tmp_path / "tied", kl_coef=0.1)
    save_tiny_model(base, seed=1)
    assert main(["resume", str(tied.folder), "--steps", "2"]) == main(["eval", str(free.folder)]) == 2
    assert main(["resume", str(free.folder), "--steps", "2"]) == 0
    assert main(["eval", str(free.folder), "--no-vs-base"]) == 0


def test_a_base_that_has_moved_is_found_where_the_config_says(tmp_path):
    run = small(save_tiny_model(tmp_path / "old"), tmp_path / "run", lora_rank=2)
    before = exported(run, tmp_path / "before")
    (tmp_path / "old").rename(tmp_path / "new")
    edit(run, f"{tmp_path}/old", f"{tmp_path}/new")
    torch.testing.assert_close(exported(run, tmp_path / "after"), before, rtol=0, atol=0)
    assert main(["eval", str(run.folder)]) == 0
    adapter = json.loads((burnish.resume(run, steps=2).final / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(tmp_path / "new")


@pytest.mark.parametrize("part", ["final", "checkpoint-1"])
def test_going_on_with_one_run_leaves_another_its_base(part, tiny_model, tmp_path):
    first = small(tiny_model, tmp_path / "a", eval={}, keep=1)
    second = small(first.folder / part, tmp_path / "b", lora_rank=2)
    before = exported(second, tmp_path / "before")
    burnish.resume(first, steps=3)
    torch.testing.assert_close(exported(second, tmp_path / "after"), before, rtol=0, atol=0)
    merged = AutoPeftModelForCausalLM.from_pretrained(second.final).merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), before)

    shutil.rmtree(first.folder)
    moved = burnish.Run(second.folder.rename(tmp_path / "moved"))
    torch.testing.assert_close(exported(moved, tmp_path / "later"), before, rtol=0, atol=0)
    assert len(training_rows(burnish.resume(moved, steps=2))) == 2


def test_a_users_files_outlive_a_resume(tiny_model, tmp_path):
    run = small(tiny_model, tmp_path, eval={}, keep=1)
    (run.final / "notes").mkdir()
    own = ["final/notes/a.txt", "final/README.md", "checkpoint-1/scores.csv"]
    for name in [*own, "final/chat_template.jinja"]:
        (tmp_path / name).write_text("mine")
    burnish.resume(run, steps=3)
    assert [(tmp_path / name).read_text() for name in [*own, "final/chat_template.jinja.old-1"]] == [
        "mine"
    ] * 4
    assert len(list(run.final.glob("*.old-*"))) == 1


@pytest.mark.parametrize(("bonus", "is_changed"), [("0  # None for now.", False), ("100", True)])
def test_scores_are_not_compared_across_an_edited_reward(bonus, is_changed, tiny_model, tmp_path, capsys):
    (tmp_path / "length.py").write_text(LENGTH), (tmp_path / "helper.py").write_text("BONUS = 0")
    run = small(tiny_model, tmp_path / "run", reward=f"{tmp_path}/length.py:size", eval=HELD_OUT, lr=0)
    (tmp_path / "helper.py").write_text(f"BONUS = {bonus}")
    capsys.readouterr()
    burnish.resume(run, steps=2)
    said = capsys.readouterr()
    assert "No change beyond noise: +0.000" in said.out
    assert ("since step 1" in said.out) == ("the reward 'size' has changed" in said.err) == is_changed
    progress = [each for each in burnish.diagnose(run).progress if each.key == "eval_reward"]
    assert [each.before for each in progress] == [each.after for each in progress] != []


def test_a_function_given_again_is_known_by_its_code_and_what_it_holds():
    def scaled(by):
        calls = []
        if not by:
            unset = 1
        return lambda completion: calls.append(1) or by * len(completion) or unset

    used = scaled(2)
    used("a")
    assert version_of(used) == version_of(scaled(2)) != version_of(scaled(3))


@pytest.mark.parametrize("command", [["eval"], ["resume"], ["run", "--out", "again"]])
def test_a_folder_from_elsewhere_runs_no_code_until_it_is_allowed(
    command, tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    code = tmp_path / "theirs.py"
    code.write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\ndef size(completion):\n    return len(completion)\n"
    )
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "their-machine"))
    small(tiny_model, "made", reward=f"{code}:size")
    (tmp_path / "ran").unlink(), shutil.copytree("made", "sent")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "our-machine"))
    words = [command[0], "sent/config.toml" if command[0] == "run" else "sent", *command[1:]]
    assert main(words) == 2 and "--trust-remote-code" in capsys.readouterr().err
    assert main(["eval", "sent", "--reward", "regex:a"]) == 0 and not (tmp_path / "ran").exists()
    assert main([*words, "--trust-remote-code"]) == 0 and (tmp_path / "ran").exists()
    assert main(["eval", "sent", "--no-vs-base"]) == 0

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a-new-container"))
    assert main(["resume", "made"]) == 0


def test_a_copy_of_settings_works_out_again_what_was_not_given():
    base = {"model": "M", "data": "d", "out": "o"}
    settings = burnish.GRPO(reward="number", clip_low=0.1, steps=3, **base)
    expected = burnish.GRPO(reward="number", clip_low=0.1, epochs=2, preset="gspo", **base)
    assert settings.model_copy(update={"preset": "gspo", "epochs": 2}) == expected
    assert expected.ratio_level == "sequence"
    assert burnish.DPO(**base).model_copy(update={"loss": "simpo"}).beta == 2
    with pytest.raises(burnish.InputError, match="no setting 'presett'"):
        settings.model_copy(update={"presett": "gspo"})


def test_a_runs_config_as_a_recipe_works_out_again_what_was_not_given(tiny_model, tmp_path, capsys):
    run = small(tiny_model, tmp_path / "a", lr=None, steps=None, batch_size=12)
    assert "Learning rate 3e-05, falling to a third" in capsys.readouterr().err
    flags = ["--lora-rank", "2", "--batch-size", "6"]
    edit(run, 'preset = "dapo"', 'preset = "gspo"')
    assert main(["run", str(run.folder / "config.toml"), *flags, "--out", str(tmp_path / "b")]) == 0
    again = config_of(tmp_path / "b")
    assert (again["lr"], again["steps"], again["ratio_level"]) == (1e-4, 2, "sequence")
    edit(run, "lr = 3e-05", "lr = 0.002")
    assert main(["run", str(run.folder / "config.toml"), *flags, "--out", str(tmp_path / "c")]) == 0
    assert config_of(tmp_path / "c")["lr"] == 0.002


def test_a_resumed_run_keeps_the_rate_that_it_worked_out(tiny_model, tmp_path, monkeypatch):
    run = small(tiny_model, tmp_path, lr=None, lr_boost=1)
    monkeypatch.setattr(GRPOMethod, "default_lr", 0.5)
    rates = [row["learning_rate"] for row in training_rows(burnish.resume(run, steps=2))]
    assert rates == pytest.approx([3e-5, 3e-5 * 0.8**0.5])


@pytest.mark.parametrize(
    ("given", "settled"),
    [
        ({}, (3e-5, "settling", 0.5, 3)),
        ({"adam_beta1": 0.9, "lr_boost": 1}, (3e-5, "settling", 0.9, 1)),
        ({"temperature": 1.3}, (3e-5, "settling", 0.5, 1)),
        ({"lr": 2e-5}, (2e-5, "constant", 0.9, 1)),
        ({"lr_schedule": "constant"}, (1e-5, "constant", 0.9, 1)),
        ({"lora_rank": 2}, (1e-4, "constant", 0.9, 1)),
    ],
)
def test_only_a_run_with_no_rate_of_its_own_starts_quickly(given, settled, tiny_model, tmp_path):
    small(tiny_model, tmp_path, **{"lr": None} | given)
    assert tuple(map(config_of(tmp_path).get, ("lr", "lr_schedule", "adam_beta1", "lr_boost"))) == settled


def test_episodes_get_no_boost_by_default():
    given = {"model": "m", "data": "d", "out": "o", "reward": "exact"}
    for more, boost in (({}, 3), ({"tool": "tools.py:add"}, None), ({"env": "games.py:Game"}, None)):
        method = SimpleNamespace(settings=burnish.GRPO(**given | more))
        assert GRPOMethod.quick_start(method).get("lr_boost") == boost


@pytest.mark.parametrize(("temperature", "most"), [(1, 9), (1, 2), (0.002, 9)])
def test_a_boosted_rate_follows_the_least_entropy_so_far(temperature, most, tiny_model, tmp_path):
    given = {"lr": 1e-3, "lr_boost": most, "temperature": temperature, "steps": 3}
    rows = training_rows(burnish.resume(small(tiny_model, tmp_path, **given), steps=8))
    entropies = [row["entropy"] for row in rows]
    least = list(itertools.accumulate(entropies, min))
    assert least != entropies and (least[-1] < 1 if temperature < 1 else 2 < least[-1] < least[0] < 9)
    assert [row["learning_rate"] for row in rows] == pytest.approx(
        [1e-3 * min(max(e, 1), most) for e in least]
    )


def test_a_boost_reaches_the_weights(tiny_model, tmp_path):
    boosted = small(tiny_model, tmp_path / "boosted", lr=1e-3, lr_boost=2)
    doubled = small(tiny_model, tmp_path / "doubled", lr=2e-3)
    plain = small(tiny_model, tmp_path / "plain", lr=1e-3)
    weights = [(run.final / "model.safetensors").read_bytes() for run in (boosted, doubled, plain)]
    assert weights[0] == weights[1] != weights[2]


def test_a_settling_rate_reaches_a_third_after_32_steps_however_long_the_run():
    for steps in (40, 4000):
        factors = [lr_factor("settling", done, 2, steps) for done in (1, 2, 14, 33, 34, 39)]
        assert factors == pytest.approx([0.5, 1, 0.5, (4 / 35) ** 0.5, 1 / 3, 1 / 3])


def test_default_rates_fall_with_the_models_size():
    assert [default_rate(GRPOMethod, size, False) for size in (1e6, 135e6, 4e9)] == [1e-5, 1e-5, 1.6e-6]
    assert [default_rate(SFTMethod, size, False) for size in (135e6, 7e9)] == [3e-4, 2e-5]
    assert [default_rate(SFTMethod, size, True) for size in (135e6, 7e9)] == [1e-3, 2e-4]
    assert default_rate(burnish.OnlineMethod, 7e9, True) == 1e-5


@pytest.mark.parametrize(("reward", "steps"), [("regex:never said", 2), ("regex:[a-m]", None)])
def test_an_epoch_is_one_pass_however_many_batches_a_step_draws(reward, steps, tiny_model, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", PROMPTS)
    settings = {"data": data, "steps": None, "epochs": 1, "batch_size": 2, "resample": 3, "eval": {}}
    run = small(tiny_model, tmp_path / "run", reward=reward, lr_schedule="linear", **settings)
    rows = training_rows(run)
    assert rows[-1]["epoch"] == 1 and len(rows) == (steps or len(rows)) and run.final.exists()
    assert training_rows(burnish.resume(run)) == rows
