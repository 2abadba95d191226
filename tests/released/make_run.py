"""Writes a small run in the current format, for later releases to open. An existing one is never rewritten.

PYTHONPATH=tests python tests/released/make_run.py
"""

import os
from pathlib import Path

from jobs import HELD_OUT, PROMPTS, write_rows
from tiny import save_tiny_model

import burnish
from burnish.config.recipe import FORMAT
from burnish.runlog.manifest import write_manifest

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

if __name__ == "__main__":
    home = Path(__file__).resolve().with_name(f"format-{FORMAT}")
    home.mkdir()
    os.chdir(home)
    save_tiny_model("model", tie_word_embeddings=True, **SIZES)
    data, held_out = (
        write_rows(Path("train.jsonl"), PROMPTS[:5]),
        write_rows(Path("test.jsonl"), HELD_OUT[:3]),
    )
    # PPO keeps the most between steps: a value head, and a KL weight that adapts.
    settings = {"reward": "regex:[a-m]", "batch_size": 3, "max_new_tokens": 5, "lr": 0.01, "kl_target": 0.1}
    run = burnish.train(
        burnish.PPO(model="model", data=data, eval=held_out, steps=2, out="run", device="cpu", **settings)
    )
    for name in (".lock", "report.html", "checkpoint-2/manifest.json"):
        (run.folder / name).unlink(missing_ok=True)
    for path in run.folder.rglob("config.toml"):
        path.write_text(path.read_text().replace(f"{home}/", ""))
    write_manifest(run.best, FORMAT)
