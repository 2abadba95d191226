"""`evaluate`, `generate`, `export` and callbacks, and what meets a user of TRL."""

import json

import pytest
import torch
from harness import stock_model
from jobs import HELD_OUT, PROMPTS, grpo, letters, read_rows, write_rows
from tiny import END, tiny_tokenizer

import burnish
from burnish.cli import main
from burnish.config.methods import SETTINGS
from burnish.config.trl_names import OURS


def settings(model, out, **changes):
    values = {
        "data": PROMPTS,
        "reward": letters,
        "eval": HELD_OUT[:2],
        "steps": 9,
        "max_new_tokens": 4,
        "lr": 0.01,
    }
    return burnish.GRPO(model=model, out=out, batch_size=2, **values | changes)


def test_a_run_that_a_callback_ends_logs_the_epochs_that_it_began(tiny_model, tmp_path):
    def enough(row):
        if row["step"]:
            raise burnish.Stop

    run = burnish.train(settings(tiny_model, tmp_path).model_copy(update={"steps": 500}), callbacks=[enough])
    assert json.loads((run.folder / "trainer_state.json").read_bytes())["num_train_epochs"] == 1


def test_a_callback_sees_every_row_and_can_end_the_run(tiny_model, tmp_path, capsys):
    def enough(row):
        row["step"], step = None, row["step"]
        if step == 2:
            raise burnish.Stop

    seen = []
    run = burnish.train(settings(tiny_model, tmp_path), callbacks=[enough, seen.append])
    assert seen == run.history and [row["step"] for row in seen] == [0, 1, 2, 2] and "eval_reward" in seen[-1]
    assert (
        run.best.name == "checkpoint-2"
        and run.final.is_dir()
        and "Trained 2 steps" in capsys.readouterr().out
    )
    burnish.resume(run, steps=3, callbacks=[seen.append])
    assert seen == run.history and seen[-1]["step"] == 3


def test_a_run_is_saved_when_a_callback_fails(tiny_model, tmp_path):
    with pytest.raises(ZeroDivisionError):
        burnish.train(settings(tiny_model, tmp_path), callbacks=[lambda row: 1 / (2 - row["step"])])
    assert (tmp_path / "checkpoint-2").is_dir()


def test_a_stop_before_the_first_step_leaves_the_starting_model(tiny_model, tmp_path):
    def never(row):
        raise burnish.Stop

    run = burnish.train(settings(tiny_model, tmp_path), callbacks=[never])
    assert [row["step"] for row in run.history] == [0] and run.final.is_dir()


def test_generate_answers_as_transformers_does_and_in_order(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("burnish.inference.answers.COMPLETIONS_AT_ONCE", 2)
    chats = [[{"role": "user", "content": text}] for text in ("A long one, this", "B", "C?")]
    tokenizer, module, expected = tiny_tokenizer(), stock_model(tiny_model), []
    for chat in chats:
        ids = torch.tensor(
            [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)]
        )
        made = module.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=END)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(made, skip_special_tokens=True))
    assert (
        burnish.generate(tiny_model, ["A long one, this", chats[1], {"prompt": "C?"}], max_new_tokens=6)
        == expected
    )

    data = write_rows(tmp_path / "in.jsonl", [{"prompt": chat, "completion": "Mine"} for chat in chats])
    command = ["generate", tiny_model, "--data", data, "--max-new-tokens", "6"]
    assert main(command) == 0
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(row["completion"], row["given_completion"]) for row in printed] == [
        (e, "Mine") for e in expected
    ]
    assert (
        main([*command, "--out", str(tmp_path / "out.jsonl")]) == 0
        and read_rows(tmp_path / "out.jsonl") == printed
    )
    assert main([*command, "--out", data]) == 2
    with pytest.raises(burnish.InputError, match="prompts row 2 has a prompt of 6"):
        burnish.generate(tiny_model, ["Hi", "o" * 600])
    with pytest.raises(burnish.InputError, match="Did you mean 'max_new_tokens'"):
        burnish.generate(tiny_model, ["Hi"], max_tokens=3)


def test_a_run_lends_its_prompt_template_and_eval_keeps_every_answer(tiny_model, tmp_path, capsys):
    rows = [{"text": f"Card {n}", "kind": ("lost", "new", "old")[n % 3]} for n in range(9)]
    taught = [row | {"kind": "lost"} for row in rows]
    how = {"prompt_template": "Which? {text}", "column": "completion=kind", "steps": 25, "lr": 0.02}
    run = burnish.train(burnish.SFT(model=tiny_model, data=taught, out=tmp_path / "run", **how))
    asked = {"max_new_tokens": 5, "temperature": 3}
    exported = burnish.export(run, tmp_path / "model")
    assert burnish.generate(run, ["Card"], **asked) == burnish.generate(exported, ["Which? Card"], **asked)

    held_out = [row | {"text": f"Card {n}{n}"} for n, row in enumerate(rows)]
    found = burnish.evaluate(
        run, data=held_out, reward="choice", max_new_tokens=5, answers=tmp_path / "all.jsonl"
    )
    assert (found.measures["reward"].mean, found.base.measures["reward"].mean) == pytest.approx((1 / 3, 0))
    assert found.change["reward"].verdict and found.rows == 9
    assert found.confusions == [{"label": label, "named": "lost", "count": 3} for label in ("new", "old")]
    assert "3  new -> lost" in str(found) and found.base.confusions[0]["named"] == "(no label)"
    kept = read_rows(tmp_path / "all.jsonl")
    assert [(each["answer"], each["reward"]) for each in kept[:2]] == [("lost", 1), ("new", 0)] and len(
        kept
    ) == 18


def test_a_large_held_out_set_is_cut_to_the_same_rows_for_every_seed(tiny_model, tmp_path, capsys):
    def evaluated(seed):
        run = grpo(tiny_model, tmp_path / str(seed), eval=HELD_OUT, eval_rows=3, seed=seed, steps=1)
        return [each["row"] for each in read_rows(run.folder / "samples.jsonl") if each["split"] == "eval"]

    rows = evaluated(0)
    assert rows == evaluated(1) == rows[:3] * 2 and rows[:3] != [0, 1, 2]
    assert "A fixed random 3 of the 8 held-out rows" in capsys.readouterr().err
    assert burnish.evaluate(tmp_path / "0", vs_base=False).rows == 8


def test_all_agree_that_a_run_which_got_worse_is_not_to_be_kept(tiny_model, tmp_path, capsys):
    data, held_out = (
        [row | {"completion": text} for row in rows] for rows, text in ((PROMPTS, "aaa"), (HELD_OUT, "zyxw"))
    )
    run = burnish.train(
        burnish.SFT(model=tiny_model, data=data, eval=held_out, steps=12, lr=0.02, out=tmp_path / "run")
    )
    assert main(["doctor", str(run.folder), "--fail-on", "never"]) == 0
    assert capsys.readouterr().out.count("the starting model, with eval_loss") == 2
    burnish.export(run, tmp_path / "model")
    assert "worse than the starting model" in capsys.readouterr().err
    assert "worse than the starting model" in (tmp_path / "model" / "README.md").read_text()


def test_a_name_of_trls_gets_ours(capsys):
    assert main(["grpo", "--num-generations", "4"]) == main(["dpo", "--loss_type=ipo"]) == 2
    assert "Use --group-size" in (said := capsys.readouterr().err) and "Use --loss," in said
    with pytest.raises(burnish.InputError, match="max_new_tokens in Python"):
        burnish.GRPO(max_completion_length=3)
    assert OURS.keys() <= {name for each in SETTINGS.values() for name in each.model_fields}


def test_a_reward_for_chats_is_told_why_it_fails_on_text(tiny_model, tmp_path):
    with pytest.raises(burnish.BurnishError, match=r"expect messages.*give each prompt as"):
        grpo(
            tiny_model, tmp_path, reward=lambda completions, **_: [len(c[0]["content"]) for c in completions]
        )


def test_a_function_that_pays_junk_is_named_before_the_run(tiny_model, tmp_path, capsys):
    grpo(tiny_model, tmp_path, reward=lambda completion, answer: completion in answer, dry_run=True)
    assert "pays the junk ''" in capsys.readouterr().err
