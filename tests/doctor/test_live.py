"""The watch, on simulated rows and in real runs of a tiny model."""

import itertools
import logging

import pytest
import torch
import transformers
from jobs import PROMPTS, grpo, training_rows, write_rows
from simulated import METHODS, healthy, rows_of

import burnish
from burnish.cli import main
from burnish.doctor import live
from burnish.doctor.live import Watch

EASY_PAIRS = [row | {"chosen": "yes yes yes yes", "rejected": "0123456789#%&"} for row in PROMPTS]
DYING = [
    {"step": step, "reward": 0.5, "reward_std": 0.5, "grad_norm": float(step < 40)}
    | {"completions/clipped_ratio": 0.5}
    for step in range(1, 131)
]


def told(watch, rows, first=1):
    """What the watch says at each length of the log."""
    said = {
        n: ([f.id for f in watch.update(rows[:n])], bool(watch.fatal)) for n in range(first, len(rows) + 1)
    }
    return {length: each for length, each in said.items() if each != ([], False)}


def test_each_finding_is_told_once_and_a_resumed_watch_tells_the_same():
    whole = told(Watch(), DYING)
    names = [name for news, _ in whole.values() for name in news]
    assert sorted(names) == ["no_learning", "truncation", "vanishing_gradient"]
    assert 89 <= min(length for length, (_, fatal) in whole.items() if fatal) <= 98
    for stop in (9, 47, 100):
        resumed = Watch()
        resumed.update(DYING[:stop])
        assert told(resumed, DYING, stop + 1) == {n: each for n, each in whole.items() if n > stop}


def test_a_long_run_is_looked_at_seldom(monkeypatch):
    looks, rows, watch = [], [], Watch()
    monkeypatch.setattr(live, "apply_rules", lambda signals: looks.append(signals.log.last_step) or ([], {}))
    for step in range(1, 100_001):
        rows.append({"step": step})
        rows[-1] |= {"loss": 1.0} if step < 20 else {}
        watch.update(rows)
    assert 100 < len(looks) < 150


@pytest.mark.parametrize("method", METHODS)
def test_a_healthy_simulated_run_is_never_fatal(method):
    assert not any(fatal for _, fatal in told(Watch(method, 120), rows_of(healthy(method, 120))).values())


def test_a_constant_reward_saves_and_halts_unless_told_not_to(tiny_model, tmp_path, capsys):
    run, data = tmp_path / "run", write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    flags = "--reward regex:never{9} --steps 60 --batch-size 1 --group-size 2 --max-new-tokens 2"
    command = ["grpo", "--model", tiny_model, "--data", data, *flags.split()]
    assert main([*command, "--out", str(run)]) == 1
    printed = capsys.readouterr().err
    assert printed.count("warning: zero_variance_groups") == 1
    assert all(part in printed for part in ("halted", "--no-halt", "is saved", "burnish resume"))
    step = burnish.Run(run).history[-1]["step"]
    assert 50 <= step < 60 and burnish.Run(run).best == run / f"checkpoint-{step}"

    config = run / "config.toml"
    config.write_text(config.read_text().replace("halt = true", "halt = false"))
    assert main(["resume", str(run)]) == 0
    out, err = capsys.readouterr()
    assert "Doctor: The run went wrong" in out and "zero_variance_groups" not in err
    assert main([*command, "--no-halt", "--out", str(tmp_path / "other")]) == 0


def test_trivially_separable_pairs_halt(tiny_model, tmp_path):
    settings = burnish.DPO(
        model=tiny_model, data=EASY_PAIRS, out=tmp_path, steps=200, batch_size=2, lr=1e-2, beta=0.5
    )
    with pytest.raises(burnish.BurnishError, match=r"halted.*preference_saturated"):
        burnish.train(settings)
    assert burnish.Run(tmp_path).history[-1]["step"] < 100


def test_a_cap_too_short_is_warned_of_but_not_halted(tiny_model, tmp_path, capsys):
    run = grpo(tiny_model, tmp_path, steps=12, max_new_tokens=3, lr=1e-4)
    assert capsys.readouterr().err.count("warning: truncation") == 1 and run.final.exists()


def test_a_learning_rate_far_too_high_is_caught(tiny_model, tmp_path, capsys):
    grpo(tiny_model, tmp_path / "grpo", steps=14, lr=3.0)
    assert "warning: entropy_collapse" in capsys.readouterr().err
    texts = [{"text": f"{n} and {n * n} and {n**3}"} for n in range(40)]
    burnish.train(burnish.SFT(model=tiny_model, data=texts, out=tmp_path / "sft", steps=14, lr=3.0))
    assert "warning: loss_spike" in capsys.readouterr().err


def test_a_reward_that_counts_tokens_and_loops_are_noticed(tiny_model, tmp_path, capsys):
    def long(completion_ids, **_):
        return [float(len(ids)) for ids in completion_ids]

    def same(completion_ids, **_):
        return [float(len(ids) - len(set(ids))) for ids in completion_ids]

    grpo(
        tiny_model,
        tmp_path / "long",
        reward=long,
        steps=11,
        max_new_tokens=12,
        stop=list("aeiouAEIOU"),
        lr=1e-4,
    )
    assert "warning: reward_tracks_length" in capsys.readouterr().err
    run = grpo(tiny_model, tmp_path / "loop", reward=same, steps=14, max_new_tokens=16, lr=0.1)
    assert training_rows(run)[-1]["completions/repeated_ratio"] > 0.5
    assert "warning: repetition" in capsys.readouterr().err


@pytest.mark.parametrize(("lr", "warnings", "verdict"), [(3e-3, 0, "No fault found"), (3.0, 1, "went wrong")])
def test_the_callback_watches_a_transformers_trainer(
    lr, warnings, verdict, tiny_model, tmp_path, caplog, capsys
):
    ids = [torch.arange(start, start + 8) for start in itertools.islice(itertools.cycle(range(5, 45)), 80)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=20,
        learning_rate=lr,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(tiny_model),
        arguments,
        train_dataset=[{"input_ids": each, "labels": each} for each in ids],
        callbacks=[burnish.DoctorCallback()],
    )
    with caplog.at_level(logging.WARNING, "burnish"):
        trainer.train()
    assert caplog.text.count("loss_spike") == warnings and verdict in capsys.readouterr().out
