"""Each Triton kernel against a naive formula in float64: in the interpreter, and on a GPU if there is one."""

import math
import random

import pytest
import torch
from device.faults import plant
from device.interpreter import interpreted, needs_triton, on_each_device, running_on

from burnish.model.kernel import pieces
from burnish.model.kernel.cuda import attention, norm, rotation, swiglu

pytestmark = needs_triton

BF16, FP32 = torch.bfloat16, torch.float32
in_each_dtype = pytest.mark.parametrize("dtype", [FP32, BF16], ids=["float32", "bfloat16"])


def seeds(quick, total):
    slow = [pytest.param(seed, marks=pytest.mark.rehearsal) for seed in range(quick, total)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def assert_near(actual, expected):
    """Number by number. The kernels compute in float32, so bfloat16 shows little more than one rounding."""
    tolerance = 2e-5 if actual.dtype == FP32 else 5e-3
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance * scale)


def among_nan(tensor, device):
    """The same values, as a view of every other row of something that is otherwise NaN."""
    around = tensor.new_full((len(tensor), 2, *tensor.shape[1:]), math.nan, device=device)
    around[:, 1] = tensor
    return around[:, 1]


def before_nan(tensor, device):
    """The same values, contiguous, with NaN from where they end."""
    around = tensor.new_full((2, *tensor.shape), math.nan, device=device)
    around[0] = tensor
    return around[0]


class Step:
    """A decoding step. `groups` has each prompt's length, and the own lengths of the rows that share it."""

    def __init__(self, groups, dtype=FP32, key_heads=2, repeats=2, size=16, window=0):
        torch.manual_seed(0)
        self.window, self.rows = window, []
        for prompt, owns in groups:
            shared = torch.randn(prompt, 2, key_heads, size).to(dtype)
            self.rows += [(shared, torch.randn(own, 2, key_heads, size).to(dtype)) for own in owns]
        self.query = 2 * torch.randn(len(self.rows), key_heads * repeats, size).to(dtype)

    def expected(self):
        result = torch.zeros(self.query.shape, dtype=torch.float64)
        for row, (prompt, own) in enumerate(self.rows):
            tokens = torch.cat([prompt, own])[-self.window :].double()
            repeats = result.shape[1] // own.shape[2]
            for head in range(result.shape[1] if len(own) else 0):
                keys, values = tokens[:, :, head // repeats].unbind(1)
                result[row, head] = (0.2 * keys @ self.query[row, head].double()).softmax(0) @ values
        return result

    def run(self, device, page=16, chosen=slice(None), spare_columns=0):
        """Also checks the store. What no row may read is NaN, and so are the pages that no row lists."""
        rows, query = self.rows[chosen], self.query[chosen]
        count = 1 + sum(math.ceil(len(part) / page) for row in rows for part in row)
        before = query.new_full((2, count, rows[0][1].shape[2], page, query.shape[2]), math.nan)
        after, free, pages, tables = before.clone(), torch.randperm(count).tolist(), {}, []
        new = torch.full_like(before[:, 0, :, 0], math.nan).repeat(len(rows), 1, 1, 1)
        for row, (prompt, own) in enumerate(rows):
            for part in (prompt, own):
                pages.setdefault(id(part), [free.pop() for _ in range(0, len(part), page) if free])
            tables.append([len(prompt), len(own), *pages[id(prompt)], *pages[id(own)]])
            tokens = [(part, index) for part in (prompt, own) for index in range(len(part)) if len(own)]
            for age, (part, index) in enumerate(reversed(tokens[-self.window :])):
                place = (slice(None), pages[id(part)][index // page], slice(None), index % page)
                after[place] = part[index]
                if age:
                    before[place] = part[index]
                else:
                    new[row] = part[index]
        width = max(map(len, tables)) + spare_columns
        upload = torch.tensor([each + free[:1] * (width - len(each)) for each in tables], device=device).int()
        keys, values = (each.to(device, copy=True) for each in before)
        key, value = among_nan(new[:, 0], device), new[:, 1].mT.contiguous().to(device).mT
        given = (among_nan(query, device), key, value, keys, values, upload[:, :2], upload[:, 2:])
        result = attention.attend_paged(*given, 0.2, self.window)
        torch.testing.assert_close(torch.stack([keys, values]).cpu(), after, rtol=0, atol=0, equal_nan=True)
        return result

    def check(self, device, page=16):
        result = self.run(device, page)
        assert result.dtype == self.query.dtype
        assert_near(result, self.expected())
        assert not result[[row for row, (_, own) in enumerate(self.rows) if not len(own)]].any()


# Holes, whole pages, no prompt, idle rows, and the first and the last place of a page.
GROUPS = [(19, [1, 16, 0, 70]), (32, [17]), (0, [1, 0, 5])]


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(attention, "SPAN", 32)


@on_each_device
@in_each_dtype
@pytest.mark.parametrize("window", [0, 1, 40, 75])
def test_attention(window, dtype, device, short_spans):
    with running_on(device, sanitize=True):
        Step(GROUPS, dtype, size=24, repeats=3, window=window).check(device)


@on_each_device
@seeds(3, 40)
def test_attention_of_any_shape(seed, device, monkeypatch):
    pick = random.Random(seed)
    monkeypatch.setattr(attention, "SPAN", pick.choice([64, 128]))
    page = pick.choice([16, 64, 256])

    def length():
        return pick.choice([0, 1, page - 1, page, page + 1, pick.randrange(200)])

    shape = (pick.randint(1, 2), [17, 1, 7, 4, 16, 32][seed % 6], [80, 256, 128, 64, 96, 8, 20][seed % 7])
    groups = [(length(), [length(), 1 + length()]) for _ in range(2)]
    with running_on(device, sanitize=True):
        Step(groups, pick.choice([FP32, BF16]), *shape, pick.choice([0, 1 + length()])).check(device, page)


@on_each_device
@pytest.mark.rehearsal
def test_attention_of_a_real_model_over_long_rows(device):
    with running_on(device):
        Step([(200, [4096, 1500])], BF16, key_heads=8, repeats=4, size=128).check(device, 64)


@on_each_device
def test_no_bit_of_a_row_depends_on_its_neighbours_or_on_the_pages(device, short_spans):
    step = Step([(19, [3, 70]), (40, [90])], key_heads=1)
    with running_on(device):
        together = step.run(device, spare_columns=9)
        assert torch.equal(step.run(device, chosen=slice(1, 2)), together[1:2])
        assert torch.equal(step.run(device, page=64), together)


@on_each_device
@pytest.mark.rehearsal
def test_a_store_of_more_numbers_than_32_bits_count(device):
    """The memory that nothing touches is only reserved, on a CPU."""
    last = 2**31 // (64 * 128) + 1
    keys, values = (torch.empty(last + 1, 1, 64, 128, dtype=BF16, device=device) for _ in range(2))
    keys[last, 0, 0], values[last, 0, 0] = 1, 3
    one, upload = keys.new_ones(1, 1, 128), torch.tensor([[0, 2, last]], dtype=torch.int32, device=device)
    with running_on(device, sanitize=True):
        result = attention.attend_paged(one, one, one, keys, values, upload[:, :2], upload[:, 2:], 0.1, 0)
    assert (result == 2).all() and (values[last, 0, 1] == 1).all()


@on_each_device
def test_no_rows_launch_nothing(device):
    none, store = torch.empty(0, 2, 16, device=device), torch.empty(2, 1, 2, 16, 16, device=device)
    upload = torch.empty(0, 3, dtype=torch.int32, device=device)
    with running_on(device):
        assert not attention.takes_paged(none, none, none, 16, 0)
        assert not len(attention.attend_paged(none, none, none, *store, upload[:, :2], upload[:, 2:], 1, 0))


def test_what_attention_cannot_take():
    query, key = torch.empty(1, 4, 16), torch.empty(1, 2, 16)
    assert not attention.takes_paged(query, key, key, 64, 0)
    with interpreted():
        for new, page in [
            ((query, key, key), 8),
            ((query, key, key), 48),
            ((query[:, :3], key, key), 64),
            ((query, key, key[..., :8]), 64),
            ((query, key.bfloat16(), key.bfloat16()), 64),
            ((query.half(), key.half(), key.half()), 64),
            ([torch.empty(1, 2, 512)] * 3, 64),
        ]:
            assert not attention.takes_paged(*new, page, 0)
        assert not pieces.outcomes
        store, upload = torch.empty(1, 2, 16, 16), torch.ones(1, 3, dtype=torch.int32)
        for keys, table in [(store.mT, upload), (store.bfloat16(), upload), (store, upload.long())]:
            with pytest.raises(ValueError, match="must be"):
                attention.attend_paged(query, key, key, keys, store, table[:, :2], table[:, 2:], 1, 0)


def assert_same_function(fast, formula, device, *inputs):
    """Twice, since a result must not differ from run to run."""
    exact = [each.double().requires_grad_() for each in inputs]
    expected, runs = formula(*exact), []
    for _ in range(2):
        ours = [before_nan(each, device).requires_grad_() for each in inputs]
        result = fast(*ours)
        grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
        runs.append([result, *torch.autograd.grad(result, ours, before_nan(grad, device))])
    assert all(map(torch.equal, *runs))
    for got, wanted in zip(
        runs[0], [expected, *torch.autograd.grad(expected, exact, grad.double())], strict=True
    ):
        assert_near(got, wanted)
    return result


def check_norm(device, rows=37, size=24, dtypes=(FP32, FP32, FP32), offset=1, scale=1.0, is_frozen=False):
    torch.manual_seed(0)
    x, weight = (scale * torch.randn(rows, size)).to(dtypes[0]), torch.randn(size).to(dtypes[1])

    def fast(x, weight=before_nan(weight, device)):  # noqa: B008
        return norm.normalise(x, weight, offset, 1e-5, dtypes[2])

    def formula(x, weight=weight.double()):  # noqa: B008
        return x / (x.pow(2).sum(-1, keepdim=True) / size + 1e-5).sqrt() * (offset + weight)

    assert assert_same_function(fast, formula, device, *[x, weight][: 2 - is_frozen]).dtype == dtypes[2]


def check_gate(device, rows=37, size=72, dtype=FP32, scale=1):
    torch.manual_seed(0)
    gate, up = torch.randn(2, rows, size).to(dtype)
    assert_same_function(
        swiglu.swiglu, lambda g, u: torch.nn.functional.silu(g) * u, device, scale * gate, up
    )


def check_rotation(
    device, tokens=19, heads=3, key_heads=1, size=24, dtypes=(FP32, FP32, FP32), order=(2, 1, 3)
):
    """Queries and keys are cut from one tensor, as where a model has a single product for both."""
    torch.manual_seed(0)
    both = torch.randn(1, heads + key_heads, tokens, size).to(dtypes[0])
    cos, sin = torch.randn(2, 1, tokens, size).to(dtypes[1])

    def fast(both):
        laid_out = torch.empty_permuted(both.shape, (0, *order), dtype=both.dtype, device=device).copy_(both)
        angles = (before_nan(each, device) for each in (cos, sin))
        results = rotation.rotate_halves(*laid_out.split([heads, key_heads], 1), *angles, dtypes[2], False)
        assert all(each[0].transpose(0, 1).is_contiguous() for each in results)
        return torch.cat(results, 1)

    def formula(both):
        sign = torch.arange(size).ge(size // 2) * 2 - 1
        return both * cos.double() + both.roll(size // 2, -1) * sign * sin.double()

    assert assert_same_function(fast, formula, device, both).dtype == dtypes[2]


# Of the input, of the weight or the angles, and of the result.
MIXES = [(FP32, FP32, BF16), (BF16, FP32, BF16), (FP32, FP32, FP32), (BF16, BF16, BF16), (FP32, BF16, FP32)]


@on_each_device
@seeds(5, 35)
def test_norm(seed, device):
    pick, size = random.Random(seed), [2560, 128, 24, 80, 896, norm.MAX_SIZE, 7][seed % 7]
    rows = pick.choice([1, 17, 33] if size > 512 else [1, 129, 600])
    shape = (rows, size, MIXES[seed % 5], pick.randrange(2), pick.choice([1e-3, 1, 1e3]))
    with running_on(device, sanitize=True):
        check_norm(device, *shape, is_frozen=seed % 3 == 2)


@on_each_device
@seeds(3, 20)
def test_swiglu(seed, device):
    pick = random.Random(seed)
    shape = (pick.choice([1, 2, 5]), [9728, 7, 2048, 1000, 48][seed % 5], [BF16, FP32][seed % 2])
    with running_on(device, sanitize=True):
        check_gate(device, *shape, [100, 1, 10][seed % 3])


@on_each_device
@seeds(5, 30)
def test_rotation(seed, device):
    pick, size = random.Random(seed), [128, 80, 64, 256, 6, 96][seed % 6]
    shape = (pick.choice([1, 2, 19]), pick.choice([1, 4, 7]), pick.choice([1, 2]), size)
    with running_on(device, sanitize=True):
        check_rotation(device, *shape, MIXES[seed % 5], pick.sample([1, 2, 3], 3))


def check_attention(device):
    Step(GROUPS[:1], key_heads=1, repeats=17, window=75).check(device)


CHECKS = {"attention": check_attention, "norm": check_norm, "swiglu": check_gate, "rotation": check_rotation}
FAULTS = {
    "the hole is read": ("attention", "(PAGE - prompt % PAGE) % PAGE", "0", "equal"),
    "the window is one too wide": ("attention", "newest + 1 - window", "newest - window", "close"),
    "a span is dropped": ("attention", "newest - first + SPAN - 1", "newest - first", "close"),
    "an idle row writes": ("attention", "own > 0", "own >= 0", "equal"),
    "two programs store one key": ("attention", "// SEATS) == 0:", "// SEATS) >= 0:", "race"),
    "a norm runs past its rows": ("norm", "(row < rows) &", "(row <= rows) &", "strays"),
    "a norm's gradient lacks a term": ("norm", "grad - unit * along", "grad", "close"),
    "a gate's gradient lacks a term": ("swiglu", "(1.0 - sigmoid)", "1.0", "close"),
    "a rotation's gradient turns the wrong way": ("rotation", "if TRANSPOSED:", "if False:", "close"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, short_spans, monkeypatch, tmp_path):
    from triton.runtime.errors import InterpreterError

    module, right, wrong, symptom = FAULTS[fault]
    plant(monkeypatch, tmp_path, module, right, wrong)
    with interpreted(sanitize=True), pytest.raises((AssertionError, InterpreterError), match=symptom):
        CHECKS[module]("cpu")


@pytest.mark.parametrize("module", CHECKS)
def test_without_a_fault_the_same_checks_pass(module, short_spans):
    with interpreted(sanitize=True):
        CHECKS[module]("cpu")
