"""Work that is done once: for rows that are alike, and for tokens that are sampled and then trained."""

import peft
import pytest
import torch
from architectures import FAST, assert_same_gradients, build, gradients, stock_logps
from engines import END_IDS, REQUESTS, TOKEN_BYTES, completions_in, engine_for, ids_of, sample, set_pages

from burnish.groups import Batch, Group, completions_of
from burnish.model import chunked, replay
from burnish.model.kernel import cpu, int16, products
from burnish.rollout import Request, Sampling, rollout
from burnish.rollout.seating import Seating
from burnish.rollout.store import Store
from burnish.rollout.twins import Twins

CPU = torch.device("cpu")
# So cold that rows stay alike for a few tokens, and part at different times.
COLD = 0.3
WIDE = [Request(each.prompt, 8, each.seed) for each in REQUESTS]
needs_kernel = pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")


class Apart(Twins):
    def __init__(self, rows):
        self.seated, self.seats = rows, []


def columns(groups):
    return [(each.columns, each.support) for each in completions_of(groups)]


@pytest.mark.parametrize("sampling", [{}, {"top_k": 5}, {"top_p": 0.7}, {"temperature": 0}], ids=str)
@pytest.mark.parametrize("cached_tokens", [70, 10_000])
def test_rows_that_are_alike_are_decoded_once_and_sample_what_they_would_apart(
    monkeypatch, sampling, cached_tokens
):
    set_pages(monkeypatch, 2)
    seated, seat = [], Seating.seat
    monkeypatch.setattr(Seating, "seat", lambda self, rows: (seated.append(len(rows)), seat(self, rows)))
    engine = engine_for(build("llama"), cache_bytes=cached_tokens * TOKEN_BYTES)
    together, rows = sample(engine, WIDE, **{"temperature": COLD} | sampling), sum(seated)
    monkeypatch.setattr(rollout, "Twins", Apart)
    apart = sample(engine, WIDE, **{"temperature": COLD} | sampling)
    assert ids_of(together) == ids_of(apart)
    torch.testing.assert_close(*([pair[0] for pair in columns(each)] for each in (together, apart)))
    beginnings = {
        (number, *each.ids[:end])
        for number, group in enumerate(together)
        for each in group.completions
        for end in range(len(each))
    }
    assert rows < sum(map(len, ids_of(apart)))
    assert rows == len(beginnings) or cached_tokens == 70


def test_rows_that_pause_alike_go_on_each_in_its_own_way():
    engine, stock = engine_for(build("llama"), end_ids=END_IDS | set(range(0, 259, 3))), build("llama")
    with engine.rollout(WIDE, Sampling(16, COLD), pausing=True) as running:
        given = 0
        while not running.finished:
            for draft in running.step():
                running.resume(draft, [4 + (given := given + 1) % 7])
    for request, completions in zip(WIDE, completions_in(running, COLD), strict=True):
        for each in completions:
            expected = stock_logps(stock, request.prompt, each, COLD)
            torch.testing.assert_close(each["sampler_logp"], expected.detach(), rtol=0, atol=2e-4)


def sampled_to_train(module, budget_bytes=1e8, in_int16=False, **options):
    engine = engine_for(module, **options)
    engine.model.keep_products(budget_bytes, in_int16)
    with int16.multiplying(in_int16):
        completions = engine.generate(WIDE, Sampling(12, COLD), to_train=True)
    return engine.model, [Group(each.prompt, made) for each, made in zip(WIDE, completions, strict=True)]


def assert_trains_as(stock, model, groups, **options):
    batch = Batch(groups, CPU, **options)
    weights = torch.randn(len(batch.targets), generator=torch.Generator().manual_seed(0))
    logps = model.logps(batch)
    expected = torch.cat([stock_logps(stock, g.prompt, each, COLD) for g in groups for each in g.completions])
    torch.testing.assert_close(logps, expected, rtol=0, atol=3e-4)
    (weights * logps).sum().backward()
    (weights * expected).sum().backward()
    assert_same_gradients(gradients(model.module), gradients(stock))
    return batch


@needs_kernel
@pytest.mark.parametrize("model_type", FAST)
def test_a_replayed_pass_has_the_stock_models_gradient(model_type):
    model, groups = sampled_to_train(build(model_type))
    assert assert_trains_as(build(model_type), model, groups).replayed.float().mean() > 0.7


@needs_kernel
@pytest.mark.parametrize("model_type", ["qwen2", "gemma2", "phi3", "gpt2", "qwen2_moe", "lfm2"])
def test_in_int16_it_has_that_gradient_up_to_rounding(model_type):
    sizes = {"hidden_size": 128, "intermediate_size": 200, "initializer_range": 0.05}
    model, groups = sampled_to_train(build(model_type, **sizes), in_int16=True)
    stock, batch = build(model_type, **sizes), Batch(groups, CPU)
    expected = torch.cat([stock_logps(stock, g.prompt, each, COLD) for g in groups for each in g.completions])
    expected.sum().backward()
    with int16.multiplying(True):
        (logps := model.logps(batch)).sum().backward()
    assert batch.replayed.float().mean() > 0.5
    for ours in (logps, batch["sampler_logp"]):
        assert 1e-5 < (ours - expected).abs().mean() < 2e-3
    assert_same_gradients(gradients(model.module), gradients(stock), tolerance=3e-3)


@needs_kernel
@pytest.mark.parametrize("case", ["little memory", "giving way", "recomputing", "lora", "small chunks"])
def test_it_has_that_gradient_whatever_is_kept(case, monkeypatch):
    def module():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.inject_adapter_in_model(config, build("qwen3")) if case == "lora" else build("qwen3")

    set_pages(monkeypatch, 2)
    if case == "small chunks":
        monkeypatch.setattr(chunked, "chunks", lambda x, _: [slice(n, n + 7) for n in range(0, len(x), 7)])
    options = {"little memory": {"budget_bytes": 4e5}, "giving way": {"cache_bytes": 100 * TOKEN_BYTES}}
    model, groups = sampled_to_train(module(), token_budget=9, **options.get(case, {}))
    batch = assert_trains_as(module(), model, groups, token_budget=30 if case == "recomputing" else 1e9)
    assert 0 < batch.replayed.float().mean() < (0.7 if case == "little memory" else 1)


@needs_kernel
def test_only_the_end_of_one_completion_is_multiplied_again_and_it_shows_a_fault_of_the_sampler(monkeypatch):
    monkeypatch.setattr(replay, "AUDITED_TOKENS", 5)
    model, groups = sampled_to_train(build("llama"))
    groups[0].completions.sort(key=len, reverse=True)
    first, rows = groups[0].completions[0], set()

    def project(x, *rest, project=products.project):
        rows.add(x.shape[-2])
        return project(x, *rest)

    for module in (products, replay):
        monkeypatch.setattr(module, "project", project)
    for kept in model.replay._products.values():
        kept.memory.view(torch.float32)[:, 0] = 0
    batch = Batch(groups, CPU)
    logps = model.logps(batch).detach()
    assert max(rows) < 2 * len(first) + 8 < len(batch.targets) / 4
    assert batch.replayed[: len(first)].tolist() == [True] * (len(first) - 5) + [False] * 5
    assert (logps - batch["sampler_logp"])[len(first) - 5 : len(first)].abs().max() > 0.01


@needs_kernel
def test_a_view_and_a_model_that_has_forgotten_compute_everything():
    model, groups = sampled_to_train(build("llama"))
    other = build("llama", seed=1)
    model.module.load_state_dict(other.state_dict())
    assert_trains_as(other, model.within(torch.enable_grad), groups)
    model.replay.forget()
    assert not assert_trains_as(other, model, groups).replayed.any()


def test_completions_that_are_alike_go_through_the_head_once(monkeypatch):
    model, groups = sampled_to_train(build("llama"), budget_bytes=0)
    rows, reduce = [], model.head.reduce
    monkeypatch.setattr(model.head, "reduce", lambda x, *rest: (rows.append(len(x)), reduce(x, *rest))[1])
    batch = assert_trains_as(build("llama"), model, groups)
    distinct = {(id(g), *c.ids[: end + 1]) for g in groups for c in g.completions for end in range(len(c))}
    assert rows == [len(distinct)] and len(distinct) < len(batch.targets)


@needs_kernel
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2_moe"])
def test_tapes_that_last_follow_the_weights_and_change_no_bit(model_type):
    def rollout_of(engine, requests):
        engine.model.replay.forget()
        made = engine.generate(requests, Sampling(12, COLD), to_train=True)
        groups = [Group(each.prompt, group) for each, group in zip(requests, made, strict=True)]
        batch = Batch(groups, CPU)
        return batch.targets, batch["sampler_logp"], engine.model.logps(batch)

    lasting, steppers = engine_for(build(model_type)), []
    lasting.model.keep_products(1e8)
    for seed, requests in enumerate([WIDE[:2], WIDE[2:4], WIDE, WIDE[1:]]):
        fresh = engine_for(build(model_type, seed))
        fresh.model.keep_products(1e8)
        lasting.model.module.load_state_dict(fresh.model.module.state_dict())
        assert all(map(torch.equal, rollout_of(lasting, requests), rollout_of(fresh, requests)))
        steppers.append(lasting._lasting)
    assert steppers[1] is not steppers[2] is steppers[3]
    assert bool(steppers[3]._tapes) == (model_type == "llama")


@needs_kernel
def test_a_layer_that_runs_again_is_replayed_again_to_the_bit():
    """Or a router near a tie would choose another expert for the backward pass."""
    results = []
    for budget in (1e9, 10):
        model, groups = sampled_to_train(build("qwen2_moe"))
        total = model.logps(Batch(groups, CPU, budget)).sum()
        torch.autograd.grad(total, model.module.model.embed_tokens.weight, retain_graph=True)
        total.backward()
        results.append(gradients(model.module))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@needs_kernel
def test_a_store_gets_its_memory_outside_a_tape_also_where_nothing_is_prefilled(monkeypatch):
    recorded, layer = [], Store.layer

    def watched(store, index, key, value):
        if index == len(store._layers):
            recorded.append(cpu.recorded_calls.get() is not None)
        return layer(store, index, key, value)

    monkeypatch.setattr(Store, "layer", watched)
    engine = engine_for(build("llama"))
    engine.model.keep_products(1e8)
    engine.generate([Request([7], 4, (0,))], Sampling(12), to_train=True)
    assert recorded and not any(recorded)
