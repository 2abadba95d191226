import os
import signal
import subprocess
import sys

import pytest
from jobs import PROMPTS, grpo, letters, write_rows

import burnish
from burnish.cli import main


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(tiny_model, tmp_path):
    """As in `burnish grpo ... 2>&1 | tee log`, where the terminal signals the whole group."""
    (tmp_path / "grader.py").write_text("def size(completion):\n    return len(completion)\n")
    flags = ["--model", tiny_model, "--data", write_rows(tmp_path / "rows.jsonl", PROMPTS), "--out", "run"]
    flags += ["--reward", "grader.py:size", "--steps", "9999", "--max-new-tokens", "4"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-m", "burnish", "grpo", *flags]
    with subprocess.Popen(command, cwd=tmp_path, process_group=0, **pipes) as process:
        assert any(line.startswith(b"step ") for line in process.stdout)
        process.stdout.close()
        os.killpg(process.pid, signal.SIGINT)
    run = burnish.Run(tmp_path / "run")
    steps = run.history[-1]["step"]
    assert process.returncode == 130 and run.best.name == f"checkpoint-{steps}"
    assert main(["resume", str(run.folder), "--steps", str(steps + 1)]) == 0


def hanging_up(completion, trainer_state):
    if trainer_state.global_step == 1:
        signal.raise_signal(signal.SIGHUP)
    return letters(completion)


@pytest.fixture
def on_hang_up():
    outer = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, outer)


def test_a_terminal_that_closes_saves_the_run(on_hang_up, tiny_model, tmp_path):
    on_hang_up(signal.SIG_DFL)
    with pytest.raises(SystemExit) as caught:
        grpo(tiny_model, tmp_path, reward=hanging_up)
    assert caught.value.code == 129 and (tmp_path / "checkpoint-1").is_dir()


def test_under_nohup_it_goes_on(on_hang_up, tiny_model, tmp_path):
    on_hang_up(signal.SIG_IGN)
    assert grpo(tiny_model, tmp_path, reward=hanging_up).final.is_dir()
