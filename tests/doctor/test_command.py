import json
import subprocess
import sys

import pytest
from simulated import healthy, rows_of

from burnish.cli import main

DEAD = [{"step": step, "reward": 0, "reward_std": 0, "grad_norm": 0} for step in range(1, 61)]
CUT_OFF = [{"step": 1, "reward": 1, "reward_std": 1, "completions/clipped_ratio": 0.5}]


def save(folder, name, rows):
    (folder / name).write_text(json.dumps({"log_history": rows}))
    return str(folder / name)


@pytest.mark.parametrize(
    ("rows", "flags", "status"),
    [
        (DEAD, [], 1),
        (DEAD, ["--fail-on", "never"], 0),
        (CUT_OFF, [], 0),
        (CUT_OFF, ["--fail-on", "warning"], 1),
    ],
)
def test_the_exit_status_follows_fail_on(rows, flags, status, tmp_path):
    assert main(["doctor", save(tmp_path, "log.json", rows), *flags]) == status


def test_a_bad_path_is_refused_and_the_others_are_read(tmp_path, capsys):
    paths = [save(tmp_path, "a.json", DEAD), str(tmp_path / "missing"), save(tmp_path, "b.json", CUT_OFF)]
    assert main(["doctor", *paths, "--json"]) == 2
    out, err = capsys.readouterr()
    first, second = map(json.loads, out.splitlines())
    assert (first["path"], second["path"], first["method"]) == (paths[0], paths[2], "grpo")
    assert " ".join(second["findings"][0]) == "id severity first_step last_step evidence advice caused_by"
    assert "missing does not exist" in err


def test_a_healthy_run_gets_a_short_verdict(tmp_path, capsys):
    assert main(["doctor", save(tmp_path, "log.json", rows_of(healthy("sft", 60)))]) == 0
    printed = capsys.readouterr().out
    assert "No fault found" in printed and "(better)" in printed and len(printed.splitlines()) < 14


def test_escapes_in_names_are_shown_as_text(tmp_path, capsys):
    rows = [{"step": 1, "loss": 1, "\x1b[2J\ud800\nerror:": float("nan")}]
    main(["doctor", save(tmp_path, "log.json", rows)])
    printed = capsys.readouterr().out
    assert "\\x1b[2J\\ud800\\nerror:" in printed and "\x1b" not in printed


def test_a_cut_off_log_is_read_from_standard_input_without_heavy_imports():
    program = (
        "import sys; from burnish.cli import main; status = main(['doctor', '-']);"
        "print(status, {'torch', 'transformers', 'pydantic', 'rich'} & set(sys.modules))"
    )
    text = json.dumps({"log_history": DEAD})[:-20]
    result = subprocess.run([sys.executable, "-c", program], input=text, capture_output=True, text=True)
    assert "after 59 whole rows" in result.stdout and result.stdout.endswith("1 set()\n")
