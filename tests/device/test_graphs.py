"""Decoding from graphs: through the stand-in and Triton's interpreter on a CPU, and truly on a GPU."""

import contextlib
import copy
import gc
import logging
from collections import Counter

import numpy as np
import peft
import pytest
import torch
from architectures import FAST, build
from device.capture import CaptureError, captured
from device.interpreter import fresh_verdicts, interpreted, needs_cuda, on_each_device
from engines import REQUESTS, engine_for, ids_of, sample, set_pages
from families import HYBRID
from placement import DEVICE, Crossings, Placement
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.groups import Batch, completions_of
from burnish.model import chunked
from burnish.model.kernel import cpu, pieces
from burnish.model.kernel.cuda.graph import GraphPool, refusing_waits
from burnish.rollout import Request, Sampling, decoding, replaying
from burnish.rollout.scheduler import MAX_ROWS

CPU = torch.device("cpu")
FEW = [Request(each.prompt, 2, each.seed) for each in REQUESTS[:2]]
# Soft caps and sinks take no kernel, so nothing is tried. The others wait for the host in the stand-in.
NO_KERNEL, WAITS = {"gemma2", "gpt_oss"}, {"gpt2"}


@contextlib.contextmanager
def graphs_on(device):
    with contextlib.ExitStack() as stack:
        for context in (interpreted, captured) if device == "cpu" else (fresh_verdicts,):
            stack.enter_context(context())
        yield


@torch.library.custom_op("tests::attend_in_c", mutates_args=("keys", "values"))
def attend_in_c(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    lengths: torch.Tensor,
    table: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    return decoding.attend_decoding(query, key, value, keys, values, lengths, table, scale, window)


@pytest.fixture
def cuda(monkeypatch):
    """The stand-in, with the C kernel in the place of Triton's, whose interpreter takes far longer."""
    if not cpu.lanes:
        pytest.skip("no kernel on this machine")
    monkeypatch.setattr(cpu, "lanes", 0)
    monkeypatch.setattr(decoding, "takes_paged", lambda *_: True)
    monkeypatch.setattr(decoding, "attend_paged", attend_in_c)
    with captured() as pretence:
        yield pretence


def plain(module, *arguments, **sampling):
    with pieces.withheld("graphs"):
        return sample(engine_for(copy.deepcopy(module)), *arguments, **sampling)


def assert_same_samples(actual, expected):
    assert ids_of(actual) == ids_of(expected)
    logps = (Batch(groups, CPU)["sampler_logp"] for groups in (actual, expected))
    torch.testing.assert_close(*logps, atol=1e-3, rtol=0)


CROSSINGS = {
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x if x.any() else -x,
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * float(x.cpu().numpy()[0]),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "upload": lambda x: x + torch.tensor([1.0], device=x.device),
    "upload of a number": lambda x: x + torch.tensor(1.0, device=x.device),
    "upload of an array": lambda x: x + torch.from_numpy(np.ones(4, np.float32)).to(x.device),
    "list as an index": lambda x: x[[0, 1]],
}


@on_each_device
@pytest.mark.parametrize("name", CROSSINGS)
def test_a_crossing_is_found_in_the_warm_up(name, device):
    x = torch.ones(4, device=device)
    with captured() if device == "cpu" else contextlib.nullcontext():
        pool = GraphPool(x.device)
        with pytest.raises(pieces.Mismatch, match="wait for the host"):
            pool.warm_up(lambda: CROSSINGS[name](x))
        assert pool.warm_up(lambda: x[x.long()] * torch.tensor(2.0)).tolist() == [2] * 4


@pytest.mark.parametrize("name", CROSSINGS)
def test_the_stand_in_refuses_to_capture_a_crossing(name):
    x = torch.ones(4)
    with captured(), pytest.raises(CaptureError, match="not permitted"):
        GraphPool(CPU).capture(lambda: CROSSINGS[name](x))
    assert gc.isenabled()


@on_each_device
def test_a_graph_runs_nothing_until_replayed_and_then_goes_by_address(device):
    x, total, factor = torch.ones(2, device=device), torch.zeros(2, device=device), 2

    def run():
        return total.add_(x) * factor

    with captured() if device == "cpu" else contextlib.nullcontext():
        pool = GraphPool(x.device)
        pool.warm_up(run)
        graph = pool.capture(run)
        assert total.tolist() == [1, 1]
        x.fill_(5)
        factor = 100
        graph.replay()
    assert graph.result.tolist() == [12, 12]


@torch.no_grad()
def test_the_stand_in_catches_freed_memory_and_a_result_that_is_kept_too_long():
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    with captured():
        pool = GraphPool(CPU)
        with torch.autocast("cpu", torch.bfloat16):
            pool.warm_up(lambda: layer(x))
            first, second = pool.capture(lambda: layer(x)), pool.capture(lambda: x + 1)
            first.replay()
            assert torch.equal(first.result, layer(x))
        second.replay()
        assert first.result.isnan().all()
        with pytest.raises(CaptureError, match="freed"):
            first.replay()


@on_each_device
def test_graphs_and_the_kernel_give_the_plain_engines_tokens(device):
    module = build("qwen3", num_hidden_layers=1)
    expected = plain(module, FEW[:1], max_new_tokens=5)
    with graphs_on(device):
        actual = sample(engine_for(module.to(device)), FEW[:1], max_new_tokens=5)
        assert {"graphs", "paged attention"} <= pieces.outcomes.keys()
        assert set(pieces.outcomes.values()) == {pieces.RAN}
    assert max(map(len, ids_of(actual))) == 5
    assert_same_samples(actual, expected)


@pytest.mark.rehearsal
@on_each_device
@pytest.mark.parametrize("model_type", FAST)
def test_every_architecture_gives_the_plain_engines_tokens(model_type, device):
    module = build(model_type)
    expected = plain(module, FEW, max_new_tokens=6)
    with graphs_on(device):
        assert_same_samples(sample(engine_for(module.to(device)), FEW, max_new_tokens=6), expected)
        outcome = pieces.outcomes.get("graphs")
    if model_type in NO_KERNEL or model_type in HYBRID:
        assert outcome is None
    # Whether routed experts wait for the host depends on the device and the dtype.
    elif model_type in WAITS or (model_type == "qwen2_moe" and outcome != pieces.RAN):
        assert "wait for the host" in outcome
    else:
        assert outcome == pieces.RAN


def with_lora(module, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(module, config).get_base_model()


@pytest.mark.rehearsal
@on_each_device
@pytest.mark.parametrize("adapted", [False, True])
def test_graphs_in_bfloat16_follow_the_weights_from_one_call_to_the_next(adapted, device):
    module = build("qwen3", tie_word_embeddings=True)
    module = (with_lora(module) if adapted else module).to(device)
    with graphs_on(device):
        engine = engine_for(module, torch.bfloat16, end_ids=frozenset())
        for _ in range(2):
            batch = Batch(sample(engine, FEW[:1], max_new_tokens=5), engine.model.backbone.device)
            torch.testing.assert_close(batch["sampler_logp"], engine.model.logps(batch), atol=0.15, rtol=0)
            for each in module.parameters():
                each.data.copy_(each.data.roll(int(each.requires_grad), 0))
        assert pieces.outcomes["graphs"] == pieces.RAN


@pytest.mark.rehearsal
@on_each_device
def test_rows_give_way_and_cross_pages_under_graphs(device, monkeypatch):
    set_pages(monkeypatch, 16)
    module, requests = build("mistral", num_hidden_layers=1), [Request([5, 6, 7], 3, (0,))]
    limits = {"end_ids": frozenset(), "cache_bytes": 4 * 16 * 2 * 2 * 8 * 4}
    expected = sample(engine_for(copy.deepcopy(module), **limits), requests, max_new_tokens=19)
    with graphs_on(device):
        engine = engine_for(module.to(device), **limits)
        assert_same_samples(sample(engine, requests, max_new_tokens=19), expected)
        assert pieces.outcomes["graphs"] == pieces.RAN and engine.usage.recomputed_tokens > 0


@pytest.mark.gpu
@needs_cuda
def test_a_replay_waits_for_nothing():
    with fresh_verdicts():
        engine = engine_for(build("qwen3").cuda(), torch.bfloat16, end_ids=frozenset())
        with engine.rollout(FEW, Sampling(9)) as rollout:
            for _ in range(5):
                rollout.step()
            graphs = rollout._stepper._replayer._graphs
            assert graphs
            with refusing_waits():
                for graph in graphs.values():
                    graph.replay()


def test_captures_are_few_however_rows_come_and_go(cuda, monkeypatch):
    assert len(replaying.BUCKETS) <= 12 and replaying.BUCKETS[-1] == MAX_ROWS
    set_pages(monkeypatch, 2)
    module, requests = build("llama", num_hidden_layers=1), [Request(r.prompt, 14, r.seed) for r in REQUESTS]
    engine = engine_for(copy.deepcopy(module), cache_bytes=200 * 2 * 2 * 8 * 4)
    buckets, capture = [], replaying.Replayer._capture
    monkeypatch.setattr(replaying.Replayer, "_capture", lambda *a: buckets.append(a[1]) or capture(*a))
    gc.disable()
    try:
        actual = sample(engine, requests, max_new_tokens=20)
        assert not cuda.graphs, "a graph outlives its call"
    finally:
        gc.enable()
    assert_same_samples(actual, plain(module, requests, max_new_tokens=20))
    assert 3 < cuda.captures == len(buckets) == len(set(buckets)) < cuda.replays
    assert len(cuda.pools) == 1 and pieces.outcomes["graphs"] == pieces.RAN
    assert engine.usage.recomputed_tokens > 0


def test_a_later_call_is_not_checked_again_and_has_the_same_bits(cuda):
    engine = engine_for(build("llama"))
    first, replays = sample(engine, FEW), cuda.replays
    again = sample(engine, FEW)
    assert cuda.replays - replays < replays
    assert torch.equal(Batch(first, CPU)["sampler_logp"], Batch(again, CPU)["sampler_logp"])


def baked_in(monkeypatch, module):
    def run(step, backbone):
        ids = torch.stack([step._uploaded[:, 0] * 0 + int(step._seats[0, 0]), step._uploaded[:, 1]]).long()
        return backbone.run(ids, step)

    monkeypatch.setattr(decoding.Step, "run", run)


def freed(monkeypatch, module):
    def replace_the_weight(layer, _):
        layer.weight.data = next(copies)

    # Each is made beforehand, and dropped by the pass after the one that read it.
    spare = [module.model.norm.weight.data.clone() for _ in range(99)]
    copies = iter(spare.pop, None)
    module.model.norm.register_forward_pre_hook(replace_the_weight)


def host_read(monkeypatch, module):
    module.model.norm.register_forward_pre_hook(lambda _, given: given if given[0].any() else None)


@pytest.mark.parametrize(
    ("plant", "reason"), [(baked_in, "replay is off"), (freed, "freed"), (host_read, "wait for the host")]
)
def test_a_fault_makes_graphs_alone_fall_back(plant, reason, cuda, monkeypatch, caplog):
    module, requests = build("llama"), [Request([5, 6, 7], 1, (3,))]
    expected = plain(module, requests)
    assert len(completions_of(expected)[0]) > 5
    engine = engine_for(module)
    plant(monkeypatch, module)
    monkeypatch.setattr(logging.getLogger("burnish"), "propagate", True)
    for _ in range(2):
        assert_same_samples(sample(engine, requests), expected)
    assert reason in pieces.outcomes.pop("graphs") and set(pieces.outcomes.values()) <= {pieces.RAN}
    assert sum("graphs" in each.getMessage() for each in caplog.records) == 1
    assert (cuda.captures, cuda.failed_captures) == (plant is not host_read, 0)


def test_a_fault_in_one_model_leaves_another_its_graphs(cuda):
    sample(engine_for(build("gpt2")), FEW)
    assert cuda.captures == 0
    sample(engine_for(build("llama")), FEW)
    assert cuda.replays > 0


@pytest.mark.parametrize("model_type", ["llama", "gemma2"], ids=["graphs", "torch"])
@pytest.mark.parametrize(
    ("sampling", "reads", "uploads"),
    [({"temperature": 0}, 1, 1), ({}, 1, 2), ({"top_k": 5, "top_p": 0.9}, 1, 2), ({"top_p": 0.5}, 2, 2)],
)
def test_crossings_a_step(sampling, reads, uploads, model_type, cuda):
    module = build(model_type, num_hidden_layers=1)
    with Placement():
        engine = engine_for(module.to(DEVICE), end_ids=frozenset())
        with engine.rollout(FEW, Sampling(9, **sampling)) as rollout:
            for _ in range(4):
                rollout.step()
            replays = cuda.replays
            with Crossings() as crossings:
                rollout.step()
    assert cuda.replays - replays == (model_type == "llama")
    assert crossings.counts == {"reads": reads, "uploads": uploads}


class Casts(TorchDispatchMode):
    """Counts the casts of each weight."""

    def __init__(self, module):
        super().__init__()
        self._names = {each.data_ptr(): name for name, each in module.named_parameters()}
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and args[0].data_ptr() in self._names:
            self.counts[self._names[args[0].data_ptr()]] += 1
        return func(*args, **(kwargs or {}))


EMBEDDINGS = "model.embed_tokens.weight"


@pytest.mark.parametrize("kind", ["trained", "frozen", "trained rows"])
def test_a_call_casts_each_weight_once(kind):
    module = build("llama", tie_word_embeddings=True)
    if kind != "trained":
        with_lora(module, trainable_token_indices=[7, 8] if kind == "trained rows" else None)
    engine, before = engine_for(module, torch.bfloat16), dict(module.named_parameters(remove_duplicate=False))
    with Casts(module) as casts:
        sample(engine, FEW)
    # The frozen layers of a run are stored narrow.
    counts = {name: n for name, n in casts.counts.items() if before[name].requires_grad or "embed" in name}
    assert any("embed" in name for name in counts) and set(counts.values()) == {1}
    assert all(each is before[name] for name, each in module.named_parameters(remove_duplicate=False))


def test_a_pass_casts_a_frozen_head_once_each_way(monkeypatch):
    monkeypatch.setattr(
        chunked, "chunks", lambda states, _: [slice(at, at + 2) for at in range(0, len(states), 2)]
    )
    module = with_lora(build("llama", tie_word_embeddings=True))
    engine = engine_for(module, torch.bfloat16)
    batch = Batch(sample(engine, FEW), CPU)
    with Casts(module) as casts:
        engine.model.logps(batch).sum().backward()
    assert casts.counts[EMBEDDINGS] == 2
