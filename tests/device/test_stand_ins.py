"""Whole models through the GPU's pieces, and the self-checks that admit those pieces."""

import collections
import copy
import subprocess
import sys

import peft
import pytest
import torch
from architectures import FAST, assert_same_gradients, build, gradients, random_groups, stock_logps
from device.faults import plant
from device.interpreter import fresh_verdicts, interpreted, needs_triton, on_each_device, running_on
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.groups import Batch
from burnish.model import frozen
from burnish.model.kernel import accelerate, compact, cpu, pieces
from burnish.model.kernel.cuda import attention, lora, norm, rotation, swiglu
from burnish.model.kernel.stand_ins import is_stand_in
from burnish.model.language_model import LanguageModel

pytestmark = needs_triton

BF16, FP32 = torch.bfloat16, torch.float32
GROUPS = random_groups(groups=2, completions=2, longest=8)
ALL_RAN = dict.fromkeys(["norm", "rotation", "SwiGLU", "LoRA"], pieces.RAN)


@pytest.fixture(autouse=True)
def with_masked_attention():
    with pieces.withheld("varlen attention"):
        yield


def tiny(model_type="qwen3", rank=0, starts_at_zero=False, **overrides):
    module = build(model_type, **{"initializer_range": 0.1} | overrides)
    for name, parameter in module.named_parameters():
        if "norm" in name or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    if rank:
        config = peft.LoraConfig(
            r=rank, lora_alpha=1.5 * rank, target_modules="all-linear", init_lora_weights=starts_at_zero
        )
        module = peft.get_peft_model(module, config).get_base_model()
    return module.eval()


def placed(stock, device, dtype):
    """A copy, as a run would hold it."""
    model = LanguageModel(copy.deepcopy(stock), dtype)
    frozen.narrow(model.module, dtype)
    model.module.to(device)
    model.backbone.device = torch.device(device)
    return model


def logps_of(model, **options):
    return model.logps(Batch(GROUPS, model.backbone.device, **options))


def assert_same_as_stock(stock, device="cpu", dtype=FP32, **options):
    model = placed(stock, device, dtype)
    actual = logps_of(model, **options).cpu()
    expected = torch.cat([stock_logps(stock, g.prompt, each) for g in GROUPS for each in g.completions])
    torch.testing.assert_close(actual, expected, atol=1e-4 if dtype == FP32 else 0.06, rtol=0)
    (actual.sum() + expected.sum()).backward()
    ours, theirs = {name: each.cpu() for name, each in gradients(model.module).items()}, gradients(stock)
    assert_same_gradients(ours, theirs, 1e-4 if dtype == FP32 else 0.05)
    # A small gradient, such as a norm's, would hide beside the largest.
    for name, grad in theirs.items():
        assert (ours[name] - grad).norm() <= (1e-3 if dtype == FP32 else 0.1) * grad.norm() + 1e-5, name


QUICK = {("llama", FP32, 0), ("qwen3", BF16, 4), ("gemma3_text", BF16, 0)}


@on_each_device
@pytest.mark.parametrize(
    ("model_type", "dtype", "rank"),
    [
        pytest.param(name, dtype, rank, marks=[] if (name, dtype, rank) in QUICK else pytest.mark.rehearsal)
        for name in ("llama", "qwen2", "qwen3", "gemma3_text")
        for dtype in (FP32, BF16)
        for rank in (0, 4)
    ],
    ids=str,
)
def test_a_model_gives_the_stock_log_probabilities_and_gradients(model_type, dtype, rank, device):
    absent = {"SwiGLU" if model_type == "gemma3_text" else None, None if rank else "LoRA"}
    with running_on(device):
        assert_same_as_stock(tiny(model_type, rank), device, dtype)
        assert pieces.outcomes == {name: ran for name, ran in ALL_RAN.items() if name not in absent}


@on_each_device
@pytest.mark.rehearsal
@pytest.mark.parametrize("model_type", FAST)
def test_every_architecture_takes_the_narrow_results(model_type, device):
    """Routers, experts and parallel blocks read a norm's result too. A router may flip on a rounding."""
    stock = tiny(model_type)
    with running_on(device):
        actual = logps_of(placed(stock, device, BF16))
        actual.sum().backward()
        assert set(pieces.outcomes.values()) <= {pieces.RAN}
    assert (actual.cpu() - logps_of(placed(stock, "cpu", FP32))).abs().median() < 0.02


@on_each_device
def test_a_piece_first_met_in_a_layer_that_is_computed_again(device):
    with running_on(device), pytest.MonkeyPatch.context() as patch:
        # Loading would otherwise meet each piece first, in the interpreter.
        patch.setattr(LanguageModel, "_head_is_separable", lambda model: True)
        patch.setattr("burnish.model.backbone.Backbone._self_check", lambda backbone: None)
        assert_same_as_stock(tiny(rank=4, num_hidden_layers=1), device, BF16, token_budget=1)
        assert pieces.outcomes == ALL_RAN


@on_each_device
def test_a_new_adapter_has_the_bits_of_its_reference_with_or_without_gradients(device):
    with running_on(device):
        model = placed(tiny("qwen2", 4, starts_at_zero=True), device, BF16)
        trained = logps_of(model)
        with torch.no_grad():
            assert torch.equal(logps_of(model), trained)
            for layer in model.module.modules():
                if isinstance(layer, peft.tuners.lora.Linear):
                    layer.lora_B["default"].weight.fill_(1)
                    layer.enable_adapters(False)
            assert torch.equal(logps_of(model), trained)


def stand_ins(module):
    return {type(each).__name__ for each in module.modules() if is_stand_in(each)}


@on_each_device
def test_a_model_stored_in_bfloat16_is_recognised_and_stays_as_it_is_stored(device):
    stock = tiny(num_hidden_layers=1).to(BF16).requires_grad_(False)
    with running_on(device):
        model = placed(stock, device, BF16)
        actual = logps_of(model).cpu()
        assert len(pieces.outcomes) == 3 and set(pieces.outcomes.values()) == {pieces.RAN}
    compact(model.module)
    assert type(model.module.model.layers[0].mlp.up_proj).__name__ == "Linear"
    torch.testing.assert_close(actual, logps_of(placed(stock.float(), "cpu", FP32)), atol=0.06, rtol=0)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_with_no_kernel_of_either_kind_no_bit_changes(dtype, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", 0)
    stock, ids = tiny(rank=4).to(dtype), torch.tensor([[5, 6, 7]])
    model = copy.deepcopy(stock)
    accelerate(model)
    assert stand_ins(model) == {"Qwen3Attention", "Qwen3MLP", "Qwen3RMSNorm", "Linear"}
    assert torch.equal(model(ids).logits, stock(ids).logits)


def test_recognition_reads_no_weight():
    with torch.device("meta"):
        module = build("qwen3")
    accelerate(module)
    assert stand_ins(module) == {"Qwen3Attention", "Qwen3MLP", "Qwen3RMSNorm"}


@pytest.mark.parametrize("name", ["mlp", "input_layernorm"])
def test_a_layer_with_one_more_parameter_keeps_its_code(name):
    layer = getattr(build("qwen3").model.layers[0], name)
    layer.gain = torch.nn.Parameter(torch.ones(()))
    accelerate(layer)
    assert not is_stand_in(layer)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


class Echo:
    """A plan that gives each head its own query, and notes what attention was handed."""

    def attend(self, query, key, value, scoring):
        self.given = (query, key, value)
        return query


@pytest.mark.parametrize("model_type", ["qwen3", pytest.param("gemma3_text", marks=pytest.mark.rehearsal)])
def test_a_decoding_layer_casts_and_copies_nothing(model_type):
    with interpreted():
        model, plan = placed(tiny(model_type, rank=4), "cpu", BF16), Echo()
        layer, x, angles = model.module.model.layers[0], torch.randn(1, 3, 32), torch.randn(1, 3, 8)
        angles = angles.repeat(1, 1, layer.self_attn.head_dim // 8)
        model.backbone.use_attention("burnish")
        with torch.no_grad(), model.backbone.autocast():
            for _ in range(2):
                with Launches() as launches:
                    y = layer(x, position_embeddings=(angles, angles), plan=plan, windows=[None, None])
        assert logps_of(model).dtype == model.backbone.states(Batch(GROUPS, x.device)).dtype == FP32
    own = {"normalise": 4, "swiglu": 1} if model_type == "qwen3" else {"normalise": 6, "gelu": 1, "mul": 1}
    assert launches.counts == {"mm": 14, "addmm_": 7, "rotate_halves": 1, "add": 2, **own}
    assert y.dtype == FP32 and all(each.dtype == BF16 and each.is_contiguous() for each in plan.given)


def test_the_backward_pass_keeps_each_activation_once():
    tokens, kept = 11, {}

    def keep(tensor):
        if tokens in tensor.shape:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // tokens
        return tensor

    with interpreted():
        model = placed(tiny(rank=4, num_hidden_layers=1), "cpu", BF16)
        layer, x = model.module.model.layers[0], torch.randn(1, tokens, 32, requires_grad=True)
        with model.backbone.autocast(), torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
            y = layer.mlp(layer.post_attention_layernorm(x))
        y.sum().backward()
    # The residual in float32. In bfloat16, its norm, three adapters' middles, and SwiGLU's inputs and result.
    assert sorted(kept.values()) == sorted([4 * 32, 2 * 32, *[2 * 4] * 3, *[2 * 48] * 3])


def test_a_layer_with_a_hook_is_called():
    calls = []
    with interpreted():
        module = tiny(rank=4)
        accelerate(module)
        layer = module.model.layers[0].mlp.up_proj
        layer.base_layer.register_forward_hook(lambda *given: calls.append(given))
        layer(torch.randn(2, 32))
    assert len(calls) == 1


def test_each_operation_has_a_true_fake_and_schema():
    torch.manual_seed(0)
    x, weight, angles = torch.randn(1, 2, 3, 16), torch.randn(16), torch.randn(1, 3, 16)
    store, upload = torch.randn(2, 2, 3, 16, 16), torch.tensor([[0, 2, 0], [0, 3, 1]], dtype=torch.int32)
    paged = (x[0], x[0], x[0], *(each.clone() for each in store), upload[:, :2], upload[:, 2:], 0.5, 0)
    calls = [
        (attention.attend_paged, paged),
        (norm.normalise, (x, weight, 0.0, 1e-6, BF16)),
        (norm.normalise_backward, (x, weight, x, 0.0, 1e-6, True)),
        (rotation.rotate_halves, (x, x, angles, angles, BF16, False)),
        (swiglu.swiglu, (x, x)),
        (swiglu.swiglu_backward, (x, x, x)),
    ]
    with interpreted():
        for operation, given in calls:
            torch.library.opcheck(operation, given, test_utils=("test_schema", "test_faketensor"))


def test_a_fake_model_trains_with_no_launch(monkeypatch):
    monkeypatch.setattr(pieces, "DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(pieces, "passes", lambda *given: True)
    module = tiny(rank=4)
    accelerate(module)
    layer = module.model.layers[0]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cpu", BF16), Launches() as launches:
        x = torch.empty(1, 5, 32, requires_grad=True)
        torch.autograd.grad(layer.mlp(layer.post_attention_layernorm(x)).sum(), x)
    assert launches.counts["normalise_backward"] == launches.counts["swiglu_backward"] == 1


FAULTS = {
    "norm": ("norm", "grad - unit * along", "grad"),
    "rotation": ("rotation", "high * cos_high - low * sin_low", "high * cos_high - low * sin_high"),
    "SwiGLU": ("swiglu", "(1.0 - sigmoid)", "1.0"),
}


@pytest.mark.parametrize("piece", ALL_RAN)
def test_a_piece_with_a_wrong_gradient_falls_back_alone(piece, monkeypatch, tmp_path, caplog):
    if piece in FAULTS:
        plant(monkeypatch, tmp_path, *FAULTS[piece])
    else:
        right = lora._Adapted.backward
        monkeypatch.setattr(lora._Adapted, "backward", lambda ctx, grad: right(ctx, grad / ctx.scale))
    with interpreted():
        assert_same_as_stock(tiny(rank=4, num_hidden_layers=1))
        assert [name for name, outcome in pieces.outcomes.items() if outcome != pieces.RAN] == [piece]
        assert len(pieces.outcomes) == len(ALL_RAN)
    (line,) = caplog.messages
    assert line.startswith(f"GPU path: {piece} is off") and "gradient" in line and "\n" not in line


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("newest + 1 - window", "newest - window"),
        ("own > 0", "own >= 0"),
        *(
            pytest.param(*each, marks=pytest.mark.rehearsal)
            for each in [
                ("(PAGE - prompt % PAGE) % PAGE", "0"),
                ("(PAGE - prompt % PAGE) % PAGE", "PAGE - prompt % PAGE"),
                ("mixed * fade[:, None] + mean", "mixed + mean"),
                ("top + tl.log(total)", "top"),
                ("Values + place * SIZE + column, value", "Values + place * SIZE + column, key"),
                ("tl.load(Values + stored, mask=is_stored", "tl.load(Values + stored, mask=column < SIZE"),
            ]
        ),
    ],
)
def test_the_self_check_catches_faulty_attention(right, wrong, monkeypatch, tmp_path, caplog):
    plant(monkeypatch, tmp_path, "attention", right, wrong)
    new = torch.empty(1, 2, 16, dtype=BF16)
    with interpreted(sanitize=True):
        assert not attention.takes_paged(new, new, new, 16, 4096)
        assert not attention.takes_paged(new, new, new, 16, 4096)
    (line,) = caplog.messages
    assert line.startswith("GPU path: paged attention is off") and "self-check" in line


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP32, marks=pytest.mark.rehearsal)], ids=str)
def test_the_self_checks_pass_at_a_real_model_s_sizes_and_draw_nothing(dtype, device):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=device)

    state, angles = torch.get_rng_state(), empty(1, 1, 128, dtype=FP32)
    with running_on(device), torch.no_grad(), torch.autocast(device, BF16, enabled=dtype == BF16):
        for window in (0, 1024):
            assert attention.takes_paged(empty(1, 32, 128), empty(1, 8, 128), empty(1, 8, 128), 64, window)
        assert norm.takes_norm(empty(1, 2560, dtype=FP32), empty(2560, dtype=FP32), True)
        assert norm.takes_norm(empty(1, 128), empty(128, dtype=FP32), True)
        assert rotation.takes_rotation(empty(1, 32, 1, 128), empty(1, 8, 1, 128), angles, angles)
        assert swiglu.takes_gate(empty(1, 9728), empty(1, 9728))
        assert lora.takes_adapter(empty(1, 8), empty(8, 8), empty(2, 8, dtype=FP32), empty(8, 2, dtype=FP32))
    assert torch.equal(torch.get_rng_state(), state)


def test_with_no_triton_the_layers_run_their_own_code(monkeypatch, caplog):
    kernels = "burnish.model.kernel.cuda.kernels"
    for name in [each for each in sys.modules if each.startswith(kernels)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, kernels, None)
    monkeypatch.setattr(pieces, "DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(cpu, "lanes", 0)
    with fresh_verdicts():
        assert_same_as_stock(tiny(rank=4))
        assert [name for name, outcome in pieces.outcomes.items() if outcome == pieces.RAN] == ["LoRA"]
    assert len(caplog.messages) == 3 and all("ModuleNotFoundError" in line for line in caplog.messages)


@pytest.mark.rehearsal
def test_the_pieces_import_without_triton():
    code = "import sys; sys.modules['triton'] = None; import burnish.model.kernel.cuda.attention"
    subprocess.run([sys.executable, "-c", code], check=True)
