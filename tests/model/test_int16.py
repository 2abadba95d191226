"""Products in 16-bit integers, against float64."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from matrices import matrix
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from burnish.model.head import Head
from burnish.model.kernel import accelerate, cpu, int16, linear, matmul
from burnish.model.kernel.kept import KeptRows, among
from burnish.model.kernel.products import multiply_each

pytestmark = pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")

BLOCK = 192
heights = st.sampled_from([24, 25, 66, 67, 128, 129, 300, 700])
sizes = st.sampled_from([128, 129, 143, 160, 176, 191, 192, 193, 257, 768, 769, 1000])
layouts = st.sampled_from(["rows", "columns", "sliced rows", "sliced columns"])


@pytest.fixture(autouse=True, scope="module")
def in_int16():
    with int16.multiplying(True):
        yield


@pytest.fixture(params=[(8, False), (16, False), (16, True)], ids=["avx2", "avx512", "winograd"])
def lanes(request, monkeypatch):
    lanes, by_winograd = request.param
    if lanes > cpu.lanes:
        pytest.skip("no AVX-512 on this machine")
    monkeypatch.setattr(cpu, "lanes", lanes)
    monkeypatch.setattr(int16, "by_winograd", by_winograd)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def rounded(lines):
    """What the kernel is to make of each row: whole steps, in blocks whose norm and largest both fit."""
    blocks = []
    for block in lines.double().split(BLOCK, 1):
        step = torch.maximum(block.norm(dim=1) / 46320, block.abs().amax(1) / 16383)[:, None]
        blocks.append((block / step).round() * step)
    return torch.cat(blocks, 1)


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


@settings(max_examples=80)
@given(heights, sizes, sizes, layouts, layouts, st.booleans())
def test_a_product_is_that_of_the_rounded_operands(rows, columns, depth, a_layout, b_layout, adds):
    torch.manual_seed(0)
    a, b = matrix(rows, depth, a_layout), matrix(depth, columns, b_layout)
    out = matrix(rows, columns, "sliced rows") if adds else None
    start = out.double() if adds else 0
    product = matmul(a, b, out)
    assert error(product, start + rounded(a) @ rounded(b.T).T) < 1.5e-5
    assert 3e-5 < error(product, start + a.double() @ b.double()) < 2e-4
    if adds:
        assert out._base.isnan().sum() == out._base.numel() - out.numel()


@pytest.mark.skipif(cpu.lanes < 16, reason="no AVX-512 on this machine")
@settings(max_examples=80)
@given(heights, sizes, sizes, layouts, layouts, st.booleans(), st.sampled_from([1, 9]))
def test_every_way_gives_the_same_bits(rows, columns, depth, a_layout, b_layout, adds, power):
    """A high power leaves a few values in each block, which take the largest integers."""
    torch.manual_seed(0)
    a, b, start = matrix(rows, depth, a_layout), matrix(depth, columns, b_layout), matrix(rows, columns)
    a.pow_(power), b.pow_(power)
    with patch.object(cpu, "lanes", 8):
        expected = matmul(a, b, start.clone() if adds else None)
    for by_winograd in (False, True):
        with patch.object(int16, "by_winograd", by_winograd):
            assert torch.equal(matmul(a, b, start.clone() if adds else None), expected)


def test_the_largest_integers_may_meet_at_any_two_places(lanes):
    signs = torch.eye(200).repeat(2, 1) * torch.tensor([1, -1]).repeat_interleave(200)[:, None]
    torch.testing.assert_close(matmul(signs, signs.T), signs @ signs.T, rtol=1e-6, atol=0)
    # Among zeros, a sum that had wrapped around would be multiplied by 0.
    signs += 1e-3
    torch.testing.assert_close(matmul(signs, signs.T), signs @ signs.T, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("rows", "columns"), [(24, 130), (130, 1400), (1400, 130), (1400, 1400)])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_sum_of_products_does_not_depend_on_the_threads(rows, columns, layout, threads):
    torch.manual_seed(0)
    a, b, start = matrix(rows, 800, layout), matrix(800, columns, layout), matrix(rows, columns)
    threads(1)
    expected = matmul(a, b, start.clone())
    assert error(expected, start + a.double() @ b.double()) < 2e-4
    for count in (2, 5, 12):
        threads(count)
        assert torch.equal(matmul(a, b, start.clone()), expected)


@pytest.mark.parametrize("rows", [[130], [24, 700], [576, 192, 192], [25, 31, 29], [200, 8]], ids=str)
@pytest.mark.parametrize(("depth", "columns"), [(130, 128), (1600, 700), (40, 200)])
def test_products_that_share_an_operand_give_the_bits_that_each_does_alone(rows, depth, columns, threads):
    torch.manual_seed(0)
    b = matrix(depth, columns)
    products = [(matrix(n, depth, "columns"), matrix(n, columns), bool(i % 2)) for i, n in enumerate(rows)]
    expected = [matmul(a, b, out.clone(), adds=adds) for a, out, adds in products]
    for count in (1, 2, 3, 12):
        threads(count)
        copies = [(a, out.clone(), adds) for a, out, adds in products]
        multiply_each(copies, b)
        torch.testing.assert_close([out for _, out, _ in copies], expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("size", [1e-15, 1, 1e15])
def test_no_sum_overflows_where_lines_are_parallel(lanes, layout, size):
    """Each row has another count of equal values, so that all of them round up in some."""
    a = matrix(400, 400, layout).copy_(torch.ones(400, 400).tril() * size)
    for sign in (1, -1):
        expected = sign * a.double() @ a.double().T
        torch.testing.assert_close(matmul(a, sign * a.T).double(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("value", [0, 1e-30, 1e-41, 1e6, 1e30, torch.inf, torch.nan])
def test_an_odd_row_changes_no_other_and_is_never_wrong_and_finite(lanes, layout, value):
    torch.manual_seed(0)
    a, b = matrix(70, 200, layout), matrix(200, 130)
    before = matmul(a, b)
    a[5] *= value if value < 1 else 1
    a[5, 9] = value
    after, others = matmul(a, b), torch.arange(70) != 5
    assert torch.equal(after[others], before[others])
    if value < 1e19:
        torch.testing.assert_close(after[5], a[5] @ b, rtol=0, atol=1e-3 * value + 1e-20)
    else:
        assert not after[5].isfinite().any()


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
@pytest.mark.parametrize(("depth", "columns"), [(130, 200), (1700, 1500)])
def test_a_row_s_result_depends_on_no_other_row_thread_or_kept_copy(lanes, kind, depth, columns, threads):
    torch.manual_seed(0)
    layer, x = nn.Linear(depth, columns) if kind is nn.Linear else Conv1D(columns, depth), matrix(600, depth)
    accelerate(layer.requires_grad_(False))
    expected, copies = layer(x), int16.RoundedWeights()
    for count in (1, 2, 3, 7):
        threads(count)
        assert torch.equal(torch.cat([layer(each) for each in x.split([1, 2, 3, 5, 139, 450])]), expected)
        with copies.in_use([layer]):
            assert int16.address_of_rounded(layer.weight if kind is nn.Linear else layer.weight.T)
            assert torch.equal(torch.cat([layer(each) for each in x.split([7, 143, 450])]), expected)


def test_a_kept_copy_follows_its_weight_at_the_same_address():
    layer, x, copies, addresses = nn.Linear(128, 128), matrix(3, 128), int16.RoundedWeights(), set()
    for _ in range(2):
        layer.weight.data.normal_()
        expected = linear(x, layer.weight)
        with copies.in_use([layer]):
            addresses.add(int16.address_of_rounded(layer.weight))
            assert torch.equal(linear(x, layer.weight), expected)
    assert len(addresses) == 1


@torch.no_grad()
def test_a_fixed_head_is_rounded_once_and_gives_the_same_bits():
    layer, states = nn.Linear(128, 300), matrix(200, 128)
    head, expected = Head(layer), Head(layer).logits(states)
    head.fix()
    with patch.object(int16, "_round", wraps=int16._round) as rounding:
        assert torch.equal(head.logits(states), expected)
        assert torch.equal(head.reduce(states, lambda logits, _: logits), expected)
        with int16.multiplying(False):
            assert error(head.logits(states), layer(states).double()) < 1e-6
    assert rounding.call_count == 1


def test_a_layer_s_gradients_are_rounded_too_and_a_narrow_layer_is_not():
    torch.manual_seed(0)
    for columns, least, most in [(140, 3e-5, 2e-4), (16, 0, 1e-6)]:
        inputs, grad = [matrix(200, 130), matrix(columns, 130)], matrix(200, columns)
        plain = [each.double().requires_grad_() for each in inputs]
        y, expected = linear(*(each.requires_grad_() for each in inputs)), functional.linear(*plain)
        ours, theirs = (
            torch.autograd.grad(y, inputs, grad),
            torch.autograd.grad(expected, plain, grad.double()),
        )
        for actual, exact in zip([y.detach(), *ours], [expected.detach(), *theirs], strict=True):
            assert least < error(actual, exact) < most


@given(st.sampled_from([1, 15, 16, 17, 32, 33, 192, 193, 3073, 3100]))
def test_kept_rows_come_back_within_half_a_step(size):
    torch.manual_seed(0)
    rows, kept = matrix(4, size) * torch.logspace(-6, 6, 4)[:, None], KeptRows(3, size, in_int16=True)
    kept.copy(rows, np.array([2, -1, 1, 0], np.int32), scatter=True)
    back = torch.zeros(4, size)
    kept.copy(back, np.array([2, -1, 1, 0], np.int32), scatter=False)
    rows[1] = 0
    assert ((back - rows).abs() <= rows.abs().amax(1, keepdim=True) / 32767 * 0.51).all()


@given(st.sampled_from([16, 208, 3088]), st.sampled_from([1, 2]), st.booleans(), st.sampled_from([0, 0.3, 1]))
def test_kept_rows_are_summed_among_fresh_ones(size, count, has_base, fresh_share):
    torch.manual_seed(0)
    rows, slots, is_fresh = (
        torch.randn(count, 40, size),
        torch.randperm(40).int(),
        torch.rand(40) < fresh_share,
    )
    terms = [KeptRows(40, size, in_int16=True) for _ in rows]
    for term, each in zip(terms, rows, strict=True):
        term.copy(each, slots.numpy(), scatter=True)
    onto, fresh = matrix(40, size) if has_base else None, torch.randn(int(is_fresh.sum()), size)
    expected = rows.sum(0) + (onto if has_base else 0)
    expected[is_fresh], slots[is_fresh] = fresh, ~torch.arange(len(fresh)).int()
    actual = among(terms, fresh, slots, onto)
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-4)
    assert torch.equal(actual[is_fresh], fresh)
