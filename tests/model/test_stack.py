"""The backward pass that is written out for Llama's layers."""

from dataclasses import replace

import peft
import pytest
import torch
from architectures import assert_same_gradients, build, gradients, random_groups, stock_logps
from engines import REQUESTS, engine_for

from burnish.groups import Batch, Completion, Group
from burnish.model import chunked, stack
from burnish.model.kernel import backward, cpu, int16, new_gradients
from burnish.model.language_model import LanguageModel
from burnish.model.size import Size
from burnish.rollout import Sampling
from burnish.runtime.memory import Footprint

pytestmark = pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")

CPU = torch.device("cpu")
# The inner width spans two blocks of rounded values, and ends within the second.
WIDE = {"hidden_size": 128, "intermediate_size": 208, "head_dim": 32, "initializer_range": 0.05}
KINDS = {name: (name, {}) for name in ("llama", "mistral", "qwen2", "qwen3")}
KINDS["biases"] = ("llama", {"attention_bias": True, "mlp_bias": True})


def module_of(kind="qwen3", **changes):
    """With norms and biases that are not at their start, where a misplaced one would not show."""
    model_type, options = KINDS.get(kind, (kind, {}))
    module = build(model_type, **WIDE | options | changes)
    for each in module.parameters():
        if each.ndim == 1:
            each.data += 0.2 * torch.randn_like(each)
    return module


def admitted(module):
    model = LanguageModel(module)
    model.backbone.admit_stack()
    return model


def weighted(logps):
    return (logps * torch.randn(len(logps), generator=torch.Generator().manual_seed(0))).sum()


def stock_gradients(stock, groups):
    weighted(torch.cat([stock_logps(stock, g.prompt, c) for g in groups for c in g.completions])).backward()
    return gradients(stock)


def train(model, groups, budget=1e9):
    with int16.multiplying(True):
        backward(weighted(logps := model.logps(Batch(groups, CPU, budget))))
    return logps.detach()


def sampled(module, budget_bytes=1e8):
    engine = engine_for(module)
    engine.model.backbone.admit_stack()
    engine.model.keep_products(budget_bytes, in_int16=True)
    with int16.multiplying(True):
        made = engine.generate(REQUESTS, Sampling(12), to_train=True)
    return engine.model, [Group(each.prompt, group) for each, group in zip(REQUESTS, made, strict=True)]


@pytest.fixture
def passages(monkeypatch):
    """That of each layer that has gone through the stack with a gradient."""
    seen, through = [], stack.through

    def watched(layer, passage, x):
        seen.extend([passage] * torch.is_grad_enabled())
        return through(layer, passage, x)

    monkeypatch.setattr(stack, "through", watched)
    return seen


@pytest.mark.parametrize("lanes", sorted({8, cpu.lanes}))
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_is_the_stock_models(kind, lanes, passages, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", lanes)
    model, groups = admitted(module_of(kind)), random_groups()
    train(model, groups)
    assert passages
    assert_same_gradients(gradients(model.module), stock_gradients(module_of(kind), groups), tolerance=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_with_exact_products_each_weight_s_gradient_is_the_stock_models(kind, passages, monkeypatch):
    """Only SwiGLU's inputs are rounded then, so a small gradient is held as closely as a large one."""
    monkeypatch.setattr(int16, "NARROWEST", 10**6)
    model, groups = admitted(module_of(kind)), random_groups(seed=1)
    train(model, groups)
    assert passages
    actual = gradients(model.module)
    for name, expected in stock_gradients(module_of(kind), groups).items():
        assert (actual[name] - expected).norm() < 2e-4 * expected.norm(), name


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_without_gradients_gives_the_same_bits(kind):
    """Or a policy would differ from its reference before the first step."""
    model, groups = admitted(module_of(kind)), random_groups()
    with torch.no_grad(), int16.multiplying(True):
        expected = model.logps(Batch(groups, CPU))
    assert torch.equal(train(model, groups), expected)


def test_a_second_pass_adds_to_the_gradient():
    model, stock = admitted(module_of()), module_of()
    for seed in range(2):
        train(model, groups := random_groups(seed))
        expected = stock_gradients(stock, groups)
    assert_same_gradients(gradients(model.module), expected, tolerance=2e-3)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("way", ["stack", "padded", "no head", "torch's products"])
def test_no_gradient_keeps_what_its_memory_held(way, is_tied, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_CHUNK_LOGITS", 1)
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    if way == "torch's products":
        monkeypatch.setattr(cpu, "max_rows", 0)
        monkeypatch.setattr(int16, "FEWEST_ROWS", 10**6)

    def gradients_of_two_passes(overwrites):
        model = admitted(module_of(tie_word_embeddings=is_tied))
        if way == "padded":
            model.backbone.stop_packing("a test says so")
        with int16.multiplying(True):
            overwritten = model.backbone.overwritten()
            assert len(overwritten) > 7
            with new_gradients(model.module.parameters(), overwritten * overwrites):
                for seed in range(2):
                    batch = Batch(random_groups(seed, groups=8, longest=30), CPU)
                    assert len(batch.targets) > 128  # So the head has two chunks.
                    backward(weighted(model.states(batch)[:, 0] if way == "no head" else model.logps(batch)))
        return gradients(model.module)

    torch.testing.assert_close(gradients_of_two_passes(True), gradients_of_two_passes(False), rtol=0, atol=0)


@pytest.mark.parametrize("budget_bytes", [1e8, 2e5], ids=["all kept", "some kept"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_replayed_pass_has_that_gradient(kind, budget_bytes, passages):
    model, groups = sampled(module_of(kind), budget_bytes)
    expected = module_of(kind)
    for some in (groups[:1], groups[1:]):
        train(model, some)
        stock_gradients(expected, some)
    assert_same_gradients(gradients(model.module), gradients(expected), tolerance=3e-3)
    missing = [len(each.found.missing) for each in passages if each.found]
    assert max(missing) > 0
    assert min(missing) == 0 or budget_bytes < 1e8


def rounded_already(model, groups, monkeypatch):
    """Whether each product of a forward pass, the head's last, was given a weight that is rounded already."""
    found, look_up = [], int16.address_of_rounded
    with monkeypatch.context() as patch:
        patch.setattr(int16, "address_of_rounded", lambda each: found.append(look_up(each)) or found[-1])
        logps = train(model, groups)
    return [bool(each) for each in found], logps


def test_fresh_tokens_take_the_samplers_rounded_layers_and_no_bit_changes(monkeypatch):
    results = []
    for shares in (True, False):
        model, groups = sampled(module_of())
        if not shares:
            model.rounded = int16.RoundedWeights()
        (*of_layers, of_head), logps = rounded_already(model, groups, monkeypatch)
        assert set(of_layers) == {shares} and not of_head
        results.append((logps, gradients(model.module)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("is_announced", [True, False])
def test_once_a_weight_has_changed_training_rounds_its_own(is_announced, monkeypatch):
    model, groups = sampled(module_of())
    weight = model.module.model.layers[1].mlp.up_proj.weight
    if is_announced:
        model.replay.forget()
    (weight.data if is_announced else weight.detach()).mul_(2)  # torch does not count a change of `.data`.
    found, _ = rounded_already(model, groups, monkeypatch)
    assert set(found) == {False}


@pytest.mark.parametrize("is_replayed", [True, False])
def test_layers_that_run_again_change_no_bit(is_replayed, passages):
    results, runs = [], []
    for budget in (1e9, 10):
        model, groups = sampled(module_of(), 1e8 * is_replayed)
        results.append((train(model, groups, budget), gradients(model.module)))
        runs.append(len(passages) - sum(runs))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert runs[1] == 2 * runs[0]


def with_a_hook(module):
    module.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)


def with_a_frozen_weight(module):
    module.model.layers[0].self_attn.v_proj.requires_grad_(False)


def with_an_adapter(module):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, module).requires_grad_(True)


@pytest.mark.parametrize("change", [with_a_hook, with_a_frozen_weight, with_an_adapter])
def test_a_model_that_is_changed_later_runs_its_own_code(change, passages):
    model, stock, groups = admitted(module_of()), module_of(), random_groups()
    change(model.module), change(stock)
    train(model, groups)
    assert not passages
    assert_same_gradients(gradients(model.module), stock_gradients(stock, groups), tolerance=2e-3)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("granite", {}), ("llama", {"hidden_act": "gelu"}), ("llama", {"intermediate_size": 200})],
    ids=str,
)
def test_a_look_alike_runs_its_own_code(kind, changes, passages):
    train(admitted(module_of(kind, **changes)), random_groups())
    assert not passages


def test_layers_that_compute_otherwise_in_another_version_are_found_out(monkeypatch, passages, caplog):
    module = module_of()
    kind = type(module.model.layers[0])
    monkeypatch.setattr(kind, "forward", lambda *a, forward=kind.forward, **k: forward(*a, **k) + 0.01)
    train(admitted(module), random_groups())
    assert not passages
    assert "trains by its own code" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_estimate_of_what_a_token_keeps_is_near_the_truth(kind, tmp_path):
    (module := module_of(kind, num_hidden_layers=8)).config.save_pretrained(tmp_path)
    plan = {"lora_rank": 0, "shards": 1, "on_cpu": True, "number_bytes": 4, "total": 0, "in_int16": True}
    footprint, kept = Footprint([Size.of(str(tmp_path), False)], [], [], **plan), {}

    def note(tensor):
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    model, batch = admitted(module), Batch([Group(list(range(3, 202)), [Completion([5, 6])])], CPU)
    with int16.multiplying(True), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model.states(batch)
    assert sum(kept.values()) / 200 == pytest.approx(footprint.token_bytes, rel=0.12)
    assert footprint.cpu_tokens > replace(footprint, lora_rank=4).cpu_tokens
