"""Whole runs under --dtype int16, on a model that is wide enough for it."""

import shutil

import harness
import pytest
import torch
from resuming import jobs, outcome
from tiny import save_tiny_model, tiny_tokenizer
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForSequenceClassification

import burnish
from burnish.config.recipe import read_toml
from burnish.errors import InputError
from burnish.model import recompute, stack
from burnish.model.classifier import Network
from burnish.model.kernel import cpu, int16
from burnish.runtime import memory, runtime

pytestmark = pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 208, "initializer_range": 0.1}
    return str(save_tiny_model(tmp_path_factory.mktemp("wide"), **sizes))


@pytest.fixture
def is_faster(monkeypatch):
    monkeypatch.setattr(int16, "is_faster", lambda: True)


def train(name, model, out, **changes):
    kind, values = jobs(model)[name]
    return burnish.train(kind(**values | {"out": str(out), "device": "cpu"} | changes))


def dtype_of(run):
    return read_toml(run.folder / "config.toml")["dtype"]


def first_gradient(kind, **values):
    (update,) = harness.train(kind, steps=1, **values).updates
    return update.sequences, torch.cat([each.flatten() for each in update.gradient.values()])


@pytest.mark.parametrize("method", ["grpo", "dpo", "sft"])
def test_the_gradient_is_float32_s_up_to_rounding(wide_model, method):
    kind, values = {
        "grpo": (burnish.GRPO, harness.given_rewards(harness.REWARDS) | {"max_new_tokens": 12}),
        "dpo": (burnish.DPO, {"data": harness.PAIRS}),
        "sft": (burnish.SFT, {"data": harness.CHATS}),
    }[method]
    sequences, expected = first_gradient(kind, model=wide_model, **values)
    same, actual = first_gradient(kind, model=wide_model, dtype="int16", **values)
    assert same == sequences
    assert 2e-5 < (actual - expected).norm() / expected.norm() < 2e-3


@pytest.mark.parametrize(
    "name", ["grpo", "grpo-lora", "ppo-critic", "rloo", "distill", "dpo", "reward-model"]
)
def test_the_token_budget_changes_what_is_kept_and_not_a_bit_of_the_result(
    wide_model, tmp_path, monkeypatch, name
):
    outcomes, reruns = [], []
    for owner, name_of_size in ((runtime, "CPU_TOKENS"), (memory, "CPU_TOKENS"), (memory, "STACK_TOKENS")):
        monkeypatch.setattr(owner, name_of_size, 64)  # So that a step has several passes.
    # Only an adapter keeps this model from being a plain stack.
    owner = recompute if "lora_rank" in jobs(wide_model)[name][1] else stack
    monkeypatch.setattr(owner, "checkpoint", lambda *a, **k: (reruns.append(1), checkpoint(*a, **k))[1])
    for budget in (4096, 16):
        assert not reruns
        run = train(name, wide_model, tmp_path / str(budget), dtype="int16", token_budget=budget, steps=4)
        outcomes.append(outcome(run))
    assert reruns
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("shape", [{}, {"lora_rank": 4, "lora_target": ["up_proj", "lm_head"]}], ids=str)
def test_decoding_reads_rounded_weights_that_follow_training(wide_model, monkeypatch, shape):
    found, address_of = [], int16.address_of_rounded

    def watched(weight):
        if int16._rounded.get():
            found.append(address_of(weight))
        return address_of(weight)

    monkeypatch.setattr(int16, "address_of_rounded", watched)
    values = harness.given_rewards(harness.REWARDS) | {"max_new_tokens": 12, "steps": 3, "lr": 1e-2}
    steps = harness.train(burnish.GRPO, model=wide_model, dtype="int16", **values | shape).steps
    assert found
    assert all(found)
    assert all(0 < step.log["sampling/sampling_logp_difference/mean"] < 2e-3 for step in steps)


def test_a_policy_that_has_not_moved_has_no_gradient_towards_its_reference(wide_model):
    values = harness.given_rewards([[0.5] * 4] * 3) | {"max_new_tokens": 12, "kl_coef": 0.1}
    assert not first_gradient(burnish.GRPO, model=wide_model, dtype="int16", **values)[1].any()


@pytest.mark.parametrize("name", ["grpo", "ppo-critic", "distill", "dpo"])
def test_resuming_is_bit_for_bit(wide_model, tmp_path, name, is_faster):
    whole = train(name, wide_model, tmp_path / "run", save_every=4, keep=9)
    expected = outcome(whole)
    for folder in (whole.final, *(whole.folder.glob("checkpoint-[5-9]"))):
        shutil.rmtree(folder)
    assert outcome(burnish.resume(whole.folder)) == expected
    assert dtype_of(whole) == "int16"


def test_a_reward_model_scores_in_float32(tmp_path):
    kind = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1, "hidden_size": 128}
    network = Network(str(save_tiny_model(tmp_path, **kind)), tiny_tokenizer(), trust_remote_code=False)
    expected = network.logits([[5, 6, 7]])
    with int16.multiplying(True):
        assert torch.equal(network.logits([[5, 6, 7]]), expected)


def test_it_is_the_default_only_where_it_gains(wide_model, tiny_model, tmp_path, monkeypatch, is_faster):
    def chosen(model=wide_model, **changes):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return dtype_of(train("sft", model, tmp_path / "run", steps=2, **changes))

    assert [chosen(), chosen(dtype="float32"), chosen(tiny_model)] == ["int16", "float32", "float32"]
    monkeypatch.setattr(memory, "total_memory", lambda _: memory.RUNTIME)
    assert chosen() == "float32"


def test_a_run_that_began_in_float32_goes_on_in_it(wide_model, tmp_path, monkeypatch):
    monkeypatch.setattr(int16, "is_faster", lambda: False)
    run = train("sft", wide_model, tmp_path / "run", steps=2)
    monkeypatch.setattr(int16, "is_faster", lambda: True)
    assert dtype_of(burnish.resume(run.folder, steps=3)) == "float32"


def test_without_the_kernel_it_is_refused_and_a_run_goes_on_in_float32(wide_model, tmp_path, monkeypatch):
    run = train("grpo", wide_model, tmp_path / "run", steps=2, dtype="int16")
    monkeypatch.setattr(cpu, "lanes", 0)
    with pytest.raises(InputError, match="needs burnish's kernel"):
        burnish.resume(run.folder, steps=3)
    config = run.folder / "config.toml"
    config.write_text(config.read_text().replace('"int16"', '"float32"'))
    assert burnish.resume(run.folder, steps=3).history[-1]["step"] == 3
