"""What a new adapter reaches: a mixture's experts, the head, and end tokens that were never trained."""

from unittest.mock import patch

import peft
import pytest
import torch
from architectures import EXPERTS, FAST
from harness import stock_model, train
from jobs import PROMPTS, grpo, letters
from peers import CHAT, ROWS, assert_same_logits, exported, moved_adapter, reply_loss, save
from safetensors.torch import load_file
from tiny import END, save_tiny_model, tiny_tokenizer

import burnish
from burnish.model import chunked, vocabulary
from burnish.model.adapters import shape

MIXTURES = {
    "qwen3_moe": EXPERTS,
    "qwen2_moe": FAST["qwen2_moe"],
    "gpt_oss": FAST["gpt_oss"],
    "llama4_text": {"head_dim": 8, "num_local_experts": 3, "intermediate_size_mlp": 48},
}


def in_peft(base, adapter):
    return peft.PeftModel.from_pretrained(stock_model(base), adapter, is_trainable=True).eval()


def saved_keys(folder):
    return set(load_file(folder / "adapter_model.safetensors"))


def save_untrained_end(folder, row="twin", **sizes):
    module = stock_model(save_tiny_model(folder / "whole", **sizes))
    weight = module.lm_head.weight.data
    if row == "twin":
        weight[END:12] = weight[END] + 0.002 * torch.randn_like(weight[END:12])
    else:
        weight[END] = 0
    return save(module, folder / "base")


def assert_like_peft(base, run, folder):
    """The saved adapter's loss, gradients and export, against peft's own."""
    peer = in_peft(base, run.final)
    trace = train(burnish.SFT, model=str(run.final), data=ROWS, router_coef=0)
    loss, trained = reply_loss(peer), {k: each for k, each in peer.named_parameters() if each.requires_grad}
    expected = dict(zip(trained, torch.autograd.grad(loss, [*trained.values()]), strict=True))
    assert trace.steps[0].log["loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(trace.updates[0].gradient, expected, atol=1e-4, rtol=1e-3)
    assert_same_logits(exported(run, folder), peer)


def assert_sampled_and_compared_rightly(run):
    first, *later = (row for row in run.history if "kl" in row)
    assert first["kl"] == pytest.approx(0, abs=1e-7) and later[-1]["kl"] > 1e-6
    assert later[-1]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.slow
def test_the_default_reaches_the_experts_and_not_the_router(kind, tmp_path, capsys):
    base = str(save_tiny_model(tmp_path / "base", kind, **MIXTURES[kind]))
    run = burnish.resume(grpo(base, tmp_path / "run", lora_rank=2, kl_coef=0.1), steps=3)
    assert ("padded" in capsys.readouterr().err) == (kind == "llama4_text")
    assert_sampled_and_compared_rightly(run)
    assert_like_peft(base, run, tmp_path / "export")
    before, after = (stock_model(each).state_dict() for each in (base, tmp_path / "export"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name for name in before if before[name].ndim == 3} <= changed
    assert not [name for name in changed if ".router." in name or ".gate." in name]


def test_adapted_experts_have_the_same_gradient_in_layers_that_run_again(tmp_path):
    base = str(save_tiny_model(tmp_path, "qwen3_moe", **EXPERTS))
    whole, again = (
        train(burnish.SFT, model=base, data=ROWS, lora_rank=2, token_budget=budget).updates[0].gradient
        for budget in (512, 24)
    )
    torch.testing.assert_close(again, whole)


def test_experts_can_be_named_or_left_out(tmp_path):
    base = str(save_tiny_model(tmp_path, "qwen3_moe", **EXPERTS))
    for target, layer in {"gate_up_proj": ".experts.", "q_proj": ".q_proj."}.items():
        trace = train(burnish.SFT, model=base, data=ROWS, lora_rank=2, lora_target=[target])
        assert len(trace.final_weights) == 2 * 2 and all(layer in name for name in trace.final_weights)


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_may_be_a_target(tied, tmp_path, capsys):
    base = str(save_tiny_model(tmp_path / "base", tie_word_embeddings=tied))
    run = grpo(base, tmp_path / "run", lora_rank=2, lora_target=["lm_head"], kl_coef=0.1)
    assert "padded" not in capsys.readouterr().err
    assert_sampled_and_compared_rightly(run)
    assert_like_peft(base, run, tmp_path / "export")


def test_a_critic_takes_the_other_targets(tiny_model):
    settings = {"lora_rank": 2, "lora_target": ["q_proj", "lm_head"], "max_new_tokens": 2}
    trace = train(burnish.PPO, model=tiny_model, critic=tiny_model, data=PROMPTS, reward=letters, **settings)
    critics = [name for name in trace.final_weights if name.startswith("critic/")]
    assert critics and all("q_proj" in name or ".score." in name for name in critics)


def test_an_adapted_head_takes_its_tokens_in_chunks(tiny_model, tmp_path):
    peer = moved_adapter(stock_model(tiny_model), target_modules=["lm_head"])
    text = "Red, or else blue. " * 16
    with patch.object(chunked, "CPU_CHUNK_LOGITS", 1):
        (step,) = train(burnish.SFT, model=save(peer, tmp_path), data=[{"text": text}]).steps
    ids = torch.tensor([tiny_tokenizer().encode(f"{text}<|end|>")])
    assert step.log["loss"] == pytest.approx(peer(ids, labels=ids).loss.item(), abs=1e-4)


@pytest.mark.parametrize(("row", "tied"), [("twin", False), ("twin", True), ("zero", False)])
def test_an_end_token_that_was_never_trained_is_learned(row, tied, tmp_path):
    base = save_untrained_end(tmp_path, row, tie_word_embeddings=tied)
    run = burnish.train(
        burnish.SFT(model=base, data=ROWS, lora_rank=4, lr=0.02, steps=40, out=tmp_path / "run")
    )
    model, tokenizer = exported(run, tmp_path / "export"), tiny_tokenizer()
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=8)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "Red<|end|>" and model.config.tie_word_embeddings == tied


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("start", ["base", "adapter"])
@pytest.mark.slow
def test_the_end_tokens_row_is_sampled_with_and_is_not_the_references(start, tied, tmp_path):
    model = base = save_untrained_end(tmp_path, tie_word_embeddings=tied)
    if start == "adapter":
        model = save(moved_adapter(stock_model(base)), tmp_path / "adapter", save_embedding_layers=True)
    run = grpo(model, tmp_path / "run", lora_rank=4, kl_coef=0.1, steps=3, lr_schedule="constant")
    assert any("trainable_tokens" in key for key in saved_keys(run.final))
    assert_sampled_and_compared_rightly(run)
    assert_like_peft(base, run, tmp_path / "export")

    grpo(model, tmp_path / "halves", lora_rank=4, kl_coef=0.1, lr_schedule="constant")
    assert (
        burnish.resume(burnish.Run(tmp_path / "halves"), steps=3).history[-1]["kl"] == run.history[-1]["kl"]
    )


@pytest.mark.parametrize("kind", ["mixture", "untrained end"])
def test_a_resumed_run_keeps_the_shape_of_its_adapter(kind, tmp_path):
    base = save_untrained_end(
        tmp_path, **({"model_type": "qwen3_moe", **EXPERTS} if kind == "mixture" else {})
    )
    with (
        patch.object(shape, "fused_experts", return_value={}),
        patch.object(vocabulary, "untrained", return_value=[]),
    ):
        run = grpo(base, tmp_path / "run", lora_rank=2, kl_coef=0.1)
    keys = saved_keys(run.final)
    assert not [key for key in keys if "experts" in key or "trainable_tokens" in key]
    assert saved_keys(burnish.resume(run, steps=3).final) == keys
