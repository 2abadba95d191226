"""Training attention as one variable-length call a layer."""

import copy
from unittest.mock import patch

import pytest
import torch
from architectures import assert_same_gradients, build, gradients, random_groups, stock_logps
from device import flash
from device.flash import flash_on_the_cpu
from device.interpreter import on_each_device
from hypothesis import given, settings, strategies

from burnish.groups import Batch, Completion, Group
from burnish.model import tree, varlen
from burnish.model.attention import Scoring
from burnish.model.backbone import Backbone
from burnish.model.kernel import pieces
from burnish.model.language_model import LanguageModel
from burnish.model.packing import lay_out

CPU, PIECE = torch.device("cpu"), "varlen attention"
OTHERS = ("norm", "rotation", "SwiGLU", "LoRA")


@pytest.fixture(autouse=True)
def alone():
    with pieces.withheld(*OTHERS):
        yield


def assert_gives_the_stock_gradient(model_type, groups, budget=torch.inf):
    """Returns the calls of the kernel in the forward pass."""
    stock = build(model_type)
    model = LanguageModel(copy.deepcopy(stock))
    with patch.object(varlen.varlen, "varlen_attn", wraps=varlen.varlen.varlen_attn) as calls:
        actual = model.logps(Batch(groups, CPU, budget))
    expected = torch.cat([stock_logps(stock, g.prompt, each) for g in groups for each in g.completions])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    for each in (actual, expected):
        (each * torch.linspace(-1, 2, len(each))).sum().backward()
    assert_same_gradients(gradients(model.module), gradients(stock))
    return calls.call_count


@pytest.mark.parametrize(
    ("model_type", "calls"), [("llama", 2), ("mistral", 2), ("gemma3_text", 2), ("gpt2", 2), ("gemma2", 0)]
)
def test_one_call_a_layer_gives_the_stock_gradient(model_type, calls):
    with flash_on_the_cpu():
        assert assert_gives_the_stock_gradient(model_type, random_groups(longest=30)) == calls
        assert pieces.outcomes == ({PIECE: pieces.RAN} if calls else {})


def test_also_when_layers_are_computed_again_and_when_runs_are_long():
    groups = [Group([5, 6, 7], [Completion(list(range(start, start + 200))) for start in (3, 9)])]
    with flash_on_the_cpu():
        assert assert_gives_the_stock_gradient("mistral", groups, budget=16) == 2
        assert assert_gives_the_stock_gradient("mistral", random_groups(), budget=16) == 2


def test_masked_calls_serve_when_the_copies_of_keys_would_be_too_many():
    with flash_on_the_cpu(), patch.object(varlen, "MOST_KEYS", 20):
        assert assert_gives_the_stock_gradient("llama", random_groups()) == 0


def test_copies_of_a_long_prompt_are_not_kept_for_the_backward_pass():
    layout, *_ = lay_out([Group(list(range(100)), [Completion([first, 1, 2]) for first in range(30)])])
    inputs, kept = torch.randn(3, len(layout.ids), 2, 8, requires_grad=True), []
    with flash_on_the_cpu():
        plan, scoring = tree.TreePlan(layout, CPU), Scoring(1.0, None, None, None)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            plan.attend(*inputs, scoring)
    assert 0 < sum(kept) <= inputs.numel()


IDS = strategies.lists(strategies.integers(0, 2), min_size=1, max_size=7)


@settings(max_examples=25)
@given(
    strategies.lists(
        strategies.tuples(IDS, strategies.lists(IDS, min_size=1, max_size=4)), min_size=1, max_size=3
    ),
    strategies.integers(0, 3),
    strategies.sampled_from([None, 1, 3]),
)
def test_any_tree_attends_as_the_masked_calls_do(rows, cached, window):
    layout = tree.Tree(cached)
    for prompt, branches in rows:
        path = layout.grow(layout.root, prompt)
        for number, branch in enumerate(branches):
            path = layout.grow(path[: len(path) - number % 2], branch)
    torch.manual_seed(0)
    query, (key, value) = torch.randn(len(layout.ids), 4, 8), torch.randn(2, cached + len(layout.ids), 2, 8)
    given = (query, key, value, Scoring(0.3, window, None, None))
    expected = tree.TreePlan(layout, CPU).attend(*given)
    with flash_on_the_cpu():
        torch.testing.assert_close(varlen.Sequences(layout.runs(), CPU).attend(*given), expected)


def test_a_planted_fault_in_the_layout_is_caught():
    def without_the_prompt(layout):
        return [(path[-own:], own) for path, own in real(layout)]

    real = tree.Tree.runs
    with (
        flash_on_the_cpu(),
        patch.object(tree.Tree, "runs", without_the_prompt),
        patch.object(Backbone, "_self_check", return_value=None),
        pytest.raises(AssertionError, match="not close"),
    ):
        assert_gives_the_stock_gradient("llama", random_groups())


def no_gradient_for_keys(*arguments, **options):
    query, key, value = flash.backward(*arguments, **options)
    return query, torch.zeros_like(key), value


def window_one_too_wide(*arguments, **options):
    return flash.forward(*arguments, **options | {"window_size_left": options["window_size_left"] + 1})


def absent(*_, **__):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"backward": no_gradient_for_keys}, "its gradient is off"),
        ({"forward": window_one_too_wide}, "its output is off"),
        ({"forward": absent}, "only supports Ampere"),
    ],
)
def test_a_faulty_kernel_falls_back_in_one_line_and_costs_no_gradient(fault, reason, caplog):
    with flash_on_the_cpu(**fault):
        assert assert_gives_the_stock_gradient("mistral", random_groups()) == 0
        assert reason in pieces.outcomes[PIECE]
    assert len(caplog.records) == 1 and PIECE in caplog.text


@pytest.mark.parametrize("size", [64, 128])
@on_each_device
def test_the_self_check_passes_in_bfloat16(device, size):
    query, key = (torch.zeros(1, heads, size, dtype=torch.bfloat16, device=device) for heads in (4, 2))
    with flash_on_the_cpu():
        assert all(varlen.takes(query, key, key, Scoring(1.0, window, None, None)) for window in (None, 4))


def test_a_device_whose_attention_is_wrong_on_views_gets_copies(monkeypatch):
    real = tree.scaled_dot_product_attention

    def wrong_on_views(*tensors, **options):
        return real(*tensors, **options) * (1 if all(each.is_contiguous() for each in tensors[:3]) else 2)

    monkeypatch.setattr(tree, "scaled_dot_product_attention", wrong_on_views)
    monkeypatch.setattr(tree, "SOUND_ON_VIEWS", set())
    assert_gives_the_stock_gradient("llama", random_groups())
    assert LanguageModel(build("llama")).backbone.packs(10)
