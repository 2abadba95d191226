"""LoRA against peft itself: its files, its log-probs and its gradients."""

from statistics import fmean
from unittest.mock import patch

import peft
import pytest
import torch
from architectures import assert_same_gradients
from harness import (
    CHATS,
    PAIRS,
    REWARDS,
    given_rewards,
    gradient_of,
    set_weights,
    stock_model,
    token_logps,
    train,
)
from jobs import PROMPTS
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM

import burnish
from burnish.config.recipe import read_toml
from burnish.model import hub

ONLINE = given_rewards(REWARDS) | {"max_new_tokens": 6, "kl_coef": 0.1}
WITH_A_REFERENCE = {
    "grpo": (burnish.GRPO, ONLINE, "kl"),
    "ppo": (burnish.PPO, ONLINE, "objective/kl"),
    "rloo": (burnish.RLOO, ONLINE, "objective/kl"),
    "dpo": (burnish.DPO, {"data": PAIRS}, "rewards/margins"),
}


def save_adapter(base, folder, **options):
    """One that peft wrote, with weights far from zero, and dropout that must stay off."""
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "v_proj", "down_proj"], "lora_dropout": 0.5} | options
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, init_lora_weights=False, **options)
    peft.get_peft_model(stock_model(base), config).save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def in_peft(base, adapter, weights=None):
    module = peft.PeftModel.from_pretrained(stock_model(base), adapter, is_trainable=True).eval()
    return set_weights(module, dict(module.named_parameters()) | (weights or {}))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return save_adapter(model, tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize("start", ["base", "adapter"])
@pytest.mark.parametrize("name", WITH_A_REFERENCE)
def test_the_reference_is_where_the_policy_started_and_no_second_copy(name, start, model, adapter):
    kind, settings, distance = WITH_A_REFERENCE[name]
    given = {"model": adapter} if start == "adapter" else {"model": model, "lora_rank": 4}
    with patch.object(hub, "load_weights", side_effect=hub.load_weights) as load:
        trace = train(kind, steps=2, lr=3e-3, **given, **settings)
    assert load.call_count == 1
    assert all(".default." in each or "value_head" in each for each in trace.final_weights)
    first, second = (step.log[distance] for step in trace.steps)
    assert first == pytest.approx(0, abs=1e-5) and abs(second) > 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=["plain", "rslora and ranks by layer", "dora", "whole head"],
)
def test_sampler_policy_and_frozen_adapter_give_pefts_log_probs(model, tmp_path, options):
    adapter = save_adapter(model, tmp_path, **options)
    step = train(burnish.RLOO, model=adapter, steps=2, lr=3e-3, **ONLINE).steps[1]
    with torch.no_grad():
        now, at_start = (
            fmean(float(token_logps(module, each).sum()) for each in step.sampled)
            for module in (in_peft(model, adapter, step.weights), in_peft(model, adapter))
        )
    assert abs(now - at_start) > 0.01
    assert step.log["objective/entropy"] == pytest.approx(-now, abs=1e-4)
    assert step.log["objective/kl"] == pytest.approx(now - at_start, abs=1e-4)
    assert step.log["sampling/sampling_logp_difference/max"] < 1e-4


def test_gradients_on_the_fast_path_are_pefts(model, adapter, capsys):
    (update,) = train(burnish.SFT, model=adapter, data=CHATS).updates
    assert "padded" not in capsys.readouterr().err
    module = in_peft(model, adapter)
    (-torch.cat([token_logps(module, each) for each in update.sequences]).mean()).backward()
    expected = gradient_of((name, each) for name, each in module.named_parameters() if each.requires_grad)
    assert_same_gradients(update.gradient, expected)


@pytest.mark.parametrize("start", ["llama", "gpt2", "adapter"])
def test_the_saved_adapter_loads_with_peft_and_has_the_logged_loss(start, adapter, tmp_path):
    model = adapter if start == "adapter" else save_tiny_model(tmp_path / "base", start)
    settings = {"data": PAIRS, "eval": PAIRS, "steps": 2, "lr": 3e-3, "lora_rank": 4}
    run = burnish.train(burnish.DPO(model=model, out=tmp_path / "run", **settings))
    assert [each.name for each in run.final.rglob("*.safetensors")] == ["adapter_model.safetensors"]
    chosen = train(burnish.DPO, model=model, data=PAIRS).updates[0].sequences[0::2]
    for loader in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        module = loader.from_pretrained(run.final).eval()
        with torch.no_grad():
            logp = fmean(float(token_logps(module, each).sum()) for each in chosen)
        assert run.history[-1]["eval_logps/chosen"] == pytest.approx(logp, abs=1e-3)
        assert logp > run.history[0]["eval_logps/chosen"] + 0.1


def test_rank_zero_merges_an_adapter_and_trains_all_weights(model, adapter):
    merged, kept = (train(burnish.SFT, model=adapter, data=CHATS, lora_rank=rank) for rank in (0, None))
    assert merged.final_weights.keys() == dict(stock_model(model).named_parameters()).keys()
    assert merged.steps[0].log["loss"] == pytest.approx(kept.steps[0].log["loss"], abs=1e-4)


def test_a_teacher_may_be_an_adapter(adapter):
    (step,) = train(burnish.Distill, model=adapter, teacher=adapter, data=PROMPTS, max_new_tokens=4).steps
    assert step.log["reverse_kl"] == pytest.approx(0, abs=1e-5)


def test_the_default_rate_is_ten_times_that_of_full_weights(model, tmp_path):
    runs = [
        burnish.train(burnish.DPO(model=model, data=PAIRS, lora_rank=n, out=tmp_path / str(n)))
        for n in (0, 2)
    ]
    assert [read_toml(run.folder / "config.toml")["lr"] for run in runs] == [1e-5, 1e-4]


def test_targets_pick_the_layers(model):
    trace = train(burnish.SFT, model=model, data=CHATS, lora_rank=2, lora_target=["q_proj"])
    assert len(trace.final_weights) == 2 * 2 and all("q_proj" in name for name in trace.final_weights)
    with pytest.raises(burnish.InputError, match=r"--lora-target query names no layer.*q_proj"):
        train(burnish.SFT, model=model, data=CHATS, lora_rank=2, lora_target=["query"])


def test_an_adapter_keeps_its_shape(adapter):
    with pytest.raises(burnish.InputError, match="is an adapter of rank 4"):
        train(burnish.SFT, model=adapter, data=CHATS, lora_rank=8)
