"""The kernel's row-by-row operations, against their formulas in float64."""

import copy

import peft
import pytest
import torch
from architectures import assert_same_gradients, build, gradients, random_groups, stock_logps
from hypothesis import given, strategies as st
from torch.nn import functional
from transformers.models.llama import modeling_llama

from burnish.groups import Batch
from burnish.model.kernel import (
    Softmax,
    accelerate,
    attend_decoding,
    compact,
    cpu,
    fused,
    kl_leaving_slopes,
    softmax_kl,
    token_logps,
)
from burnish.model.language_model import LanguageModel

pytestmark = pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")

rows = st.sampled_from([1, 2, 31, 33, 300])
vectors = st.sampled_from([8, 16, 24, 72, 80, 128])


def assert_same_function(actual, formula, *inputs):
    ours = [each.clone().requires_grad_() for each in inputs]
    exact = [each.double().requires_grad_() for each in inputs]
    result, expected = actual(*ours), formula(*exact)
    grad = torch.randn(expected.shape)
    pairs = zip(
        (result, *torch.autograd.grad(result, ours, grad)),
        (expected, *torch.autograd.grad(expected, exact, grad.double())),
        strict=True,
    )
    for got, wanted in pairs:
        torch.testing.assert_close(
            got.double(), wanted, rtol=1e-5, atol=2e-6 * wanted.abs().max().item() + 1e-6
        )
    with torch.no_grad():
        assert torch.equal(actual(*inputs), result)


@given(rows, vectors, st.sampled_from([0, 1]), st.sampled_from([1e-3, 1, 1e3]))
def test_rms_norm(count, size, offset, scale):
    torch.manual_seed(0)
    assert_same_function(
        lambda x, weight: fused.rms_norm(x, weight, offset, 1e-5),
        lambda x, weight: x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (offset + weight),
        scale * torch.randn(size, count).T,
        torch.randn(size),
    )


@given(rows, vectors, st.sampled_from([0, 1, 100]))
def test_swiglu(count, size, scale):
    torch.manual_seed(0)
    gate, up = torch.randn(2, count, size)
    assert_same_function(fused.swiglu, lambda gate, up: gate * gate.sigmoid() * up, scale * gate, up)


@given(rows, st.integers(1, 3), st.sampled_from([16, 48]), st.permutations([1, 2, 3]))
def test_rotation_in_any_layout(tokens, heads, size, order):
    torch.manual_seed(0)
    x = torch.empty_permuted((1, heads, tokens, size), (0, *order)).normal_()
    cos, sin = torch.randn(2, 1, tokens, size)
    assert fused.takes_rotation(x, cos, sin)
    assert_same_function(
        lambda x: fused.rotate(x, cos, sin),
        lambda x: modeling_llama.apply_rotary_pos_emb(x, x, cos, sin)[0],
        x,
    )


@pytest.mark.parametrize("lanes", sorted({0, 8, cpu.lanes}))
@pytest.mark.parametrize("vocabulary", [2, 8, 259, 50257])
def test_softmax(vocabulary, lanes, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", lanes)
    torch.manual_seed(0)
    logits, tokens = 4 * torch.randn(5, vocabulary) - 100, torch.randint(1, vocabulary, (5,))
    logits[2, 0] = -torch.inf
    exact, softmax = (logits.double() / 0.5).softmax(-1), Softmax(logits, 0.5)
    torch.testing.assert_close(softmax.probabilities(), exact.float(), rtol=1e-4, atol=1e-30)
    torch.testing.assert_close(
        softmax.entropies(), torch.special.entr(exact).sum(-1).float(), rtol=0, atol=1e-4
    )
    if lanes:
        assert_same_function(
            lambda x: token_logps(x, tokens, 0.5),
            lambda x: -functional.cross_entropy(x / 0.5, tokens, reduction="none"),
            logits,
        )


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("is_reverse", [True, False])
@pytest.mark.parametrize(("vocabulary", "temperature"), [(2, 1.0), (259, 0.5), (50257, 1.25)])
def test_the_kl_of_two_softmaxes(vocabulary, temperature, is_reverse, native, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", cpu.lanes * native)
    torch.manual_seed(0)
    logits, fixed = 3 * torch.randn(5, vocabulary) - 20, 3 * torch.randn(5, vocabulary) + 10
    fixed[4], weights = logits[4], torch.randn(5)
    exact = logits.double().requires_grad_()
    own, other = ((each / temperature).log_softmax(-1) for each in (exact, fixed.double()))
    p, q = (own, other) if is_reverse else (other, own)
    expected = (p.exp() * (p - q)).sum(-1)
    actual = softmax_kl(logits.requires_grad_(), fixed, temperature, is_reverse=is_reverse)
    (actual @ weights + expected @ weights.double()).backward()
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(logits.grad, exact.grad.float(), rtol=1e-4, atol=1e-5)
    assert actual[4] == 0 and not logits.grad[4].any()


@pytest.mark.parametrize("lanes", sorted({8, cpu.lanes}))
@pytest.mark.parametrize("is_reverse", [True, False])
@pytest.mark.parametrize(("vocabulary", "temperature"), [(2, 1.0), (259, 0.3), (512, 1.0), (50257, 1.25)])
def test_a_kl_that_leaves_its_slopes(vocabulary, temperature, is_reverse, lanes, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", lanes)
    torch.manual_seed(0)
    logits, fixed = 3 * torch.randn(5, vocabulary) - 20, 3 * torch.randn(5, vocabulary) + 10
    fixed[3], fixed[4], tokens = logits[3] + 0.1 * fixed[3], logits[4], torch.randint(vocabulary, (5,))
    exact = logits.double().requires_grad_()
    own, other = ((each / temperature).log_softmax(-1) for each in (exact, fixed.double()))
    p, q = (own, other) if is_reverse else (other, own)
    expected = torch.stack([(p.exp() * (p - q)).sum(-1), own[range(5), tokens], other[range(5), tokens]], 1)
    expected[:, 0].sum().backward()
    actual = kl_leaving_slopes(logits, fixed, tokens, temperature, is_reverse=is_reverse)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(logits, exact.grad.float(), rtol=1e-4, atol=1e-5)
    assert actual[4, 0] == 0 and not logits[4].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 9, 18])
def test_a_logit_that_is_not_finite_spoils_its_row_alone(bad, place):
    logits = torch.zeros(2, 19)
    logits[0, place] = bad
    assert token_logps(logits, torch.tensor([3, 3])).isnan().tolist() == [True, False]
    for sides in ((logits.clone(), torch.zeros(2, 19)), (torch.zeros(2, 19), logits)):
        kl = kl_leaving_slopes(*sides, torch.tensor([3, 3]), 1.0, is_reverse=True)[:, 0]
        assert kl.isnan().tolist() == [True, False]


@given(
    st.integers(1, 6),
    vectors,
    st.sampled_from([0, 1, 5, 45, 129]),
    st.sampled_from([1, 5, 64]),
    st.integers(0, 99),
)
def test_decoding_attention(repeats, size, window, page, seed):
    torch.manual_seed(seed)
    query, (key, value), width = (
        torch.randn(4, 2 * repeats, size),
        torch.randn(2, 4, 2, size),
        350 // page + 2,
    )
    lengths = torch.stack(
        [torch.randint(171, (4,)), torch.randint(1, 180, (4,)) * torch.tensor([1, 0, 1, 1])], 1
    )
    upload = torch.cat([lengths, torch.randperm(4 * width).view(4, width)], 1).int()
    store = torch.full((2, 4 * width, 2, page, size), torch.nan)
    written, expected = store.clone(), torch.zeros_like(query)
    for row in (0, 2, 3):
        prompt, own = lengths[row].tolist()
        start = prompt + -prompt % page
        at = torch.tensor([*range(prompt), *range(start, start + own)][-window:])
        pages, places = upload[row, 2 + at // page], at % page
        seen = torch.cat([torch.randn(len(at) - 1, 2, 2, size), torch.stack([key[row], value[row]])[None]])
        store[:, pages[:-1], :, places[:-1]], written[:, pages, :, places] = seen[:-1], seen
        keys, values = seen.double().permute(1, 2, 0, 3).repeat_interleave(repeats, 1)
        expected[row] = ((0.3 * query[row, :, None].double() @ keys.mT).softmax(-1) @ values)[:, 0]
    actual = attend_decoding(query, key, value, *store, upload[:, :2], upload[:, 2:], 0.3, window)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(store, written, rtol=0, atol=0, equal_nan=True)


def fused_layers(model):
    return {type(each).__name__ for each in model.modules() if type(each).__module__.endswith("stand_ins")}


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("llama", {"LlamaAttention", "LlamaMLP", "LlamaRMSNorm"}),
        ("qwen3", {"Qwen3Attention", "Qwen3MLP", "Qwen3RMSNorm"}),
        # Gemma's MLP has a GELU. Cohere centres before it normalises, and rotates interleaved pairs.
        ("gemma3_text", {"Gemma3Attention", "Gemma3RMSNorm"}),
        ("cohere", {"CohereMLP"}),
    ],
)
def test_only_layers_that_compute_the_same_are_fused(model_type, names):
    stock, groups = build(model_type, head_dim=16), random_groups()
    rotation, state = modeling_llama.apply_rotary_pos_emb, torch.get_rng_state()
    model = LanguageModel(copy.deepcopy(stock))
    assert fused_layers(model.module) == names
    assert modeling_llama.apply_rotary_pos_emb is rotation
    assert torch.equal(torch.get_rng_state(), state)
    actual = model.logps(Batch(groups, torch.device("cpu")))
    expected = torch.cat([stock_logps(stock, g.prompt, each) for g in groups for each in g.completions])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    (actual.sum() + expected.sum()).backward()
    assert_same_gradients(gradients(model.module), gradients(stock))


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_dropout": 0.5}], ids=str
)
@pytest.mark.parametrize("mode", ["eval", "train", "disabled", "merged", "two adapters"])
def test_lora_layers_compute_what_peft_s_do(options, mode):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    stock, ids = peft.get_peft_model(build("qwen2"), config), torch.randint(3, 99, (2, 5))
    if mode == "two adapters":
        stock.add_adapter("other", config)
        stock.base_model.set_adapter(["default", "other"])
    elif mode == "merged":
        stock.merge_adapter()
    model, results = copy.deepcopy(stock), []
    accelerate(model)
    assert "Linear" in fused_layers(model)
    for each in (model, stock):
        each.train(mode == "train").requires_grad_()
        if mode == "disabled":
            each.disable_adapter_layers()
        torch.manual_seed(0)
        results.append(each(ids, labels=ids))
        results[-1].loss.backward()
    torch.testing.assert_close(results[0].logits, results[1].logits, atol=1e-4, rtol=1e-4)
    assert_same_gradients(gradients(model), gradients(stock))


def test_fused_layers_serve_what_the_kernel_does_not_take():
    stock, ids = build("llama", head_dim=16), torch.randint(3, 99, (2, 5))
    model = copy.deepcopy(stock)
    accelerate(model)
    assert torch.equal(model.double()(ids).logits, stock.double()(ids).logits)


def test_weights_of_zero_do_not_hide_another_activation():
    model = build("gemma2")
    torch.nn.init.zeros_(model.model.layers[0].mlp.down_proj.weight)
    accelerate(model)
    assert "Gemma2MLP" not in fused_layers(model)


def test_a_norm_that_cannot_take_the_probe_keeps_its_code():
    from transformers.models.xlstm.modeling_xlstm import xLSTMMultiHeadLayerNorm

    layer = xLSTMMultiHeadLayerNorm(num_heads=2, head_dim=8)
    accelerate(layer)
    assert type(layer) is xLSTMMultiHeadLayerNorm


@pytest.mark.parametrize(("published", "shrinks"), [(torch.bfloat16, True), (torch.float32, False)])
def test_compact_weights_change_no_bit_of_the_result(published, shrinks):
    module = build("llama").to(published).float().requires_grad_(False)
    model, batch = LanguageModel(module), Batch(random_groups(), torch.device("cpu"))
    size, expected = module.get_memory_footprint(), model.logps(batch)
    compact(module)
    assert (module.get_memory_footprint() < size) == shrinks
    assert torch.equal(model.logps(batch), expected)
