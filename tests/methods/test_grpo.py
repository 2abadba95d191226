"""GRPO's gradients against a formula that takes one sequence at a time through stock transformers."""

import random
import statistics
from collections import Counter

import pytest
import torch
from architectures import assert_same_gradients
from harness import given_rewards, gradient_of, save_model_that_ends, set_weights, stock_model, train
from tiny import END, tiny_tokenizer
from transformers import TopKLogitsWarper, TopPLogitsWarper

import burnish
from burnish.groups import Completion, Group, rewards_of
from burnish.methods import step_size
from burnish.methods.advantages import assign_group_advantages
from burnish.model import replay
from burnish.model.kernel import cpu

MIXED, FLAT, WIDE = [0.0, 1.0, 0.25, 1.0], [0.5] * 4, [-1.0, 3.0, 0.0, 0.1]
REWARDS = [MIXED, FLAT, WIDE]
ONE_OF_EACH_NORMALISER = ["grpo", "dapo", "dr_grpo"]
HYBRID = {
    "model_type": "lfm2",
    "layer_types": ["conv", "full_attention"],
    "tie_word_embeddings": False,
    "initializer_range": 0.1,
}


def run(model, table=REWARDS, **settings):
    defaults = {"model": model, "steps": 1, "lr": 0.01, "max_new_tokens": 8}
    return train(burnish.GRPO, **defaults | given_rewards(table) | settings)


def naive_advantage(settings, table, each):
    rewards = [reward for reward in table[each.row] if reward is not None]
    if len(set(rewards)) == 1:
        return 0.0
    spread = statistics.stdev(rewards) + 1e-4 if settings.advantage_scale == "group" else 1
    return (table[each.row][each.number] - statistics.fmean(rewards)) / spread


def naive_logps(settings, each, sampler, *others):
    """Each model's log-probs, over the tokens that `sampler` could have drawn."""
    ids = torch.tensor([each.prompt + each.ids])
    logits = [m(ids).logits[0, len(each.prompt) - 1 : -1] / settings.temperature for m in (sampler, *others)]
    allowed = TopKLogitsWarper(settings.top_k)(None, logits[0]) if settings.top_k else logits[0]
    allowed = TopPLogitsWarper(settings.top_p)(None, allowed) if settings.top_p < 1 else allowed
    return [
        scores.masked_fill(allowed.isinf(), -torch.inf).log_softmax(-1)[range(len(each.ids)), list(each.ids)]
        for scores in logits
    ]


def assert_follows_the_formula(trace, table=REWARDS):
    """Checks every update's gradient, and each step's logged loss and KL."""
    settings = trace.settings
    policy, sampler, reference = (stock_model(settings.model).eval() for _ in range(3))
    sampler.requires_grad_(False), reference.requires_grad_(False)
    for step in trace.steps:
        set_weights(sampler, step.weights)
        losses, kls = [], []
        for update in step.updates:
            set_weights(policy, update.weights).zero_grad()
            terms = []
            for each in update.sequences:
                old, new, frozen = naive_logps(settings, each, sampler, policy, reference)
                advantage, ratio = naive_advantage(settings, table, each), (new - old).exp()
                clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
                kl = (frozen - new).exp() - (frozen - new) - 1
                terms.append(
                    settings.kl_coef * kl * ratio - torch.min(ratio * advantage, clipped * advantage)
                )
                kls += kl.tolist()
            loss = {
                "sequence": sum(term.mean() for term in terms) / len(terms),
                "token": torch.cat(terms).mean(),
                "constant": torch.cat(terms).sum() / (len(terms) * settings.max_new_tokens),
            }[settings.normaliser]
            loss.backward()
            losses.append(loss.item())
            assert_same_gradients(update.gradient, gradient_of(policy.named_parameters()))
        assert step.log["loss"] == pytest.approx(statistics.fmean(losses), abs=1e-4)
        assert step.log["sampling/sampling_logp_difference/max"] < 1e-4
        if settings.kl_coef:
            assert step.log["kl"] == pytest.approx(statistics.fmean(kls), rel=1e-3, abs=1e-6)


def advantages(step, row):
    return [sample["advantage"] for sample in step.samples if sample["row"] == row]


def is_zero(gradient):
    return not any(each.any() for each in gradient.values())


@pytest.mark.parametrize(("preset", "kl_coef"), [("grpo", 0), ("dr_grpo", 0), ("cispo", 0), ("gspo", 0.3)])
def test_gradient_and_log_depend_on_neither_token_budget_nor_skipping(model, preset, kl_coef):
    def traced(**settings):
        return run(model, preset=preset, kl_coef=kl_coef, passes=2, **settings).steps[0]

    whole = traced(skip_flat_groups=False)
    assert whole.log["frac_groups_skipped"] == 0
    for budget in (1, 50):
        split = traced(token_budget=budget)
        assert split.sampled == whole.sampled
        assert split.log["frac_groups_skipped"] == pytest.approx(0 if kl_coef else 1 / 3)
        assert_same_gradients(split.updates[0].gradient, whole.updates[0].gradient)
        # Adam magnifies the first update's rounding where a gradient is near zero.
        assert_same_gradients(split.updates[1].gradient, whole.updates[1].gradient, tolerance=1e-2)
        keys = [key for key in whole.log if key.startswith(("loss", "kl", "entropy", "clip_ratio", "reward"))]
        assert [split.log[key] for key in keys] == pytest.approx([whole.log[key] for key in keys], abs=1e-3)


def test_a_short_last_batch_is_averaged_over_what_it_holds(model):
    table = [MIXED, WIDE, MIXED]
    trace = run(model, table, preset="dr_grpo", batch_size=2, steps=2)
    assert [len(update.sequences) for update in trace.updates] == [8, 4]
    assert_follows_the_formula(trace, table)


@pytest.mark.parametrize("preset", ONE_OF_EACH_NORMALISER)
def test_masked_completions_leave_the_sum_and_the_normaliser_but_not_the_baseline(model, preset):
    trace = run(model, preset=preset, mask_truncated=True, max_new_tokens=4, kl_coef=0.3, passes=2)
    (step,) = trace.steps
    finished = [each for each in step.sampled if each.ids[-1] == END]
    assert 0 < len(finished) < len(step.sampled)
    assert step.updates[0].sequences == finished
    assert_follows_the_formula(trace)


@pytest.mark.parametrize(
    ("table", "settings"),
    [(REWARDS, {"mask_truncated": True, "temperature": 100, "max_new_tokens": 1}), ([[None] * 4] * 2, {})],
    ids=["all masked", "all unscored"],
)
def test_a_step_with_nothing_to_train_on_leaves_the_weights(model, table, settings):
    trace = run(model, table, kl_coef=0.3, minibatches=2, **settings)
    assert all(not update.sequences and update.gradient is None for update in trace.updates)
    torch.testing.assert_close(trace.final_weights, trace.steps[0].weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "sampling", [{"top_k": 5}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.8, "temperature": 1.5}], ids=str
)
def test_policy_reference_and_sampler_normalise_over_the_tokens_that_could_be_drawn(model, sampling):
    trace = run(model, steps=2, passes=2, lr=0.003, kl_coef=0.3, token_budget=50, **sampling)
    assert trace.steps[1].log["kl"] > 1e-4
    assert_follows_the_formula(trace)


@pytest.mark.parametrize("preset", ONE_OF_EACH_NORMALISER)
def test_unscored_samples_are_out_of_the_baseline_the_loss_and_the_logged_reward(model, preset):
    table = [[None, 1.0, 2.0, 6.0], [None] * 4, [None, None, 7.0, None]]
    trace = run(model, table, preset=preset)
    (step,) = trace.steps
    assert step.updates[0].sequences == [each for each in step.sampled if table[each.row][each.number]]
    assert step.log["reward"] == pytest.approx(4)
    assert advantages(step, 0)[0] is None
    assert_follows_the_formula(trace, table)


@pytest.mark.parametrize(("minibatches", "kl_coef"), [(2, 0), (5, 0.3)])
def test_each_pass_trains_every_completion_once_against_the_sampling_weights(model, minibatches, kl_coef):
    table = [MIXED, WIDE, MIXED]
    trace = run(model, table, passes=2, minibatches=minibatches, kl_coef=kl_coef)
    (step,) = trace.steps
    assert len(step.updates) == 2 * minibatches
    for one_pass in (step.updates[:minibatches], step.updates[minibatches:]):
        assert Counter(each for update in one_pass for each in update.sequences) == Counter(step.sampled)
        sizes = [len(update.sequences) for update in one_pass]
        assert max(sizes) - min(sizes) <= 1
    assert step.log["clip_ratio/region_mean"] > 0
    assert_follows_the_formula(trace, table)


def test_a_minibatch_that_cuts_off_a_groups_average_completions_keeps_the_sampling_weights(model):
    # Cut in half, each group has a part whose advantages are all 0. The next pass may not cut it.
    table = [[1.0, 1.0, 0.0, 2.0]] * 3
    assert_follows_the_formula(run(model, table, passes=4, minibatches=2, lr=0.003), table)


def test_resampling_replaces_flat_groups_and_stops_once_the_batch_is_full(model):
    table = [MIXED, FLAT, FLAT, FLAT] * 3
    trace = run(model, table, batch_size=2, resample=10)
    (step,) = trace.steps
    drawn = [each.row for each in step.sampled if each.number == 0]
    useful = [row for row in drawn if table[row] is MIXED]
    assert len(drawn) > 2
    assert sum(table[row] is MIXED for row in drawn[:-2]) < 2 <= len(useful)
    assert step.updates[0].sequences == [each for each in step.sampled if each.row in useful[:2]]
    assert step.log["reward"] == pytest.approx(statistics.fmean(r for row in drawn for r in table[row]))
    assert_follows_the_formula(trace, table)


def test_resampling_draws_only_what_it_lacks_and_trains_every_useful_group(model):
    table = [MIXED] * 5 + [FLAT] * 3
    trace = run(model, table * 8, batch_size=8, resample=1, steps=4)
    drawn = [[each.row % 8 for each in step.sampled if each.number == 0] for step in trace.steps]
    useful = [sum(table[row] is MIXED for row in rows) for rows in drawn]
    assert any(8 < len(rows) < 16 for rows in drawn) and max(useful) > 8
    for step, count in zip(trace.steps, useful, strict=True):
        trained = [each.row % 8 for each in step.updates[0].sequences if each.number == 0]
        assert (len(trained), sum(table[row] is MIXED for row in trained)) == (max(count, 8), count)
    assert_follows_the_formula(trace, table * 8)


@pytest.mark.parametrize(
    ("rewards", "tokens", "changes", "rows"),
    [
        (MIXED, 12, {}, [3, 3]),
        (MIXED, 1, {}, [2, 2]),
        (MIXED, 1, {"minibatches": 13}, [4, 4]),
        (MIXED, 1, {"batch_size": 1}, [1, 1]),
        (MIXED, 999, {}, [8, 8]),
        (FLAT, 12, {}, [8, 8]),
        (FLAT, 12, {"skip_flat_groups": False}, [8, 8]),
    ],
)
def test_an_adapting_step_takes_the_rows_that_bring_its_tokens(
    model, rewards, tokens, changes, rows, monkeypatch
):
    monkeypatch.setattr(step_size, "STEP_TOKENS", tokens)
    table, given = [rewards] * 16, {"batch_size": 16, "adapt_batch": True} | changes
    trace = run(model, table, max_new_tokens=1, steps=2, lr=1e-3, **given)
    assert [len(step.sampled) // 4 for step in trace.steps] == rows
    assert all(sum(len(each.sequences) for each in step.updates) == len(step.sampled) for step in trace.steps)
    if rewards is MIXED and "minibatches" not in changes:
        assert_follows_the_formula(trace, table)


def test_a_cap_far_above_the_answers_does_not_shrink_a_step(model):
    given = {"batch_size": 16, "adapt_batch": True, "max_new_tokens": 200, "stop": list("abcdefghij")}
    (step,) = run(model, [MIXED] * 8, **given).steps
    assert len(step.updates[0].sequences) == 32


def test_adapting_steps_grow_from_half_a_batch_to_four_and_the_rate_with_their_root(model, monkeypatch):
    monkeypatch.setattr(step_size, "GROWTH_STEPS", 2)
    table = [[0.0, 1.0]] * 80
    steps = run(model, table, batch_size=4, adapt_batch=True, max_new_tokens=1, steps=9, lr=1e-4).steps
    rows = [len(step.sampled) // 2 for step in steps]
    assert rows == [2, 2, 3, 4, 6, 8, 12, 16, 16]
    rates = [1e-4 * max(each / 4, 1) ** 0.5 for each in rows]
    assert [step.log["learning_rate"] for step in steps] == pytest.approx(rates)


@pytest.mark.parametrize("changes", [{}, {"preset": "dr_grpo"}, {"preset": "grpo", "kl_coef": 0.3}])
def test_oversampling_trains_those_that_stand_out_against_all_of_their_group(model, changes, monkeypatch):
    monkeypatch.setattr("burnish.config.grpo.SHORT_TOKENS", 0)
    table = [[0.0, 0.0, 1.0, 0.0], [1.0, 0.0, 1.0, 1.0], [0.0, 1.0, 1.0, 0.0], [0.4, 0.0, 0.6, 1.0], FLAT]
    standing_out = [[2], [1], [0, 1, 2, 3], [1, 3], [0, 1, 2, 3]]
    trace = run(model, table, group_size=2, oversample=2, steps=2, **changes)
    for step in trace.steps:
        trained = [[each.number for each in step.updates[0].sequences if each.row == row] for row in range(5)]
        assert trained == standing_out and len(step.samples) == 20
        assert step.log["completions/dropped_ratio"] == pytest.approx(8 / 20)
        assert step.log["learning_rate"] == pytest.approx(0.01 * 2**0.5)
    assert_follows_the_formula(trace, table)


@pytest.mark.parametrize("changes", [{"stop": list("abcdefghij")}, {"temperature": 0.002}])
def test_short_or_certain_answers_are_all_trained_and_no_longer_oversampled(tiny_model, changes):
    given = {"group_size": 2, "oversample": 2, "max_new_tokens": 60} | changes
    steps = run(str(tiny_model), [[0.0, 1.0, 0.0, 0.0]] * 2, steps=2, **given).steps
    assert (steps[0].log["completions/mean_length"] > 32) == ("temperature" in changes)
    assert [(len(step.sampled), len(step.updates[0].sequences)) for step in steps] == [(8, 8), (4, 4)]
    assert [(step.log["learning_rate"], step.log["completions/dropped_ratio"]) for step in steps] == [
        (0.01, 0)
    ] * 2


@pytest.mark.parametrize("seed", range(5))
def test_with_two_rewards_the_rarer_one_stands_out_and_any_group_keeps_some(seed):
    rng = random.Random(seed)
    for size in range(2, 33):
        for rewards in ([rng.random() < 0.3 for _ in range(size)], [rng.gauss() for _ in range(size)]):
            group = Group([0], [Completion([1], reward=float(each)) for each in rewards])
            assign_group_advantages([group], rng.choice(["group", "batch", "none"]))
            kept, counts = Counter(rewards_of([step_size.standing_out(group)])), Counter(rewards)
            assert kept and all(count == counts[reward] for reward, count in kept.items())
            if len(counts) == 2:
                assert min(counts, key=counts.get) in kept


def test_with_a_reference_and_nothing_to_learn_the_gradient_stays_exactly_zero(model):
    trace = run(model, [FLAT] * 4, kl_coef=0.3, steps=3, token_budget=40)
    assert all(is_zero(update.gradient) for update in trace.updates)


def test_the_first_step_holds_the_samplers_products_although_it_cannot_use_them(model, monkeypatch):
    made, make = [], replay.KeptRows
    monkeypatch.setattr(replay, "KeptRows", lambda *sizes: (made.append(sizes), make(*sizes))[1])
    run(model, REWARDS, kl_coef=0.3, device="cpu")
    assert bool(made) == bool(cpu.lanes)


def test_resampling_gives_up_at_its_limit(model):
    (step,) = run(model, [FLAT] * 2, resample=2).steps
    assert (len(step.sampled), len(step.updates[0].sequences)) == (24, 8)
    assert is_zero(step.updates[0].gradient)


def test_resampling_replaces_a_group_that_masking_would_empty(model):
    (step,) = run(model, [[0.0, 1.0]] * 3, mask_truncated=True, max_new_tokens=2, resample=30).steps
    assert len({each.group for each in step.sampled[:6] if not each.truncated}) < 3
    assert len({each.group for each in step.updates[0].sequences}) >= 3


def test_dropout_is_off(tmp_path):
    trace = run(save_model_that_ends(tmp_path, attention_dropout=0.5), lr=0, passes=2, kl_coef=0.3)
    (step,) = trace.steps
    assert step.log["kl"] == pytest.approx(0, abs=1e-9)
    assert step.log["clip_ratio/region_mean"] == 0
    assert_follows_the_formula(trace)


def test_the_reference_stays_the_starting_model_while_the_policy_moves(model):
    trace = run(model, steps=3, kl_coef=0.3, weight_decay=1)
    first, *later = (step.log["kl"] for step in trace.steps)
    assert first == pytest.approx(0, abs=1e-9)
    assert min(later) > 0.01
    assert trace.final_weights.keys() == dict(stock_model(model).named_parameters()).keys()
    assert_follows_the_formula(trace)


def test_rewards_equal_up_to_rounding_give_no_gradient(model):
    table = [[0.1 + 0.2, 0.3, float(torch.tensor(0.3)), 0.3], [0.1 + 0.2 - 0.3, 0.0, 0.0, 0.0]]
    (step,) = run(model, table, skip_flat_groups=False).steps
    assert step.log["frac_reward_zero_std"] == 1
    assert is_zero(step.updates[0].gradient)


def test_one_failure_among_equal_successes_has_a_bounded_advantage(model):
    (step,) = run(model, [[0.0] + [0.95] * 7]).steps
    assert advantages(step, 0) == pytest.approx([-7 / 8**0.5] + [1 / 8**0.5] * 7, rel=1e-3)


def test_small_updates_to_a_bfloat16_model_are_not_rounded_away(tmp_path):
    model = save_model_that_ends(tmp_path, dtype=torch.bfloat16)
    trace = run(model, dtype="bfloat16", lr=1e-6)
    (update,), name = trace.updates, "model.layers.0.mlp.up_proj.weight"
    # Adam's first step moves every weight by the rate, against its gradient.
    moved = (update.weights[name] - trace.final_weights[name]) * update.gradient[name].sign()
    assert float(moved.median()) == pytest.approx(1e-6, rel=0.05)
    assert float((moved > 0).float().mean()) > 0.99


def test_log_softmax_is_float32_under_bfloat16(tmp_path):
    model = save_model_that_ends(tmp_path)
    uniform = stock_model(model)
    uniform.lm_head.weight.data.zero_()
    uniform.save_pretrained(model)
    # CISPO's loss is a log-prob times the advantage, and bfloat16 holds log(259) only to 0.1%.
    (step,) = run(
        model, [[0.0, 1.0]], dtype="bfloat16", preset="cispo", stop=list("aeiou"), max_new_tokens=60
    ).steps
    lengths, log_vocabulary = [len(each.ids) for each in step.sampled], torch.tensor(259.0).log().item()
    weighted = sum(length * advantage for length, advantage in zip(lengths, advantages(step, 0), strict=True))
    assert weighted != 0
    assert step.log["loss"] == pytest.approx(log_vocabulary * weighted / sum(lengths), rel=1e-4)
    assert step.log["entropy"] == pytest.approx(log_vocabulary, rel=1e-5)


def test_the_logged_reward_has_the_weights_that_training_uses(model):
    def always_one(completion):
        return 1.0

    weighted = [[-2 * reward + 0.5 for reward in rewards] for rewards in REWARDS]
    rewards = [*given_rewards(REWARDS)["reward"], always_one]
    trace = run(model, preset="dr_grpo", reward=rewards, reward_weights=[-2, 0.5])
    log, totals = trace.steps[0].log, [reward for rewards in weighted for reward in rewards]
    assert [log["reward"], log["reward_std"]] == pytest.approx(
        [statistics.fmean(totals), statistics.stdev(totals)]
    )
    assert log["rewards/given/mean"] == pytest.approx(statistics.fmean(MIXED + FLAT + WIDE))
    assert_follows_the_formula(trace, weighted)


def test_the_trained_ids_are_the_sampled_ones_even_if_their_text_encodes_otherwise(model):
    trace, tokenizer = run(model), tiny_tokenizer()
    sampled = [list(each.ids) for each in trace.steps[0].sampled if each.row != REWARDS.index(FLAT)]
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in sampled)
    assert trace.updates[0].sequences == trace.steps[0].sampled
    assert_follows_the_formula(trace)


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_the_end_token_is_trained_when_it_is_also_the_pad_token(tmp_path, path):
    trace = run(save_model_that_ends(tmp_path, pad_token_id=END, **{"packed": {}, "padded": HYBRID}[path]))
    ended = [each for each in trace.updates[0].sequences if each.ids[-1] == END]
    assert len({len(each.ids) for each in ended}) > 1
    assert not any(each.truncated for each in ended)
    assert_follows_the_formula(trace)
