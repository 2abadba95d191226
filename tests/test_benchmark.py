import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_both_sides_do_the_same_work(tiny_model, tmp_path):
    log = tmp_path / "measurements.jsonl"
    log.write_text('{"from": "an earlier run"}\n')
    flags = ["chat", "--model", tiny_model, "--max-new-tokens", "6", "--dtype", "float32", "--json", log]
    process = subprocess.run(
        [sys.executable, BENCHMARKS / "compare.py", *flags], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr

    earlier, ours, theirs = map(json.loads, log.read_text().splitlines())
    assert (earlier, ours["side"], theirs["side"]) == ({"from": "an earlier run"}, "burnish", "TRL")
    assert len({step["prompt_tokens"] for step in ours["steps"]}) == 3, "the steps' rows must be told apart"
    for step, peer in zip(ours["steps"], theirs["steps"], strict=True):
        assert step["prompt_tokens"] == peer["prompt_tokens"]
        assert 80 <= step["completion_tokens"] <= 16 * 6
        assert 80 <= peer["completion_tokens"] <= 16 * 6
        assert {"generate", "reference", "forward_backward", "optimizer"} <= set(step["phases"])
        assert sum(step["phases"].values()) == pytest.approx(step["seconds"])
    seconds = [sum(step["seconds"] for step in side["steps"][1:]) for side in (ours, theirs)]
    assert f"| {seconds[1] / seconds[0]:.2f}x |" in process.stdout


def test_flops_of_one_sequence_match_torch_s_count(load, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(9)[None], logits_to_keep=4)
    counts = counter.get_flop_counts()["Global"]
    weights, attention = load("flops").Cost.of(tiny_model).forward([([1, 2, 3, 4, 5, 6], [4])])
    assert weights == counts[torch.ops.aten.mm]
    # Eager attention multiplies all 81 pairs of places, of which the mask shows 45.
    assert attention == pytest.approx(counts[torch.ops.aten.bmm] * 45 / 81, rel=0.01)


def test_flops_count_shared_prefixes_once_and_train_only_the_groups_given(load):
    flops = load("flops")
    tokens = flops.Cost(layers=1, head=0, attention=0)
    groups = [([7, 8, 1], [3, 2]), ([7, 8, 2, 3], [1, 5])]
    assert flops.forward_flops(groups, [tokens]) == (2 + 1 + 2) + (2 + 1 + 0 + 4)
    assert flops.training_flops(groups[:1], tokens) == 3 * (3 + 2 + 1)
    assert flops.training_flops(groups[:1], tokens, sampled=True) == 2 * (3 + 2 + 1)


def test_the_ratio_is_the_median_of_each_run_s_own_against_trl_s_fastest_dtype(load):
    def runs(*seconds):
        step = {"completion_tokens": 10, "tied": None, "skipped": 0}
        run = {"peak_gb": 1, "dtype": "int16", "settings": {"dtype": "float32"}}
        return [run | {"steps": [step | {"seconds": 99}, step | {"seconds": s}]} for s in seconds]

    peers = {"bfloat16": runs(10, 10, 10), "float32": runs(9, 4, 12)}
    cells = load("report").comparison(runs(1, 2, 4), peers)
    assert (cells["ratio"], cells["to TRL in bfloat16"]) == ("3.00x (2.00-9.00)", "5.00x (2.50-10.00)")


def test_trl_may_use_bfloat16_where_the_cpu_has_units_for_it(load, monkeypatch):
    peer_dtypes = load("compare").peer_dtypes
    for has_units, expected in [(True, ["bfloat16", "float32"]), (False, ["float32"])]:
        monkeypatch.setattr(torch.cpu, "get_capabilities", {"avx512_bf16": has_units}.copy)
        assert (peer_dtypes("auto", "cpu"), peer_dtypes("float32", "cpu")) == (expected, ["float32"])


def test_a_data_folder_gives_the_rows_and_the_rewards(load, tmp_path, capsys):
    compare, flags = load("compare"), ["arith", "--dtype", "float32", "--data-dir", str(tmp_path)]
    assert compare.main(flags) == 2
    assert "rewards.py is missing" in capsys.readouterr().err
    (tmp_path / "rewards.py").touch()
    assert compare.main(flags) == 2
    assert "arith.jsonl" in capsys.readouterr().err

    row = {"prompt": [{"role": "user", "content": "2 + 2?"}], "answer": "4"}
    (tmp_path / "arith.jsonl").write_text(json.dumps(row))
    jobs = compare.jobs_of("arith", 0, compare.parse_arguments(flags))
    assert [job["settings"].get("skip_flat_groups") for job in jobs] == [None, False, None]
    for job in jobs:
        assert job["rows"] == [row] * 12
        assert job["settings"]["reward"] == f"{tmp_path / 'rewards.py'}:last_number"


def test_a_runs_time_is_where_its_score_first_reaches_the_target(load):
    run = {
        "steps": [{"seconds": s} for s in (1, 3, 2, 6)],
        "held_out": [(0, 0.2), (2, 0.6), (3, 0.4), (4, 0.8)],
    }
    times = [load("race").time_to(target, run) for target in (0.4, 0.6, 0.7, 0.9)]
    assert times == pytest.approx([2, 4, 10.5, float("inf")])


def test_the_races_rewards(load):
    tasks = load("race_tasks")
    said = [
        [{"content": text}] for text in ("It is Red.", "red or blue", " pin_blocked\n", "Tigers, a lemon")
    ]
    assert tasks.names_color(said[:2], ["red", "red"]) == [1, 0]
    assert tasks.is_label(said[1:3], ["red", "pin_blocked"]) == [0, 1]
    assert tasks.uses_words(said[3:], ["tiger, apple, lemon, piano, ocean, clock"]) == [2 / 6]
    train, held_out = ({row["answer"] for row in rows} for rows in tasks.stories(None))
    assert len(held_out) == 32 and not train & held_out


def test_a_racer_is_evaluated_by_the_clock_and_stops_at_its_target(load, tiny_model, tmp_path):
    settings = {"model": tiny_model, "reward": "regex:^", "max_new_tokens": 3, "eval": [{"prompt": "Bye"}]}
    job = {
        "rows": [{"prompt": "Hi"}],
        "settings": settings | {"minutes": 9, "eval_every": 999},
        "before": 0.5,
    }
    result = load("side_racer").run(job | {"marks": [1e-9], "target": 0.9}, tmp_path / "run")
    assert (len(result["steps"]), result["held_out"]) == (1, [(0, 0.5), (1, 1.0)])
