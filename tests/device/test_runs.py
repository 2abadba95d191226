"""Whole runs on the GPU's path: what is checked at the start, what falls back, and what is recorded."""

import json
from unittest.mock import patch

import pytest
import torch
from architectures import FAST, PADDED, assert_same_gradients, build
from device.interpreter import on_each_device
from device.rehearsal import ALL_PIECES, rehearsed
from engines import engine_for
from harness import REWARDS, given_rewards, gradient_of, save_model_that_ends, stock_model, token_logps, train
from jobs import grpo, training_rows
from placement import DEVICE, Crossings, Placement
from resuming import jobs, outcome
from tiny import save_tiny_model

import burnish
from burnish.methods.grpo import GRPOMethod
from burnish.model import tree, varlen
from burnish.model.kernel import pieces
from burnish.rollout import decoding
from burnish.runtime import self_check

SMALL = {"steps": 1, "batch_size": 1, "group_size": 2, "max_new_tokens": 4, "data": [{"prompt": "Hi"}]}
TRITON = ("norm", "rotation", "SwiGLU", "paged attention")
slow = pytest.mark.rehearsal


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1, head_dim=16))


def recorded(run):
    return json.loads((run.folder / "kernels.json").read_bytes())


@on_each_device
@pytest.mark.parametrize("rank", [pytest.param(0, marks=slow), 4])
def test_a_run_takes_every_piece_and_records_that(rank, device, model, tmp_path, capsys):
    with rehearsed(device):
        run = grpo(model, tmp_path, **SMALL, device=device, dtype="bfloat16", lora_rank=rank, kl_coef=0.1)
    assert recorded(run) == {"0": dict.fromkeys(ALL_PIECES | ({"LoRA"} if rank else set()), "ran")}
    (row,) = training_rows(run)
    assert row["kl"] == 0 and row["sampling/sampling_logp_difference/mean"] < 0.1
    assert "padded" not in capsys.readouterr().err


def assert_the_stock_gradient(model, device="cpu"):
    settings = {"steps": 1, "max_new_tokens": 4, "advantage_scale": "none", "device": device}
    (step,) = train(burnish.GRPO, model=model, **settings, **given_rewards(REWARDS[:1])).steps
    stock, tokens = stock_model(model), sum(len(each.ids) for each in step.sampled)
    for each in step.sampled:
        advantage = REWARDS[0][each.number] - sum(REWARDS[0]) / 4
        (-advantage * token_logps(stock, each).sum() / tokens).backward()
    actual = {name: each.cpu() for name, each in step.updates[0].gradient.items()}
    assert_same_gradients(actual, gradient_of(stock.named_parameters()), tolerance=1e-3)


@slow
@on_each_device
def test_the_gradient_through_all_pieces_is_the_stock_one(device, tmp_path):
    with rehearsed(device):
        assert_the_stock_gradient(save_model_that_ends(tmp_path, head_dim=16), device)
        assert set(pieces.outcomes.values()) == {"ran"}


@slow
@pytest.mark.parametrize("name", ["ppo-critic", "distill", "dpo-lora", "sft", "reward-model"])
def test_every_method_takes_the_path(name, model, tmp_path):
    kind, settings = jobs(model)[name]
    with rehearsed():
        run = burnish.train(
            kind(out=tmp_path, **settings | {"steps": 1, "dtype": "bfloat16", "eval": {}, "holdout": 0})
        )
    assert set(recorded(run)["0"].values()) == {"ran"} and training_rows(run)[0]["grad_norm"] >= 0


@slow
def test_a_resumed_run_is_bit_identical_and_records_each_launch(model, tmp_path):
    settings = SMALL | {"steps": 2, "max_new_tokens": 6, "dtype": "bfloat16"}
    with rehearsed():
        whole = grpo(model, tmp_path / "whole", **settings)
        resumed = burnish.resume(grpo(model, tmp_path / "resumed", **settings | {"steps": 1}), steps=2)
    assert outcome(resumed) == outcome(whole) and recorded(resumed).keys() == {"0", "1"}


def test_a_piece_that_is_wrong_only_in_a_model_is_withdrawn_alone(model, capsys):
    """Here its gradient alone is wrong, and not at the lengths of its own check."""
    real = varlen.Sequences.attend

    def attend(sequences, query, key, value, scoring):
        return real(sequences, query, key, value if len(query) > 200 else value.detach(), scoring)

    with rehearsed(), pieces.withheld(*TRITON[1:]), patch.object(varlen.Sequences, "attend", attend):
        assert_the_stock_gradient(model)
        assert pieces.outcomes["norm"] == "ran"
        assert "the model's gradient is off" in pieces.outcomes["varlen attention"]
    said = capsys.readouterr().err
    assert said.count("is off, and plain torch") == 1 and "padded" not in said


@slow
def test_wrong_decoding_is_found_before_anything_is_sampled(model, tmp_path):
    real = decoding.attend_paged
    with rehearsed(), patch.object(decoding, "attend_paged", lambda *given: real(*given).flip(1)):
        run = grpo(model, tmp_path, **SMALL)
    assert {name for name, each in recorded(run)["0"].items() if each != "ran"} == {"paged attention"}
    assert training_rows(run)[0]["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_device_whose_own_attention_is_wrong_gets_the_padded_path(model, tmp_path, capsys):
    real = tree.scaled_dot_product_attention

    def wrong_there(query, *others, **options):
        return real(query, *others, **options) * (1 if query.is_cpu else -1)

    with Placement(), patch.object(tree, "scaled_dot_product_attention", wrong_there):
        run = grpo(model, tmp_path, **SMALL, device=str(DEVICE))
    assert "padded path: on this device the model's output is off" in capsys.readouterr().err
    assert training_rows(run)[0]["sampling/sampling_logp_difference/max"] < 1e-4


def test_one_switch_turns_every_piece_off(model, tmp_path, monkeypatch):
    monkeypatch.setenv(pieces.SWITCH, "0")
    with rehearsed():
        assert not (grpo(model, tmp_path, **SMALL).folder / "kernels.json").exists()


def test_an_illegal_access_names_the_switch(model, tmp_path):
    crash = RuntimeError("CUDA error: an illegal memory access was encountered\nSearch for ...")
    with (
        patch.object(GRPOMethod, "loss", side_effect=crash),
        pytest.raises(burnish.BurnishError, match=r"was encountered\. .* set BURNISH_GPU_KERNELS=0"),
    ):
        grpo(model, tmp_path, steps=1)


def test_cudnns_attention_is_off_during_a_run_and_only_then(model, tmp_path):
    real, seen = GRPOMethod.loss, []

    def loss(method, batch):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(method, batch)

    with patch.object(GRPOMethod, "loss", loss):
        grpo(model, tmp_path, steps=1)
    assert seen and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_training_pass_waits_for_the_device_once(model, tmp_path):
    """To keep the log-probabilities. Its metrics are read after the last pass, and are as on a CPU."""
    real, reads = GRPOMethod.loss, []

    def loss(method, batch):
        with Crossings() as crossings:
            result = real(method, batch)
        reads.append(crossings.counts["reads"])
        return result

    settings = {"steps": 1, "kl_coef": 0.1, "token_budget": 64}
    with Placement(), patch.object(GRPOMethod, "loss", loss):
        (there,) = training_rows(grpo(model, tmp_path / "there", **settings, device=str(DEVICE)))
    (here,) = training_rows(grpo(model, tmp_path / "here", **settings))
    assert set(reads) == {1} and there.keys() == here.keys()
    assert there["clip_ratio/low_min"] == here["clip_ratio/low_min"]
    assert there["loss"] == pytest.approx(here["loss"], abs=1e-5)


def test_no_piece_is_blamed_when_the_stock_layers_cannot_be_run(model, tmp_path, capsys):
    with (
        rehearsed(),
        pieces.withheld(*TRITON),
        patch.object(self_check, "_stock_results", side_effect=TypeError),
    ):
        assert recorded(grpo(model, tmp_path, **SMALL)) == {"0": {"varlen attention": "ran"}}
    assert capsys.readouterr().err.count("cannot be checked as a whole") == 1


@pytest.mark.parametrize("text", ["[]", "null", '{"note": 1}', "{"])
def test_a_damaged_record_is_written_anew(text, model, tmp_path):
    with rehearsed(), pieces.withheld(*TRITON):
        (grpo(model, tmp_path, **SMALL).folder / "kernels.json").write_text(text)
        assert recorded(burnish.resume(tmp_path, steps=2)).keys() == {"1"}


def test_a_model_that_samples_at_other_positions_than_it_trains_at_is_refused():
    """RoBERTa counts from after its padding id, and `generate` has it count from 0."""
    engine = engine_for(build("roberta"), torch.float32)
    with pytest.raises(burnish.InputError, match="cannot be sampled from: the model's decoding is off"):
        self_check.check(engine.model.backbone, True, engine)
    self_check.check(engine.model.backbone, True, None)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=slow), torch.bfloat16])
@pytest.mark.parametrize("model_type", [*FAST, *(each for each in PADDED if each != "roberta")])
def test_a_sound_model_passes_as_a_whole(model_type, dtype, caplog):
    engine = engine_for(build(model_type), dtype)
    caplog.clear()
    self_check.check(engine.model.backbone, True, engine)
    assert "burnish" not in {each.name for each in caplog.records}
    assert engine.model.backbone.packs(20) == (model_type in FAST)
    assert all(each.grad is None for each in engine.model.module.parameters())
