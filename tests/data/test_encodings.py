"""Text in any common encoding reads as the clean file does, in data, recipes and logs."""

import gzip
import json
import subprocess
import sys

import pytest

from burnish.config.recipe import read_toml
from burnish.data import PROMPTS, open_table
from burnish.errors import InputError
from burnish.runlog.reading import read_log

RUSSIAN = "Сколько будет два плюс два?"
SAVED = [
    ("cp1252", "Add ½ cup"),
    ("cp1252", "It costs £5 or €6"),
    ("cp1252", "Wie groß ist die Fläche?"),
    ("cp1251", RUSSIAN),
    ("koi8-r", RUSSIAN),
    ("utf-8", RUSSIAN),
    ("utf-8-sig", RUSSIAN),
    ("utf-16", RUSSIAN),
    ("utf-16-le", RUSSIAN),
    ("cp1250", "Proszę podać największą liczbę pierwszą"),
    ("cp1253", "Πόσο κάνει δύο και δύο"),
    ("shift_jis", "日本の首都はどこですか"),
    ("gbk", "中国的首都是哪个城市"),
    ("big5", "請問今天的天氣怎麼樣"),
    ("cp949", "한국의 수도는 어디입니까"),
]


@pytest.fixture
def prompts(tmp_path):
    def prompts(content, name="a.csv"):
        (tmp_path / name).write_bytes(content)
        return [row.columns["prompt"] for row in open_table(tmp_path / name, PROMPTS)]

    return prompts


@pytest.mark.parametrize(("encoding", "prompt"), SAVED)
@pytest.mark.parametrize("plain_rows", [0, 1200])
def test_data_whose_only_telling_row_comes_first_or_late(prompts, encoding, prompt, plain_rows):
    rows = ["What is the sum? " * 60] * plain_rows + [prompt]
    content = ("prompt,answer\r\n" + "".join(f"{row},4\r\n" for row in rows)).encode(encoding)
    assert prompts(content) == prompts(gzip.compress(content)) == rows


@pytest.mark.parametrize(("encoding", "prompt"), SAVED)
def test_recipes_and_logs(tmp_path, encoding, prompt):
    (tmp_path / "a.toml").write_bytes(f'system_prompt = "{prompt}"\r\n'.encode(encoding))
    assert read_toml(tmp_path / "a.toml") == {"system_prompt": prompt}
    row = json.dumps({"step": 1, "loss": 1, prompt: 2}, ensure_ascii=False)
    (tmp_path / "log.json").write_bytes(row.encode(encoding))
    assert set(read_log(tmp_path / "log.json").series) == {"loss", prompt}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"prompt\n{RUSSIAN}\n".encode() + RUSSIAN.encode("cp1251"), "line 3 is not UTF-8"),
        (f"prompt\n{RUSSIAN}".encode() + b"\xff", "line 2 is not UTF-8"),
        (f"prompt\n{RUSSIAN}".encode()[:-2], "line 2 is not UTF-8"),
        (b"prompt\n" + "Café\n".encode() * 20_000 + b"Caf\xe9\n", "line 20002 is not UTF-8"),
        (b"prompt\n" + b"Caf\xe9\n" * 20_000 + "Café\n".encode(), "line 2 is not UTF-8"),
        (f"prompt\n{RUSSIAN}".encode("utf-16")[:-1], "is not utf-16 throughout"),
        (bytes(range(256)) * 4, "not text in an encoding that can be told"),
    ],
    ids=["joined", "a bad byte", "cut", "late code page", "late UTF-8", "cut UTF-16", "binary"],
)
def test_what_cannot_be_read_right_is_refused(prompts, content, message):
    with pytest.raises(InputError, match=f"a.csv.*{message}.*as UTF-8"):
        prompts(content)


def test_a_log_that_a_crash_padded_with_zeros(tmp_path):
    (tmp_path / "log.json").write_bytes(b'{"step": 1, "loss": 2}\n' + bytes(4096))
    assert read_log(tmp_path / "log.json").series["loss"].values.tolist() == [2]


def test_ascii_does_not_load_the_detector():
    code = "import sys; from burnish.runlog.parsing import decode; decode(b'{}'); print(*sys.modules)"
    assert "chardet" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
