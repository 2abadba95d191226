import pytest
from jobs import grpo, write_rows
from resuming import PAIRS, jobs

import burnish
from burnish.cli import main


@pytest.mark.parametrize("name", list(jobs("")))
def test_every_method_has_a_dry_run(name, tiny_model, tmp_path, capsys):
    settings, values = jobs(tiny_model)[name]
    burnish.train(settings(out=tmp_path / "run", dry_run=True, **values))
    printed = capsys.readouterr().out
    assert "<|start|>user" in printed and "[row " in printed and not (tmp_path / "run").exists()


def test_a_dry_run_checks_every_row_and_writes_nothing(tiny_model, tmp_path, capsys):
    rows = [{"prompt": "x" * 600 if n == 1001 else f"Say {n}.", "answer": "1"} for n in range(1100)]
    flags = ["--model", tiny_model, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--dry-run"]
    flags += ["--out", str(tmp_path / "run"), "--max-new-tokens", "3", "--group-size", "2"]
    assert main(["grpo", *flags, "--reward", "number"]) == 0
    printed = capsys.readouterr()
    assert "line 1002 is skipped" in printed.err and not (tmp_path / "run").exists()
    assert "<|start|>user\nSay 0.<|end|>" in printed.out and printed.out.count("reward 0.000") == 4


def test_a_dry_run_fails_if_the_reward_does(tiny_model, tmp_path):
    with pytest.raises(burnish.BurnishError, match="Rewards failed on 8"):
        grpo(tiny_model, tmp_path, dry_run=True, reward=lambda completion: "high")


def test_a_dry_run_of_pairs_shows_both_sides(tiny_model, tmp_path, capsys):
    burnish.train(burnish.DPO(model=tiny_model, data=PAIRS, out=tmp_path / "run", dry_run=True))
    assert "[row 1, chosen, reward 0.000] yes" in capsys.readouterr().out
