import copy

import pytest
import torch
from architectures import FAST, PADDED, assert_same_gradients, build, gradients, random_groups, stock_logps
from tiny import VOCABULARY_SIZE

from burnish.groups import Batch, Completion, Group
from burnish.model import chunked, tree
from burnish.model.kernel import backward
from burnish.model.language_model import LanguageModel

CPU = torch.device("cpu")


def assert_matches_stock(stock, groups, temperature=0.7):
    model = LanguageModel(copy.deepcopy(stock))
    actual = model.logps(Batch(groups, CPU), temperature)
    expected = torch.cat(
        [
            stock_logps(stock, group.prompt, each, temperature)
            for group in groups
            for each in group.completions
        ]
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (actual @ weights).backward()
    (expected @ weights).backward()
    assert_same_gradients(gradients(model.module), gradients(stock))
    return model


@pytest.mark.parametrize("model_type", FAST)
def test_fast_path_matches_stock_logps_and_gradients(model_type, caplog):
    model = assert_matches_stock(build(model_type), random_groups())
    assert model.backbone.packs(100)
    assert "padded path" not in caplog.text


@pytest.mark.parametrize("model_type", PADDED)
def test_other_models_take_the_padded_path_and_say_so_once(model_type, caplog):
    model = assert_matches_stock(build(model_type), random_groups())
    assert not model.backbone.packs(10)
    assert caplog.text.count("padded path") == 1


def test_self_check_catches_a_hybrid_that_the_config_rules_miss(monkeypatch):
    monkeypatch.setattr("burnish.model.family.obstacle_to_packing", lambda config: None)
    monkeypatch.setattr("burnish.model.backbone.follow_plans", lambda body: False)
    assert not LanguageModel(build("lfm2")).backbone.packs(10)


def test_length_dependent_rope_packs_only_while_it_is_fixed():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 8.0}
    backbone = LanguageModel(
        build("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    ).backbone
    assert backbone.packs(64)
    assert not backbone.packs(65)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_long_runs_are_cut_into_blocks_and_chunks(model_type, monkeypatch):
    monkeypatch.setattr(tree, "MAX_QUERIES", 16)
    monkeypatch.setattr(tree, "MERGED_QUERIES", 8)
    monkeypatch.setattr(chunked, "CPU_CHUNK_LOGITS", 1)
    groups = random_groups(longest=70)
    assert len(Batch(groups, CPU).targets) > 128
    assert_matches_stock(build(model_type), groups)


def test_one_token_prompts_and_completions():
    assert_matches_stock(build("llama"), [Group([7], [Completion([8])]), Group([9], [Completion([4, 5])])])


def test_low_precision_keeps_log_softmax_and_weights_in_float32():
    stock, groups = build("llama"), random_groups()
    model = LanguageModel(copy.deepcopy(stock), torch.bfloat16)
    logps = model.logps(Batch(groups, CPU))
    logps.sum().backward()
    assert logps.dtype == torch.float32
    assert not torch.equal(logps, logps.bfloat16().float())
    assert {p.grad.dtype for p in model.module.parameters()} == {torch.float32}
    exact = LanguageModel(stock).logps(Batch(groups, CPU))
    assert 0 < (logps - exact).abs().max() < 0.3


@pytest.mark.parametrize("kept", [0, 128 * VOCABULARY_SIZE])
def test_logits_past_the_budget_are_computed_again(kept, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunked, "KEPT_LOGITS", kept)
    assert_matches_stock(build("llama"), random_groups(longest=70))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "lfm2", "bloom"])
def test_a_pass_over_the_budget_keeps_less_for_the_same_gradient(model_type):
    def kept_and_gradients(budget):
        model, kept = LanguageModel(build(model_type)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            logps = model.logps(Batch(random_groups(longest=40), CPU, budget))
        logps.sum().backward()
        return sum(kept), gradients(model.module)

    (whole, expected), (lean, actual) = kept_and_gradients(4096), kept_and_gradients(16)
    assert lean < whole / 3
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_micro_batches_add_up_in_place(model_type, tied):
    stock = build(model_type, tie_word_embeddings=tied)
    model = LanguageModel(copy.deepcopy(stock))
    for group in random_groups():
        group.prompt[0] = stock.config.pad_token_id
        backward(model.logps(Batch([group], CPU)).sum())
        sum(stock_logps(stock, group.prompt, each).sum() for each in group.completions).backward()
    assert_same_gradients(gradients(model.module), gradients(stock))
