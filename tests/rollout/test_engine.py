import copy

import pytest
import torch
from architectures import FAST, PADDED, build, stock_logits, stock_logps
from engines import END_IDS, REQUESTS, TOKEN_BYTES, engine_for, ids_of, sample
from tiny import tiny_tokenizer

from burnish.groups import Batch, completions_of
from burnish.model.kernel import Tape, cpu
from burnish.model.language_model import LanguageModel
from burnish.rollout import Engine, Request, Sampling


@pytest.mark.parametrize("model_type", [*FAST, "lfm2", "mamba", "bloom"])
def test_decoding_matches_training_and_stock(model_type):
    stock = build(model_type)
    engine = engine_for(copy.deepcopy(stock), cache_bytes=120 * TOKEN_BYTES)
    groups = sample(engine, temperature=0.8)
    batch = Batch(groups, torch.device("cpu"))
    assert len(set(batch.lengths.tolist())) > 2
    assert engine.model.backbone.packs(50) == (model_type not in PADDED)
    torch.testing.assert_close(batch["sampler_logp"], engine.model.logps(batch, 0.8), atol=1e-4, rtol=0)
    expected = [stock_logps(stock, group.prompt, each, 0.8) for group in groups for each in group.completions]
    torch.testing.assert_close(batch["sampler_logp"], torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("cached_tokens", [1, 60, 150])
def test_samples_do_not_depend_on_the_budgets(cached_tokens):
    roomy = sample(engine_for(build("llama")))
    tight = sample(engine_for(build("llama"), cache_bytes=cached_tokens * TOKEN_BYTES, token_budget=5))
    assert ids_of(tight) == ids_of(roomy)


def test_samples_do_not_depend_on_the_other_requests():
    engine = engine_for(build("llama"))
    assert ids_of(sample(engine, REQUESTS[3:4])) == ids_of(sample(engine)[3:4])


def test_prefixes_go_through_the_model_once(monkeypatch):
    monkeypatch.setattr("burnish.rollout.stepper.BUCKETS", ())  # A tape calls no hooks.
    engine, seen = engine_for(build("llama"), cache_bytes=40 * TOKEN_BYTES), []
    requests = [Request([101, 102, 103, 110 + row, 120], 4, (row,)) for row in range(3)]
    engine.model.backbone.body.embed_tokens.register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].numel())
    )
    sampled = sum(map(len, ids_of(sample(engine, requests))))
    size_probe, system, prompts = 1, 3, 3
    assert sampled / 2 < sum(seen) - (size_probe + system + prompts) <= sampled


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (None, 0.6), (20, 0.7)])
def test_truncated_sampling_and_training_normalise_over_the_same_tokens(top_k, top_p, monkeypatch):
    monkeypatch.setattr("burnish.rollout.sampler.FIRST_CANDIDATES", 2)
    stock = build("llama")
    engine = engine_for(copy.deepcopy(stock))
    groups = sample(engine, temperature=0.7, top_k=top_k, top_p=top_p)
    expected, entropies = [], []
    for group in groups:
        for completion in group.completions:
            for logits, token in zip(
                stock_logits(stock, group.prompt, completion), completion.ids, strict=True
            ):
                probs = (logits.detach() / 0.7).softmax(-1)
                ranked, kept = probs.argsort(descending=True).tolist()[:top_k], []
                while len(kept) < len(ranked) and (
                    top_p == 1 or probs[kept].sum() < top_p * probs[ranked].sum()
                ):
                    kept.append(ranked[len(kept)])
                assert token in kept
                expected.append((probs[token] / probs[kept].sum()).log())
                entropies.append(-(probs * probs.log()).sum())
    batch = Batch(groups, torch.device("cpu"))
    torch.testing.assert_close(batch["sampler_logp"], torch.stack(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(engine.model.logps(batch, 0.7), torch.stack(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(batch["entropy"], torch.stack(entropies), atol=1e-4, rtol=0)


def test_tokens_are_drawn_in_proportion_to_their_probability(monkeypatch):
    monkeypatch.setattr("burnish.rollout.sampler.BLOCK", 16)
    stock, draws = build("llama"), 6000
    (group,) = sample(engine_for(copy.deepcopy(stock)), [Request([5, 6], draws, (0,))], max_new_tokens=1)
    expected = stock_logits(stock, group.prompt, group.completions[0])[0].softmax(-1).detach() * draws
    counts = torch.tensor(ids_of([group]))[:, 0].bincount(minlength=len(expected))
    chi_squared, freedom = ((counts - expected) ** 2 / expected).sum(), len(expected) - 1
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_requested_settings_beat_the_checkpoints_generation_config(model_type):
    opinionated = build(model_type)
    opinionated.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, min_new_tokens=12)
    assert ids_of(sample(engine_for(opinionated))) == ids_of(sample(engine_for(build(model_type))))
    assert opinionated.generation_config.repetition_penalty == 5.0


def test_every_end_token_of_the_generation_config_finishes_a_completion():
    module = build("llama")
    module.generation_config.eos_token_id = sorted(END_IDS)
    completions = completions_of(sample(engine_for(module, end_ids=frozenset())))
    assert {each.truncated for each in completions} == {True, False}
    for each in completions:
        assert each.truncated == (each.ids[-1] not in END_IDS | {2})
        assert not END_IDS & set(each.ids[:-1])


def test_a_stop_string_finishes_a_completion_across_tokens():
    engine = engine_for(
        build("llama"), end_ids=frozenset(), decode=lambda ids: "".join(f"{id_} " for id_ in ids)
    )
    free = sample(engine, REQUESTS[:1])[0].completions[0]
    stop = f"{free.ids[3]} {free.ids[4]}"
    stopped = sample(engine, REQUESTS[:1], stop=[stop])[0].completions[0]
    assert (stopped.ids, stopped.truncated) == (free.ids[:5], False)
    assert stopped.text.endswith(stop)


def test_a_completion_stops_at_the_end_of_the_context():
    engine = engine_for(build("llama"), end_ids=frozenset(), context=6, decode=tiny_tokenizer().decode)
    (group,) = sample(engine, [Request([7], 1, (0,))], temperature=0)
    assert (len(group.completions[0]), group.completions[0].truncated) == (5, True)


@pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")
@pytest.mark.parametrize(
    ("model_type", "taped"), [("llama", True), ("gemma3_text", True), ("gemma2", False), ("qwen2_moe", False)]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_steps_played_from_a_tape_equal_steps_that_are_run(model_type, taped, mode, monkeypatch):
    @mode()
    def sample():
        model = LanguageModel(build(model_type, head_dim=16))
        options = {"decode": str, "context": 99, "cache_bytes": 40_000, "token_budget": 64}
        engine = Engine(model, end_ids=frozenset(range(20)), **options)
        requests = [Request([5, 6, 7 + row] * (row + 1), 3, (row,)) for row in range(4)]
        groups = engine.generate(requests, Sampling(20))
        return [(each.ids, each["sampler_logp"].tolist()) for group in groups for each in group]

    plays, play = [], Tape.play
    monkeypatch.setattr(Tape, "play", lambda tape: plays.append(play(tape)))
    played = sample()
    assert bool(plays) == taped
    monkeypatch.setattr("burnish.rollout.stepper.BUCKETS", ())
    for (ids, logps), (played_ids, played_logps) in zip(sample(), played, strict=True):
        assert ids == played_ids
        assert logps == pytest.approx(played_logps, abs=1e-5)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_padding_of_the_vocabulary_is_never_drawn(model_type):
    engine = engine_for(build(model_type))
    engine.model.head.width = 100
    assert max(token for ids in ids_of(sample(engine, REQUESTS)) for token in ids) < 100
