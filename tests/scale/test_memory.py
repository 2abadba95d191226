"""The estimate, the budgets that follow from it, and what happens when memory runs out regardless."""

import itertools
import tomllib
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from cluster import assert_same_up_to_rounding
from jobs import grpo, training_rows
from transformers import AutoModelForCausalLM, Qwen3Config

import burnish
from burnish.methods.grpo import GRPOMethod
from burnish.rollout import Engine
from burnish.runtime.memory import GB, Footprint, Size, shortfall
from burnish.training.optimizer import Optimizer


@pytest.fixture(scope="module")
def four_billion(tmp_path_factory):
    """The job that docs/scaling.md works out."""
    folder = tmp_path_factory.mktemp("qwen3-4b")
    sizes = {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    }
    Qwen3Config(**sizes, tie_word_embeddings=True).save_pretrained(folder)
    plan = {"has_reference": False, "lora_rank": 0, "shards": 1, "on_cpu": False, "number_bytes": 2}
    return Footprint([Size.of(str(folder), False)], [], [], **plan, token_budget=4096, cache_gb=10)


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
    footprint = replace(four_billion, shards=shards)
    tokens, cache_gb = footprint.budgets(gigabytes * GB)
    assert replace(footprint, token_budget=tokens, cache_gb=cache_gb).peak() < 0.9 * gigabytes * GB
    assert tokens > 128 and cache_gb > 1


def test_what_would_fit_is_named(four_billion):
    assert shortfall(four_billion, 141 * GB, 1) is None
    advice = shortfall(four_billion, 45 * GB, 1)
    assert "--lora-rank 16" in advice and "--shard on 2 devices" in advice
    assert "smaller model" in shortfall(four_billion, 2 * GB, 1)


def test_a_dry_run_gives_the_estimate_and_loads_nothing_that_cannot_fit(tiny_model, tmp_path, capsys):
    grpo(tiny_model, tmp_path / "run", dry_run=True)
    assert "Memory, estimated: 0." in capsys.readouterr().out
    with (
        patch("burnish.training.launch.total_memory", return_value=1e8),
        patch.object(GRPOMethod, "load", side_effect=AssertionError),
        pytest.raises(burnish.BurnishError, match=r"needs about 0.\d GB a process, and there are 0.1 GB"),
    ):
        grpo(tiny_model, tmp_path / "run", dry_run=True)


def test_a_resume_keeps_the_budgets_on_a_device_of_another_size(tiny_model, tmp_path):
    with patch("burnish.runtime.memory.total_memory", return_value=1e8):
        grpo(tiny_model, tmp_path, device="cpu")
    burnish.resume(tmp_path, steps=3)
    assert (config_of(tmp_path)["token_budget"], config_of(tmp_path)["cache_gb"]) == (128, 0.1)


@pytest.mark.parametrize(("owner", "name", "call"), [(Engine, "generate", 1), (GRPOMethod, "loss", 2)])
def test_work_that_runs_out_of_memory_is_done_again(owner, name, call, tiny_model, tmp_path, capsys):
    real, calls = getattr(owner, name), itertools.count()

    def once_too_large(*arguments):
        result = real(*arguments)
        if next(calls) == call:
            torch.empty(2**60)
        return result

    settings = {"token_budget": 64, "cache_gb": 1.0, "kl_coef": 0.1, "lr": 1e-3}
    with patch.object(owner, name, once_too_large):
        run = grpo(tiny_model, tmp_path / "run", **settings)
    assert "no longer bit-identical" in capsys.readouterr().err
    assert sum(row.get("memory_retries", 0) for row in training_rows(run)) == 1
    for folder in (run.folder, run.folder / "checkpoint-2" / "resume"):
        assert (config_of(folder)["token_budget"], config_of(folder)["cache_gb"]) == (32, 0.5)
    assert_same_up_to_rounding(run, grpo(tiny_model, tmp_path / "roomy", **settings))


def test_a_run_that_never_fits_halts_with_advice(tiny_model, tmp_path):
    with (
        patch.object(GRPOMethod, "loss", side_effect=torch.OutOfMemoryError),
        pytest.raises(burnish.BurnishError, match=r"Memory ran out, even with .* --lora-rank"),
    ):
        grpo(tiny_model, tmp_path)
    assert burnish.resume(tmp_path).final.is_dir()
