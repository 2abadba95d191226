"""Distillation against a naive formula, and what it asks of a teacher."""

from statistics import fmean

import pytest
import torch
from architectures import assert_same_gradients
from harness import (
    REWARDS,
    given_rewards,
    gradient_of,
    save_model_that_ends,
    set_weights,
    stock_model,
    token_logps,
    train,
)
from jobs import HELD_OUT, PROMPTS
from tiny import VOCABULARY_SIZE, save_tiny_model, tiny_tokenizer

import burnish


def run(model, teacher, **settings):
    defaults = {"data": PROMPTS[:6], "steps": 2, "lr": 3e-3, "max_new_tokens": 8}
    return train(burnish.Distill, model=model, teacher=teacher, **defaults | settings)


def naive_reverse_kl(student, teacher, each):
    """Over the whole vocabulary, at each sampled token."""
    ids = torch.tensor([each.prompt + each.ids])
    ours, theirs = (m(ids).logits[0, len(each.prompt) - 1 : -1].log_softmax(-1) for m in (student, teacher))
    return (ours.exp() * (ours - theirs)).sum(-1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"passes": 2, "minibatches": 2, "temperature": 1.25, "token_budget": 1},
        given_rewards(REWARDS) | {"passes": 2},
        given_rewards(REWARDS) | {"estimator": "full", "token_budget": 1},
    ],
    ids=["on policy", "off policy", "task reward", "full, task reward"],
)
def test_gradient_and_log_follow_the_formula(model, teacher, settings):
    trace = run(model, teacher, **settings)
    settings, student = trace.settings, stock_model(model)
    sampler, frozen = (stock_model(each).requires_grad_(False) for each in (model, teacher))
    for step in trace.steps:
        set_weights(sampler, step.weights)
        log = {"reverse_kl": [], "advantage": [], "importance_weight": [], "loss": []}
        for update in step.updates:
            set_weights(student, update.weights).zero_grad()
            terms = []
            for each in update.sequences:
                new, old, taught = (
                    token_logps(m, each, settings.temperature) for m in (student, sampler, frozen)
                )
                task = REWARDS[each.row][each.number] - fmean(REWARDS[each.row]) if settings.reward else 0
                weight, kl = (new - old).exp(), new.detach() - taught
                full = settings.estimator == "full"
                terms.append(
                    naive_reverse_kl(student, frozen, each) - weight * task if full else weight * (kl - task)
                )
                log["reverse_kl"] += kl.tolist()
                log["advantage"] += (task - kl).tolist()
                log["importance_weight"] += weight.tolist()
            loss = torch.cat(terms).mean()
            loss.backward()
            log["loss"].append(loss.item())
            assert_same_gradients(update.gradient, gradient_of(student.named_parameters()))
        expected = {key: fmean(values) for key, values in log.items()}
        assert {key: step.log[key] for key in log} == pytest.approx(expected, rel=1e-3, abs=1e-4)
        assert any(key.startswith("reward") for key in step.log) == bool(settings.reward)
        assert ("reward" in step.samples[0]) == bool(settings.reward)


@pytest.mark.parametrize("estimator", ["sampled", "full"])
@pytest.mark.parametrize("sampling", [{"temperature": 0.7, "top_k": 5}, {"eval_temperature": 0}])
def test_a_student_is_no_distance_from_itself(model, tmp_path, estimator, sampling):
    settings = {"data": PROMPTS, "eval": HELD_OUT, "steps": 1, "lr": 0, "max_new_tokens": 6, **sampling}
    before, step, _ = burnish.train(
        burnish.Distill(model=model, teacher=model, estimator=estimator, out=tmp_path, **settings)
    ).history
    assert [before["eval_reverse_kl"], step["reverse_kl"], step["loss"]] == pytest.approx([0] * 3, abs=1e-5)


@pytest.mark.parametrize("estimator", ["sampled", "full"])
@pytest.mark.parametrize("padded", ["student", "teacher"])
def test_vocabularies_may_differ_in_padding(tmp_path, padded, estimator):
    wide = save_model_that_ends(tmp_path / "wide", vocab_size=2 * VOCABULARY_SIZE)
    module = stock_model(wide)
    module.resize_token_embeddings(VOCABULARY_SIZE)
    module.save_pretrained(narrow := tmp_path / "narrow")
    tiny_tokenizer().save_pretrained(narrow)
    (step,) = run(
        *((wide, narrow) if padded == "student" else (narrow, wide)), estimator=estimator, steps=1
    ).steps
    assert max(max(each.ids) for each in step.sampled) < VOCABULARY_SIZE
    # They are one model but for the padding, so it alone could set them apart.
    assert [step.log[key] for key in ("reverse_kl", "loss")] == pytest.approx([0, 0], abs=1e-5)
    assert step.log["importance_weight"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("kind", "role"), [(burnish.Distill, "teacher"), (burnish.PPO, "critic")])
def test_another_tokenizer_is_refused_before_any_weights_load(model, tmp_path, kind, role):
    other, tokenizer = save_tiny_model(tmp_path / "other"), tiny_tokenizer()
    tokenizer.add_tokens(["hello"])
    tokenizer.save_pretrained(other)
    (other / "model.safetensors").unlink()
    with pytest.raises(burnish.InputError, match=f"The {role} .* has another tokenizer.*'hello'"):
        burnish.train(kind(model=model, data=PROMPTS, reward="exact", out=tmp_path / "run", **{role: other}))
    assert not (tmp_path / "run").exists()


def test_the_teachers_context_limits_the_prompt(model, tmp_path):
    short = save_tiny_model(tmp_path, max_position_embeddings=16)
    with pytest.raises(burnish.InputError, match="context is 16"):
        run(model, short)


def test_only_reverse_kl_can_be_estimated_from_samples():
    given = {"model": "m", "teacher": "t", "data": "d.jsonl", "out": "o"}
    assert burnish.Distill(**given).estimator == "sampled"
    assert burnish.Distill(**given, divergence="jsd").estimator == "full"
    with pytest.raises(burnish.InputError, match="needs --estimator full"):
        burnish.Distill(**given, divergence="forward", estimator="sampled")
