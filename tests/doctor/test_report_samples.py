import tracemalloc

from hypothesis import given, strategies as st
from jobs import write_rows

from burnish.doctor.report.samples import SHOWN, select


def sample(step, row, reward, split="train", **more):
    texts = {"prompt": f"p{row}", "completion": f"c{step}"}
    return {"step": step, "split": split, "row": row, "reward": reward} | texts | more


@given(st.lists(st.tuples(st.integers(0, 6), st.sampled_from([None, -1.5, 0, 0.5, 1])), max_size=30))
def test_best_and_worst_are_those_of_a_full_sort(tmp_path_factory, drawn):
    path = tmp_path_factory.getbasetemp() / "ranked.jsonl"
    write_rows(path, [sample(step, *each) for step, each in enumerate(drawn)])
    selection = select(path, 99)
    for sign, picked in ((1, selection.best), (-1, selection.worst)):
        scored = [(sign * score, step, row) for step, (row, score) in enumerate(drawn) if score is not None]
        tops = {row: (score, step) for score, step, row in sorted(scored)}
        assert [(sign * each.score, each.step) for each in picked] == sorted(tops.values())[::-1][:SHOWN]


def test_before_and_after_shows_a_fall_among_many_rises(tmp_path):
    afters = [1, 2, 3, 4, -0.5, 0]
    rows = [sample(0, row, 0, "eval") for row in range(6)] + [sample(step, 0, step) for step in (1, 2)]
    rows += [sample(step, row, after, "eval") for step in (5, 9, 12) for row, after in enumerate(afters)]
    write_rows(tmp_path / "samples.jsonl", rows)
    (comparison,) = select(tmp_path / "samples.jsonl", last_step=9).comparisons
    assert (len(comparison.changes), len(comparison.rose), len(comparison.fell)) == (6, 4, 1)
    shown = [(each.after.prompt, each.before.completion, each.after.completion) for each in comparison.shown]
    assert shown == [("p3", "c0", "c9"), ("p2", "c0", "c9"), ("p4", "c0", "c9")]


def test_with_nothing_held_out_repeated_training_prompts_are_compared(tmp_path):
    write_rows(
        tmp_path / "samples.jsonl", [sample(1, 0, 0), sample(1, 0, 5), sample(2, 1, 0), sample(3, 0, 1)]
    )
    (comparison,) = select(tmp_path / "samples.jsonl", 3).comparisons
    assert (comparison.split, [each.gain for each in comparison.changes]) == ("train", [1])


def test_a_files_own_answers_are_ranked_by_the_last_evaluation(tmp_path):
    rows = [sample(0, 0, 9, "eval"), sample(1, 0, 7), sample(2, 0, 1, "eval"), sample(2, 1, 2, "eval")]
    write_rows(tmp_path / "samples.jsonl", [row | {"given": True, "side": "chosen"} for row in rows])
    selection = select(tmp_path / "samples.jsonl", 2)
    assert not selection.comparisons and selection.ranked_held_out
    assert [(each.score, each.remarks) for each in selection.best] == [(2, ["chosen"]), (1, ["chosen"])]


def test_damaged_lines_are_passed_over(tmp_path):
    path = tmp_path / "samples.jsonl"
    write_rows(path, [sample("1.0", 0, 1), [], {"step": 1}, sample(1, 1, float("nan")), sample(1, 2, "high")])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b'\xff\n{"step": 2, "spl')
    assert [each.prompt for each in select(path, 2).best] == ["p0"]


def test_the_file_is_streamed_and_long_texts_keep_their_ends(tmp_path):
    path, text = tmp_path / "samples.jsonl", f"start{'.' * 20_000}end"
    write_rows(path, [sample(step, step % 10, step, completion=text) for step in range(1000)])
    tracemalloc.start()
    best = select(path, 1000).best[0]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10
    assert best.step == 999 and len(best.completion) < 1600
    assert best.completion.startswith("start") and best.completion.endswith("end")
