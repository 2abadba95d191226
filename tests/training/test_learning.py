import pytest
import torch
import transformers
from architectures import PADDED
from jobs import HELD_OUT, PROMPTS, grpo, read_rows, training_rows
from tiny import save_tiny_model

import burnish
from burnish.training.optimizer import lr_factor


@pytest.mark.parametrize("preset", ["grpo", "dapo", "dr_grpo", "gspo", "cispo"])
def test_each_preset_raises_held_out_reward(preset, tiny_model, tmp_path, capsys):
    run = grpo(tiny_model, tmp_path, preset=preset, eval=HELD_OUT, steps=12, group_size=8)
    assert run.history[-1]["eval_reward"] > run.history[0]["eval_reward"] + 0.4
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("Better", "±", "before", "after", str(run.final)))


def test_a_model_trains_on_the_padded_path(tmp_path, capsys):
    model = save_tiny_model(tmp_path / "bloom", "bloom", **PADDED["bloom"])
    rows = training_rows(grpo(model, tmp_path / "run", steps=12, group_size=8))
    assert capsys.readouterr().err.count("padded path") == 1
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.3
    assert max(row.get("sampling/sampling_logp_difference/max", 0) for row in rows) < 1e-4


def test_a_run_that_learned_nothing_says_so(tiny_model, tmp_path, capsys):
    grpo(tiny_model, tmp_path, eval=HELD_OUT, reward=lambda completion: 1.0)
    printed = capsys.readouterr().out
    assert "No change beyond noise" in printed and "Only 0 of 2 steps had a gradient" in printed


def test_a_run_with_nothing_held_out_claims_nothing(tiny_model, tmp_path, capsys):
    grpo(tiny_model, tmp_path)
    assert "nothing shows that the model got better" in capsys.readouterr().out


def test_a_prompt_past_the_context_is_reported_with_its_row(tiny_model, tmp_path, capsys):
    run = grpo(tiny_model, tmp_path, data=[*PROMPTS[:2], {"prompt": "x" * 600}], steps=1)
    assert "row 3 is skipped: it has a prompt of 619 tokens" in capsys.readouterr().err
    assert run.history[0]["skipped_rows"] == 1
    with pytest.raises(burnish.InputError, match="context is 512"):
        grpo(tiny_model, tmp_path / "none", data=[{"prompt": "x" * 600}])


def test_samples_stay_text_in_the_terminal(tiny_model, tmp_path, capsys):
    prompt = "[bold red]Hi\x1b[2J"
    run = grpo(tiny_model, tmp_path, eval=[{"prompt": prompt}], steps=1)
    printed = capsys.readouterr().out
    assert "[bold red]Hi\\x1b[2J" in printed and "\x1b" not in printed
    assert read_rows(run.folder / "samples.jsonl")[0]["prompt"] == prompt


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_schedules_match_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    theirs = transformers.get_scheduler(name, optimizer, warmup, 20).lr_lambdas[0]
    assert [lr_factor(schedule, n, warmup, 20) for n in range(20)] == pytest.approx(
        list(map(theirs, range(20)))
    )
