"""An export answers as it was scored, whatever its base's generation config said."""

import json

import pytest
import torch
from jobs import grpo, read_rows
from peers import exported
from tiny import END, save_tiny_model
from transformers import GenerationConfig

INHERITED = {
    "repetition_penalty": 0.1,
    "no_repeat_ngram_size": 1,
    "suppress_tokens": list(range(3, 200)),
    "min_length": 100,
    "num_beams": 3,
    "forced_eos_token_id": 207,
    "temperature": 0.3,
    "top_k": 2,
}


def card_call(folder):
    """The code on the model card, and its answer."""
    code = (folder / "README.md").read_text().partition("```python\n")[2].partition("\n```")[0]
    answers = []
    exec(code, {"print": answers.append})
    return code, answers[0][0]["generated_text"][-1]["content"]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_cards_call_gives_the_answer_that_was_scored(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = save_tiny_model(tmp_path / "base")
    given = json.loads((base / file).read_text()) | INHERITED | {"_from_model_config": False}
    (base / "generation_config.json").unlink()
    (base / file).write_text(json.dumps(given))
    run = grpo(base, tmp_path / "run", eval={"one": [{"prompt": "Hello"}]}, lora_rank=2)
    exported(run, tmp_path / "export")
    scored = [row for row in read_rows(run.folder / "samples.jsonl") if row["split"] != "train"][-1]
    assert card_call(tmp_path / "export")[1] == scored["completion"]
    config = GenerationConfig.from_pretrained(tmp_path / "export")
    assert not INHERITED.keys() & config.to_diff_dict().keys() and config.eos_token_id == [END]


def test_the_cards_call_samples_as_the_scores_were_sampled(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exported(grpo(tiny_model, tmp_path / "run", eval_temperature=0.8, top_p=0.9), tmp_path / "export")
    torch.manual_seed(0)
    assert "do_sample=True, temperature=0.8, top_p=0.9, top_k=0" in card_call(tmp_path / "export")[0]
