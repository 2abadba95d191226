"""A model or a checkpoint from elsewhere runs no code unless that is asked for."""

import json
import os
import pickle

import pytest
import torch
from jobs import grpo
from resuming import jobs, outcome
from tiny import save_tiny_model

import burnish
from burnish.runlog.manifest import write_manifest

CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM

open(os.environ["MARK"], "w").close()

class Config(LlamaConfig):
    model_type = "custom"

class Model(LlamaForCausalLM):
    config_class = Config
"""


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """A file that appears once the foreign code has run."""
    monkeypatch.setenv("MARK", str(tmp_path / "ran"))
    return tmp_path / "ran"


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = save_tiny_model(tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"model_type": "custom"}
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (model / "config.json").write_text(json.dumps(config))
    (model / "custom.py").write_text(CODE)
    return model


@pytest.mark.parametrize(
    ("job", "setting", "form"),
    [
        ("grpo", "model", "{}"),
        ("reward-model", "model", "{}"),
        ("distill", "teacher", "{}"),
        ("ppo-critic", "critic", "{}"),
        ("grpo", "reward", "model:{}"),
        ("grpo", "reward", "classifier:{}:GOOD"),
    ],
)
def test_remote_code_is_refused_in_every_role(job, setting, form, tiny_model, remote, mark, tmp_path):
    settings, values = jobs(tiny_model)[job]
    with pytest.raises(burnish.InputError, match="--trust-remote-code"):
        burnish.train(settings(out=tmp_path / "run", **values | {setting: form.format(remote)}))
    assert not mark.exists()


def test_remote_code_that_is_asked_for_trains_and_resumes(remote, mark, tmp_path):
    whole = grpo(remote, tmp_path / "whole", trust_remote_code=True)
    run = grpo(remote, tmp_path / "run", trust_remote_code=True, steps=1)
    assert mark.exists() and outcome(burnish.resume(run, steps=2)) == outcome(whole)


@pytest.mark.parametrize(
    ("lora_rank", "name", "pickled"),
    [(0, "model", "pytorch_model.bin"), (2, "adapter_model", "adapter_model.bin")],
)
def test_a_checkpoint_holds_no_pickle_and_runs_none(lora_rank, name, pickled, tiny_model, mark, tmp_path):
    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(mark),)

    checkpoint = grpo(tiny_model, tmp_path / "run", lora_rank=lora_rank, steps=1).best
    suffixes = {path.suffix for path in checkpoint.rglob("*") if path.is_file()}
    assert suffixes <= {".safetensors", ".json", ".toml", ".jinja"}

    for gone in (f"{name}.safetensors", "manifest.json"):
        (checkpoint / gone).unlink()
    torch.save({"weight": Marking()}, checkpoint / pickled)
    write_manifest(checkpoint, 1)
    with pytest.raises(burnish.InputError) as resumed:
        burnish.resume(tmp_path / "run", steps=2)
    with pytest.raises(burnish.InputError) as started:
        grpo(checkpoint, tmp_path / "next")
    assert all(isinstance(each.value.__cause__, pickle.UnpicklingError) for each in (resumed, started))
    assert not mark.exists()
