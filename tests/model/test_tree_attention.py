"""The kernel's attention over a tree, against a masked softmax in float64."""

import pytest
import torch
from architectures import FAST, assert_same_gradients, build, gradients, random_groups, stock_logps
from hypothesis import given, strategies as st

from burnish.groups import Batch
from burnish.model import tree
from burnish.model.kernel import attend_tree, cpu, int16, spans_of
from burnish.model.kernel.tree import Attention
from burnish.model.language_model import LanguageModel

pytestmark = pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")


def random_parents(count, branching):
    """Mostly chains, in no particular order of branches, and with several roots."""
    jumps = torch.rand(count) < branching
    return [int(torch.randint(-1, place, ())) if jumps[place] else place - 1 for place in range(count)]


def masked_attention(query, key, value, parents, window):
    visible = torch.zeros(len(key), len(key), dtype=torch.bool)
    for place in range(len(key)):
        seen = [place]
        while parents[seen[-1]] >= 0 and len(seen) != window:
            seen.append(parents[seen[-1]])
        visible[place, seen] = True
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = 0.3 * torch.einsum("qhd,khd->hqk", query, key)
    weights = scores.masked_fill(~visible[-len(query) :], -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


@given(
    queries=st.sampled_from([1, 15, 16, 17, 130, 260]),
    cached=st.sampled_from([0, 3, 200]),
    heads=st.sampled_from([(1, 1), (3, 1), (2, 3), (1, 5)]),
    size=st.sampled_from([16, 48, 80]),
    window=st.sampled_from([None, 1, 7, 100]),
    branching=st.sampled_from([0, 0.03, 0.5]),
    sharpness=st.sampled_from([1, 30]),
    lanes=st.sampled_from([8, cpu.lanes]),
    threads=st.sampled_from([1, 2, 3, 9]),
)
def test_values_and_gradients(queries, cached, heads, size, window, branching, sharpness, lanes, threads):
    torch.manual_seed(0)
    (key_heads, repeats), parents = heads, random_parents(cached + queries, branching)
    query, grad = torch.randn(2, queries, key_heads * repeats, size)
    inputs = (sharpness * query, *torch.randn(2, cached + queries, key_heads, size))
    ours, exact = (
        [each.to(kind).clone().requires_grad_() for each in inputs] for kind in (torch.float, torch.double)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "lanes", lanes)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        result = attend_tree(*ours, spans_of(parents), 0.3, window)
        got = (result, *torch.autograd.grad(result, ours, grad))
    expected = masked_attention(*exact, parents, window)
    wanted = (expected, *torch.autograd.grad(expected, exact, grad.double()))
    for actual, right in zip(got, wanted, strict=True):
        tolerance = 2e-5 * sharpness * (1 + right.abs().max().item())
        torch.testing.assert_close(actual.double(), right, rtol=0, atol=tolerance)


@given(
    share=st.sampled_from([0.02, 0.3, 1]),
    window=st.sampled_from([None, 7]),
    branching=st.sampled_from([0, 0.03, 0.5]),
    lanes=st.sampled_from([8, cpu.lanes]),
)
def test_any_tokens_may_be_the_queries_and_the_backward_pass_gives_the_result(
    share, window, branching, lanes
):
    torch.manual_seed(0)
    parents, places = random_parents(300, branching), (torch.rand(300) < share).nonzero()[:, 0]
    (query, grad), (key, value) = torch.randn(2, 300, 6, 16), torch.randn(2, 300, 2, 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "lanes", lanes)
        attention = Attention(query[places], key, value, spans_of(parents), places.int(), 0.3, window)
        got = [*attention.gradients(grad[places], with_result=True), attention.result()]
    exact = [each.double().requires_grad_() for each in (query, key, value)]
    expected = masked_attention(*exact, parents, window)[places]
    of_query, *others = torch.autograd.grad(expected, exact, grad[places].double())
    wanted = [of_query[places], *others, expected, expected]
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-5, check_dtype=False)


def gradients_in_int16(attention, grad, lanes, threads=2):
    with pytest.MonkeyPatch.context() as patch, int16.multiplying(True):
        patch.setattr(cpu, "lanes", lanes)
        patch.setattr(int16, "NARROWEST", 1)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        return attention.gradients(grad, with_result=True)


@given(
    tokens=st.sampled_from([5, 96, 97, 301]),
    share=st.sampled_from([0.1, 1]),
    heads=st.sampled_from([(1, 1), (3, 1), (2, 2), (2, 3), (1, 5)]),
    size=st.sampled_from([16, 48, 64, 96]),
    window=st.sampled_from([None, 2, 7, 100]),
    branching=st.sampled_from([0, 0.03, 0.5]),
    magnitude=st.sampled_from([1e-12, 1, 1e6]),
    key_bias=st.sampled_from([0, 300]),
    lanes=st.sampled_from([8, cpu.lanes]),
    threads=st.sampled_from([1, 2, 9]),
)
def test_in_int16_the_gradients_are_right_up_to_rounding(
    tokens, share, heads, size, window, branching, magnitude, key_bias, lanes, threads
):
    torch.manual_seed(0)
    (key_heads, repeats), parents = heads, [-1, 0, *random_parents(tokens, branching)[2:]]
    places = (torch.rand(tokens) < share).index_fill(0, torch.tensor(1), True).nonzero()[:, 0]
    (query, grad), (key, value) = (torch.randn(2, tokens, key_heads * each, size) for each in (repeats, 1))
    grad = magnitude * grad[places]
    key[..., :4] += key_bias
    attention = Attention(query[places], key, value, spans_of(parents), places.int(), 0.3, window)
    exact = [each.double().requires_grad_() for each in (query, key, value)]
    expected = masked_attention(*exact, parents, window)[places]
    of_query, *others = torch.autograd.grad(expected, exact, grad.double())
    got = gradients_in_int16(attention, grad, lanes, threads)
    for actual, right in zip(got, [of_query[places], *others, expected], strict=True):
        assert (actual - right).norm() < 1e-3 * right.norm()


@pytest.mark.parametrize("lanes", sorted({8, cpu.lanes}))
def test_in_int16_no_sum_overflows_where_all_lines_point_one_way(lanes):
    query, key, value = torch.ones(200, 8, 256), torch.ones(200, 1, 256), torch.ones(200, 1, 256)
    attention = Attention(query, key, value, spans_of(range(-1, 199)), torch.arange(200).int(), 0.01, None)
    *_, of_value, result = gradients_in_int16(attention, query, lanes)
    torch.testing.assert_close(result, query, rtol=1e-3, atol=0)
    expected = 8 * (1 / torch.arange(200, 0, -1)).cumsum(0).flip(0)
    torch.testing.assert_close(of_value, expected[:, None, None].expand_as(value), rtol=1e-3, atol=0)


@pytest.mark.parametrize("lanes", sorted({8, cpu.lanes}))
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "gradient"])
def test_in_int16_a_value_that_is_not_finite_shows_in_the_gradient(place, bad, lanes):
    *inputs, grad = tensors = torch.randn(4, 20, 1, 16)
    tensors[place, 4, 0, 3] = bad
    attention = Attention(*inputs, spans_of(range(-1, 19)), torch.arange(20).int(), 1.0, None)
    assert not gradients_in_int16(attention, grad, lanes)[0].isfinite().all()


def test_a_score_that_is_not_a_number_shows_in_the_result():
    query, key, value = torch.randn(3, 20, 1, 16)
    key[4] = torch.nan
    result = attend_tree(query, key, value, spans_of(range(-1, 19)), 1.0, None)
    assert result[4:].isnan().all() and not result[:4].isnan().any()
    attention = Attention(query, key, value, spans_of(range(-1, 19)), torch.arange(20).int(), 1.0, None)
    assert attention.gradients(torch.ones_like(query))[0][4:].isnan().all()


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_a_model_with_heads_that_suit_it_trains_as_the_stock_one(model_type, monkeypatch):
    assert model_type in FAST
    wide = {"hidden_size": 64} if model_type == "gpt2" else {"head_dim": 16}
    stock, model = build(model_type, **wide), LanguageModel(build(model_type, **wide))
    monkeypatch.setattr(tree, "_Masked", None)
    groups = random_groups(longest=40)
    logps = model.logps(Batch(groups, torch.device("cpu")))
    expected = torch.cat(
        [stock_logps(stock, group.prompt, each) for group in groups for each in group.completions]
    )
    torch.testing.assert_close(logps, expected, rtol=0, atol=1e-4)
    logps.sum().backward()
    expected.sum().backward()
    assert_same_gradients(gradients(model.module), gradients(stock))
