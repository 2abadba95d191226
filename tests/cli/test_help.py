import shutil
import subprocess
import sys

import pytest

from burnish.cli import COMMANDS, main

A_SCREEN = 50


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_screen_and_has_an_example(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    assert main([name, "--help"]) == 0
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= A_SCREEN
    assert f"burnish {name} " in printed.lower().partition("example")[2]


def test_no_help_imports_torch():
    asks = f"[main([name, '--help']) for name in {list(COMMANDS)}]"
    script = f"import sys; from burnish.cli import main; {asks}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
@pytest.mark.parametrize(("typed", "offered"), [("exp", "export"), ("grpo --kl-c", "--kl-coef")])
def test_bash_completes_commands_and_flags(typed, offered, capsys):
    assert main(["completion", "bash"]) == 0
    press_tab = f"""
        COMP_WORDS=(burnish {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p burnish | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${{COMPREPLY[@]}}"
    """
    shell = subprocess.run(
        ["bash"], input=capsys.readouterr().out + press_tab, capture_output=True, text=True
    )
    assert shell.stdout.split() == [offered]
