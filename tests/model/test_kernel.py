import copy
import pickle
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from matrices import matrix
from tiny import tiny_config
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model.kernel import accelerate, cpu, kernel_name, linear, matmul

LANES = {"torch": 0, "avx2": 8, "avx512": 16}
sizes = st.sampled_from([0, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 32, 33, 48, 49, 64, 67, 97, 131, 257])
layouts = st.sampled_from(["rows", "columns", "sliced rows", "sliced columns", "strided", "expanded"])
reuses_fixture = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])


def force(name, monkeypatch):
    if LANES[name] > cpu.lanes:
        pytest.skip(f"no {name} kernel on this machine")
    monkeypatch.setattr(cpu, "lanes", LANES[name])
    monkeypatch.setattr(cpu, "max_rows", sys.maxsize)
    assert kernel_name() == name
    torch.manual_seed(0)


@pytest.fixture(params=LANES)
def variant(request, monkeypatch):
    force(request.param, monkeypatch)


@pytest.fixture(params=["avx2", "avx512"])
def calls(request, monkeypatch):
    """The arguments of each call to a C variant."""
    force(request.param, monkeypatch)
    seen, gemm = [], cpu.native.gemm
    monkeypatch.setattr(cpu.native, "gemm", lambda *arguments: (seen.append(arguments), gemm(*arguments)))
    return seen


def assert_close(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-5, atol=1e-3)


@reuses_fixture
@given(sizes, sizes, sizes, layouts, layouts)
def test_matmul_matches_float64(variant, rows, depth, columns, a_layout, b_layout):
    a, b = matrix(rows, depth, a_layout), matrix(depth, columns, b_layout)
    assert_close(matmul(a, b), a.double() @ b.double())


@reuses_fixture
@given(sizes, sizes, sizes, layouts, layouts, st.booleans())
def test_matmul_adds_to_out_and_nothing_around_it(variant, rows, depth, columns, a_layout, b_layout, flip):
    a, b = matrix(rows, depth, a_layout), matrix(depth, columns, b_layout)
    frame = matrix(rows + 2, columns + 2, "columns" if flip else "rows")
    expected, out = frame.double(), frame[1:-1, 1:-1]
    expected[1:-1, 1:-1] += a.double() @ b.double()
    assert matmul(a, b, out) is out
    assert_close(frame, expected)


@reuses_fixture
@given(sizes, sizes, sizes, st.sampled_from(["rows", "columns"]))
def test_matmul_overwrites_whatever_out_held(variant, rows, depth, columns, layout):
    a, b = matrix(rows, depth, "rows"), matrix(depth, columns, "rows")
    out = matrix(rows, columns, layout).fill_(torch.nan)
    assert matmul(a, b, out, adds=False) is out
    assert_close(out, a.double() @ b.double())


@pytest.mark.parametrize("a_layout", ["rows", "columns"])
@pytest.mark.parametrize("b_layout", ["rows", "columns"])
@pytest.mark.parametrize(
    "shape", [(3, 1301, 211), (11, 1300, 211), (19, 4099, 101), (131, 1283, 149), (263, 631, 907)]
)
def test_large_products_are_right_and_equal_on_any_thread_count(calls, shape, a_layout, b_layout):
    rows, depth, columns = shape
    a, b = matrix(rows, depth, a_layout), matrix(depth, columns, b_layout)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(matmul(a, b))
    finally:
        torch.set_num_threads(threads)
    assert [arguments[1] for arguments in calls] == [1, 2, 3]
    assert_close(results[0], a.double() @ b.double())
    assert all(torch.equal(result, results[0]) for result in results)


def test_python_threads_may_multiply_at_once(variant):
    pairs = [(matrix(70, 300), matrix(300, 200)) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for (a, b), result in zip(pairs, pool.map(lambda pair: matmul(*pair), pairs), strict=True):
            assert_close(result, a.double() @ b.double())


def test_out_may_be_an_operand(variant):
    a, b = matrix(70, 70), matrix(70, 70)
    expected = a.double() + a.double() @ b.double()
    assert_close(matmul(a, b, out=a), expected)


def test_matmul_records_no_graph_but_autograd_notices_its_writes(variant):
    a, out = matrix(3, 3).requires_grad_(), matrix(3, 3)
    loss = (a * out).sum()
    assert not matmul(a, a).requires_grad
    assert not matmul(a, a, out).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_wrong_calls_are_refused(variant):
    a = matrix(3, 4)
    for b, out in [(matrix(5, 2), None), (torch.ones(4), None), (matrix(4, 1), matrix(3, 2))]:
        with pytest.raises(InputError):
            matmul(a, b, out)
    for weight, bias in [(matrix(2, 5), None), (matrix(2, 4).double(), None), (matrix(2, 4), torch.ones(3))]:
        with pytest.raises(RuntimeError):
            linear(a, weight, bias)


def test_what_the_kernel_cannot_take_goes_to_torch(calls, monkeypatch):
    a, b = matrix(5, 9), matrix(9, 7)
    assert torch.equal(matmul(a.double(), b.double()), a.double() @ b.double())
    assert matmul(a.to("meta"), b.to("meta")).shape == (5, 7)
    assert_close(matmul(a.to_sparse(), b), a @ b)
    assert_close(torch.vmap(lambda row: linear(row, b.T))(a), a @ b)
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(a, b.T).dtype == torch.bfloat16
        assert torch.equal(matmul(a, b, torch.ones(5, 7)), 1 + (a @ b).float())
    monkeypatch.setattr(cpu, "max_rows", 4)
    assert torch.equal(matmul(a, b), a @ b)
    assert torch.equal(linear(a, b.T), functional.linear(a, b.T))
    assert not calls


@settings(reuses_fixture, max_examples=100)
@given(
    st.lists(st.integers(0, 7), max_size=3), sizes, sizes, layouts, st.booleans(),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)  # fmt: skip
def test_linear_and_its_gradients_match_float64(variant, leading, depth, columns, layout, biased, trained):
    inputs = [torch.randn(*leading, depth), matrix(columns, depth, layout), torch.randn(columns)]
    inputs = [x.requires_grad_(flag) for x, flag in zip(inputs, trained, strict=True)][: 2 + biased]
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    y, expected = linear(*inputs).mul_(2), 2 * functional.linear(*exact)
    assert_close(y, expected)
    assert y.requires_grad == expected.requires_grad
    if y.requires_grad:
        grad = torch.randn_like(y)
        y.backward(grad)
        expected.backward(grad.double())
        for x, reference in zip(inputs, exact, strict=True):
            if x.requires_grad:
                assert_close(x.grad, reference.grad)


def test_linear_computes_only_the_gradients_needed(calls):
    linear(matrix(5, 9).requires_grad_(), matrix(7, 9)).backward(matrix(5, 7))
    assert len(calls) == 2


def test_linear_has_second_derivatives(variant):
    x, weight = matrix(5, 9).requires_grad_(), matrix(7, 9).requires_grad_()

    def penalty_gradient(function):
        (grad,) = torch.autograd.grad(function(x, weight).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)[0]

    assert_close(penalty_gradient(linear), penalty_gradient(functional.linear))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("lora", [None, "before", "after"])
def test_an_accelerated_model_has_the_same_logits_and_gradients(calls, model_type, lora):
    def build(prepare):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(model_type))
        if lora == "after":
            prepare(model)
        if lora:
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        prepare(model)
        return model.eval()

    model, reference = build(accelerate), build(lambda model: None).double()
    tokens = torch.randint(3, 200, (2, 11))
    output, expected = model(tokens, labels=tokens), reference(tokens, labels=tokens)
    assert len(calls) == sum(isinstance(layer, nn.Linear | Conv1D) for layer in model.modules())
    assert_close(output.logits, expected.logits)
    (output.loss + expected.loss).backward()
    assert list(model.state_dict()) == list(reference.state_dict())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        if theirs.requires_grad:
            torch.testing.assert_close(ours.grad, theirs.grad.float(), rtol=1e-3, atol=1e-5)


def test_an_accelerated_model_saves_as_a_stock_one(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    accelerate(model)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


class Inheriting(nn.Linear):
    pass


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("kind", [nn.Linear, Inheriting, Conv1D])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_use_their_own_weights_and_hooks_run(calls, kind, clone):
    layer, x, hooked = kind(4, 4), matrix(3, 4), []
    expected = layer(x)
    accelerate(layer)
    twin = clone(layer)
    nn.init.zeros_(twin.weight)
    layer.register_forward_hook(lambda module, inputs, output: hooked.append(output))
    layer(x)
    assert_close(*hooked, expected)
    assert_close(twin(x), twin.bias.expand(3, 4))
    assert len(calls) == 2


def test_a_layer_with_its_own_forward_is_left_alone(calls):
    patched = nn.Linear(4, 4)
    patched.forward = torch.neg
    model, x = nn.Sequential(Doubling(4, 4), patched), matrix(3, 4)
    expected = model(x)
    accelerate(model)
    assert torch.equal(model(x), expected)
    assert not calls


@pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() != "x86_64" or not shutil.which("gcc"),
    reason="the kernel is not built here",
)
def test_the_kernel_is_built_and_suits_the_cpu():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = "avx512" if "avx512f" in flags else "avx2" if {"avx2", "fma"} <= flags else "torch"
    assert kernel_name() == expected, "the build hides compile errors; see them with `pip install -v -e .`"


def test_torch_serves_when_the_extension_is_absent():
    script = """
import sys
sys.modules["burnish.model.kernel._native"] = None
import torch
from burnish.model.kernel import kernel_name, linear, matmul
x = torch.ones(2, 3)
print(kernel_name(), linear(x, x).sum().item(), matmul(x, x.T, torch.ones(2, 2)).sum().item())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["torch", "12.0", "16.0"]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(128, 33, 208), (135, 1283, 512), (301, 641, 16)])
def test_tall_forward_products(calls, monkeypatch, threads, rows, depth, columns):
    x, weight = matrix(rows, depth, "sliced rows"), matrix(columns, depth, "sliced rows")
    expected = matmul(x, weight.T)
    assert_close(expected, x.double() @ weight.double().T)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert torch.equal(matmul(x, weight.T), expected)
    assert_close(matmul(x, weight.T, out=torch.ones(rows, columns)), expected + 1)
    monkeypatch.setattr(cpu, "max_rows", 127)
    calls.clear()
    assert_close(linear(x, weight), expected)
    assert bool(calls) == (cpu.lanes == 16 and columns >= 96 * threads)
