"""The estimate, the budgets that follow from it, and what happens when memory runs out regardless."""

import itertools
import re
import tomllib
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from cluster import assert_same_up_to_rounding
from jobs import grpo, training_rows
from tiny import tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config

import burnish
from burnish.methods.grpo import GRPOMethod
from burnish.model import family, heap
from burnish.model.device import is_out_of_memory
from burnish.model.size import Size
from burnish.rollout import Engine
from burnish.runtime.fitting import shortfall
from burnish.runtime.memory import GB, Footprint
from burnish.training import launch
from burnish.training.optimizer import Optimizer


def save_4b_config(folder):
    sizes = {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    }
    Qwen3Config(**sizes, tie_word_embeddings=True).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def four_billion(tmp_path_factory):
    folder = save_4b_config(tmp_path_factory.mktemp("qwen3-4b"))
    plan = {"has_reference": False, "lora_rank": 0, "shards": 1, "on_cpu": False, "number_bytes": 2}
    return Footprint([Size.of(str(folder), False)], [], [], **plan, total=0, token_budget=4096, cache_gb=10)


def config_of(folder):
    return tomllib.loads((folder / "config.toml").read_text())


@pytest.mark.parametrize("rank", [0, 4])
def test_the_estimated_state_is_what_the_optimiser_holds(rank, tiny_model, tmp_path):
    with (
        patch("burnish.training.launch.shortfall", return_value=None) as asked,
        patch.object(Optimizer, "step", autospec=True) as step,
    ):
        grpo(tiny_model, tmp_path, lora_rank=rank, steps=1)
    standing, state = asked.call_args.args[0].standing(), step.call_args.args[0].state()
    moments = sum(each.nbytes for each in state.values() if each.ndim)
    base = 4 * AutoModelForCausalLM.from_pretrained(tiny_model).num_parameters()
    assert (standing["optimiser"], standing["weights"]) == (moments, base + bool(rank) * moments / 2)


@pytest.mark.parametrize(("gigabytes", "shards"), [(141, 1), (100, 1), (85, 8), (42, 4), (25, 8)])
def test_default_budgets_fit_the_device(four_billion, gigabytes, shards):
    footprint = replace(four_billion, shards=shards, total=gigabytes * GB).with_budgets()
    assert footprint.peak() < 0.9 * gigabytes * GB
    assert footprint.token_budget > 128 and footprint.cache_gb > 1


def test_what_would_fit_is_named(four_billion):
    assert shortfall(replace(four_billion, total=141 * GB), 1) is None
    advice = shortfall(replace(four_billion, total=45 * GB), 1)
    assert "--lora-rank 16" in advice and "--shard on 2 devices" in advice
    assert re.search(
        r"with --token-budget \d+ --cache-gb [\d.]+ \([\d.]+ GB\)\.$",
        shortfall(replace(four_billion, total=85 * GB), 1),
    )
    assert "smaller model" in shortfall(replace(four_billion, total=2 * GB), 1)


def test_a_dry_run_gives_the_estimate_and_loads_nothing_that_cannot_fit(tiny_model, tmp_path, capsys):
    grpo(tiny_model, tmp_path / "run", dry_run=True)
    assert "Memory, estimated: 0." in capsys.readouterr().out
    with (
        patch("burnish.runtime.memory.total_memory", return_value=1e8),
        patch.object(GRPOMethod, "load", side_effect=AssertionError),
        pytest.raises(burnish.BurnishError, match=r"needs about 0.\d GB a process, and there are 0.1 GB"),
    ):
        grpo(tiny_model, tmp_path / "run", dry_run=True)


def test_memory_is_touched_ahead_only_for_an_ordinary_step_that_will_be_made(tiny_model, tmp_path):
    with patch.object(launch, "touch_ahead") as touch:
        grpo(tiny_model, tmp_path / "dry", dry_run=True)
        assert not touch.called
        for budget in (512, 10**9):
            grpo(
                tiny_model,
                tmp_path / str(budget),
                steps=1,
                token_budget=budget,
                max_new_tokens=99,
                stop=["a"],
            )
    (ordinary,), (high,) = (call.args for call in touch.call_args_list)
    assert ordinary == high > 12 * Size.of(tiny_model, False).parameters


def test_memory_that_cannot_be_had_is_left_to_the_step_to_deal_with():
    heap.touch_ahead(2**60)
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        heap.empty_outside(2**30, 2**30, torch.uint8, is_sparse=True)
    assert is_out_of_memory(caught.value)


def test_a_dry_run_plans_for_a_gpu_that_is_not_here_from_the_config_alone(tmp_path, capsys):
    model = save_4b_config(tmp_path / "model")
    tiny_tokenizer().save_pretrained(model)
    job = {"dry_run": True, "batch_size": 32, "group_size": 8, "max_new_tokens": 4096}
    with pytest.raises(burnish.BurnishError, match=r"there are 24.0 GB. It would fit with --lora-rank 16"):
        grpo(model, tmp_path / "run", **job, device_gb=24)
    grpo(model, tmp_path / "run", **job, device_gb=24, lora_rank=16)
    plan = capsys.readouterr().out
    assert "of 24.0 GB" in plan and "computed twice" in plan and "No weights were loaded" in plan
    cache_gb, tokens = re.search(r"--cache-gb ([\d.]+): room for ([\d,]+)", plan).groups()
    assert int(tokens.replace(",", "")) == round(float(cache_gb) * GB / (2 * 36 * 8 * 128 * 2))
    with pytest.raises(burnish.InputError, match="Add --dry-run"):
        grpo(model, tmp_path / "run", device_gb=24)


def test_a_resume_keeps_the_budgets_on_a_device_of_another_size(tiny_model, tmp_path):
    with patch("burnish.runtime.memory.total_memory", return_value=1e8):
        grpo(tiny_model, tmp_path, device="cpu")
    burnish.resume(tmp_path, steps=3)
    assert (config_of(tmp_path)["token_budget"], config_of(tmp_path)["cache_gb"]) == (128, 0.1)


@pytest.mark.parametrize(
    ("owner", "name", "call", "tokens", "halved"),
    [
        (Engine, "generate", 1, 64, "cache"),
        (Engine, "generate", 1, 4096, "tokens"),  # A prefill then takes more than the pages.
        (GRPOMethod, "loss", 2, 64, "tokens"),
    ],
)
def test_work_that_runs_out_of_memory_is_done_again_with_half_of_what_it_used(
    owner, name, call, tokens, halved, tiny_model, tmp_path, capsys
):
    real, calls, held = getattr(owner, name), itertools.count(), []

    def once_too_large(*arguments, **options):
        result = real(*arguments, **options)
        if next(calls) == call:
            held.append(getattr(arguments[0], "held_bytes", 0))
            torch.empty(2**60)
        return result

    settings = {"token_budget": tokens, "cache_gb": 1.0, "kl_coef": 0.1, "lr": 1e-3}
    with patch.object(owner, name, once_too_large):
        run = grpo(tiny_model, tmp_path / "run", **settings)
    assert "no longer bit-identical" in capsys.readouterr().err
    assert sum(row.get("memory_retries", 0) for row in training_rows(run)) == 1
    budgets = (tokens, held[0] / 2 / GB) if halved == "cache" else (tokens // 2, 1.0)
    for folder in (run.folder, run.folder / "checkpoint-2" / "resume"):
        assert (config_of(folder)["token_budget"], config_of(folder)["cache_gb"]) == budgets
    assert_same_up_to_rounding(run, grpo(tiny_model, tmp_path / "roomy", **settings))


def test_a_run_that_never_fits_halts_with_advice(tiny_model, tmp_path):
    with (
        patch.object(GRPOMethod, "loss", side_effect=torch.OutOfMemoryError),
        pytest.raises(burnish.BurnishError, match=r"Memory ran out, even with .* --lora-rank"),
    ):
        grpo(tiny_model, tmp_path)
    assert burnish.resume(tmp_path).final.is_dir()


def test_sizes_that_differ_by_layer_are_counted(tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8, "global_head_dim": 16}
    AutoConfig.for_model("gemma4_text", **shape, **layers).save_pretrained(tmp_path / "gemma")
    assert Size.of(str(tmp_path / "gemma"), False).cached == 2 * 2 * (8 + 16)
    experts = {"num_experts": 4, "moe_topk": [1, 2], "intermediate_size": 10}
    assert family.inner_width(AutoConfig.for_model("hunyuan_v1_moe", **shape, **experts), 32) == 20
