"""A quantised base under LoRA, against a plain model whose weights bitsandbytes has rounded."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from architectures import assert_same_gradients
from families import build, publish, published, tensors_in
from harness import CHATS, PAIRS, REWARDS, given_rewards, train
from jobs import (
    HELD_OUT,
    PROMPTS,
    grpo_in_process as grpo,
    letters,
    training_rows,
    without_timings,
    write_rows,
)
from safetensors.torch import save_file

import burnish
from burnish.cli import main
from burnish.model import frozen, quantised
from burnish.runtime.memory import Footprint
from burnish.runtime.models import Models

bnb = pytest.importorskip("bitsandbytes.functional")
IDS = torch.arange(3, 200, 9)[None]


def rounded(weight, bits):
    if bits == "4bit":
        return bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4"))
    scales = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scales).round() * scales


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model that is published in bfloat16, and plain ones with its weights as each format rounds them."""
    folder = tmp_path_factory.mktemp("quantize")
    made = {None: publish(build("llama").bfloat16(), folder / "model")}
    for bits in ("4bit", "8bit"):
        module = published(made[None])
        for name, weight in module.named_parameters():
            weight.data = rounded(weight.data, bits) if name.endswith("_proj.weight") else weight.data
        made[bits] = publish(module, folder / bits)
    return made


ONLINE = {"data": PROMPTS, "batch_size": 2, "max_new_tokens": 4}
JOBS = {
    "grpo": (burnish.GRPO, given_rewards(REWARDS) | {"kl_coef": 0.1, "max_new_tokens": 4}),
    "ppo": (burnish.PPO, ONLINE | {"reward": letters}),
    "rloo": (burnish.RLOO, ONLINE | {"reward": letters}),
    "distill": (burnish.Distill, ONLINE),
    "dpo": (burnish.DPO, {"data": PAIRS}),
    "sft": (burnish.SFT, {"data": CHATS}),
    "reward-model": (burnish.RewardModel, {"data": PAIRS}),
}


@pytest.mark.parametrize(("name", "bits"), [*((name, "4bit") for name in JOBS), ("grpo", "8bit")])
def test_gradients_after_sampling_are_those_of_the_rounded_model(name, bits, models):
    kind, given = JOBS[name]
    given = (
        given
        | {"steps": 2, "lora_rank": 2, "lr": 1e-3}
        | ({"teacher": models[None]} if name == "distill" else {})
    )
    given |= {"reward_workers": 0} if "reward" in given else {}
    ours, plain = (
        train(kind, model=models[None], quantize=bits, **given),
        train(kind, model=models[bits], **given),
    )
    assert ours.steps[-1].sampled == plain.steps[-1].sampled
    assert_same_gradients(ours.updates[-1].gradient, plain.updates[-1].gradient, 1e-2)


def test_resuming_evaluating_and_exporting_keep_the_rounded_base(models, tmp_path, capsys):
    given = {"quantize": "4bit", "lora_rank": 2, "eval": write_rows(tmp_path / "test.jsonl", HELD_OUT)}
    whole = grpo(models[None], tmp_path / "whole", **given)
    run = burnish.resume(grpo(models[None], tmp_path / "run", steps=1, **given), steps=2)
    assert without_timings(training_rows(run)) == without_timings(training_rows(whole))

    capsys.readouterr()
    assert main(["eval", str(run.folder), "--checkpoint", "last", "--json"]) == 0
    score = json.loads(capsys.readouterr().out)["measures"]["reward"]
    assert score["mean"] == pytest.approx(run.history[-1]["eval_reward"])

    assert main(["export", str(run.final), "--out", str(tmp_path / "export")]) == 0
    trained = published(models["4bit"])
    trained.load_adapter(str(run.final))
    exported = published(tmp_path / "export")
    torch.testing.assert_close(exported(IDS).logits, trained(IDS).logits, atol=1e-4, rtol=0)

    further = grpo(str(run.final), tmp_path / "further", steps=1)
    assert tomllib.loads((further.folder / "config.toml").read_text())["quantize"] == "4bit"


@pytest.mark.parametrize(("bits", "dtype"), [("4bit", "float32"), ("8bit", "bfloat16")])
def test_no_unpacked_weight_is_kept_and_the_estimate_knows(bits, dtype, models):
    given = {"quantize": bits, "lora_rank": 2, "lr": 0.1, "device": "cpu", "dtype": dtype}
    settings = burnish.SFT(model=models[None], data="", out="", **given)
    policy, kept = Models(settings).policy(), []
    held = sum(each.nbytes for each in (*policy.module.parameters(), *policy.module.buffers()))
    head = policy.head.projection.weight  # The estimate takes it to be float32, as a tied one is.
    estimate = Footprint.of(settings, None).standing()["weights"] - 4 * head.numel() + head.nbytes
    assert estimate == pytest.approx(held, rel=0.03)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x)
    with hooks, policy.backbone.autocast():
        policy.backbone.use_attention()
        policy.module(IDS).logits.sum().backward()
    assert kept and not {(48, 32), (32, 48)} & set(kept)


def test_a_device_that_unpacks_wrongly_is_refused(monkeypatch):
    layer, real = (
        quantised.QuantisedLinear(torch.randn(8, 64), None, "4bit"),
        quantised.QuantisedLinear.unpacked,
    )
    assert quantised.unpacks_alike(layer, torch.device("cpu"), torch.bfloat16)
    monkeypatch.setattr(type(layer), "to", lambda self, device: self)
    monkeypatch.setattr(
        type(layer), "unpacked", lambda self, to: real(self, to).roll(int(to != torch.float32))
    )
    with pytest.raises(burnish.InputError, match="unpacks weights wrongly on cuda"):
        frozen.move(layer, torch.device("cuda"), torch.bfloat16)


@pytest.mark.parametrize(
    ("given", "advice"),
    [({}, "add --lora-rank 16"), ({"lora_rank": 2, "shard": True}, "--shard cannot split")],
)
def test_what_cannot_go_with_it_is_refused(given, advice, models, tmp_path):
    with pytest.raises(burnish.InputError, match=advice):
        grpo(models[None], tmp_path, quantize="4bit", **given)


def stored_as(folder, **quantization):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization}))
    return folder


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq"])
def test_a_packed_checkpoint_is_refused_with_the_reason(method, tmp_path):
    model = stored_as(publish(build("llama"), tmp_path / "model"), quant_method=method)
    with pytest.raises(burnish.InputError, match=f"quantised with {method}.*the model that it was made from"):
        grpo(model, tmp_path / "run", lora_rank=2)


def test_an_fp8_checkpoint_trains_as_its_plain_weights(tmp_path):
    model = publish(build("llama"), tmp_path / "model")
    tensors, plain = tensors_in(model), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full([size // 16 for size in tensors[key].shape], 1 / 64)
        plain[key] = tensors[key].float() / 64
    save_file(tensors, Path(model, "model.safetensors"), metadata={"format": "pt"})
    stored_as(model, quant_method="fp8", weight_block_size=[16, 16])
    run = burnish.train(burnish.SFT(model=model, data=CHATS, steps=1, lr=1e-4, out=tmp_path / "run"))
    weights = dict(published(run.final).named_parameters())
    assert all(0 < (weights[key] - each).abs().max() < 2e-4 for key, each in plain.items())
    assert "quantization_config" not in json.loads((run.final / "config.json").read_text())


def test_an_mxfp4_checkpoint_trains_as_its_plain_weights(tmp_path):
    model = publish(build("gpt_oss"), tmp_path / "model")
    tensors, plain = tensors_in(model), {}
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        tensors[f"{key}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        plain[key] = (torch.cat([magnitudes, -magnitudes])[codes] / 2**5).flatten(2).mT
    save_file(tensors, Path(model, "model.safetensors"), metadata={"format": "pt"})
    stored_as(model, quant_method="mxfp4")
    run = burnish.train(burnish.SFT(model=model, data=CHATS, steps=1, lr=1e-4, out=tmp_path / "run"))
    weights = dict(published(run.final).named_parameters())
    assert len(plain) == 4
    assert all(0 < (weights[key] - each).abs().max() < 2e-4 for key, each in plain.items())
    assert "quantization_config" not in json.loads((run.final / "config.json").read_text())


@pytest.mark.parametrize("shape", [(150, 32), (200, 128), (70, 6)])
def test_a_layer_that_is_packed_in_parts_is_that_packed_whole(shape, monkeypatch):
    monkeypatch.setattr(quantised, "PART", 1000)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    four = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    eight = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight)[:2])
    for bits, whole in {"4bit": four, "8bit": eight}.items():
        layer, x = (
            quantised.QuantisedLinear(weight, None, bits),
            torch.randn(2, 5, shape[1], requires_grad=True),
        )
        torch.testing.assert_close(layer.weight, whole, atol=0, rtol=1e-6)
        ours, plain = ((y, *torch.autograd.grad(y.sin().sum(), x)) for y in (layer(x), x @ whole.T))
        torch.testing.assert_close(ours, plain, atol=1e-3, rtol=0)
