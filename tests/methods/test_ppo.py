"""PPO's gradients and log against a formula that takes one sequence at a time through stock transformers."""

import math
from collections import defaultdict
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
from hypothesis import given, strategies as st
from tiny import VOCABULARY_SIZE
from transformers import AutoModelForSequenceClassification

import burnish
from burnish.methods.advantages import generalised_advantages, leave_one_out

NUMBERS = st.integers(-80, 80).map(lambda eighths: eighths / 8)


def run(model, kind=burnish.PPO, **settings):
    defaults = {"model": model, "steps": 2, "lr": 3e-3, "max_new_tokens": 8, "kl_coef": 0.3}
    return train(kind, **defaults | given_rewards(REWARDS) | settings)


def naive_gae(rewards, values, gamma, decay):
    """The discounted sum of the temporal differences that follow each token."""
    errors = [r + gamma * after - v for r, v, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    return [
        sum((gamma * decay) ** n * error for n, error in enumerate(errors[t:])) for t in range(len(errors))
    ]


class ActorCritic:
    def __init__(self, settings):
        self.temperature, self.policy = settings.temperature, stock_model(settings.model)
        self.part = "critic/" if settings.critic else "value_head/"
        if settings.critic:
            self.critic = AutoModelForSequenceClassification.from_pretrained(settings.critic)
            self.body, self.head = self.critic.model, self.critic.score
        else:
            self.critic = self.head = torch.nn.Linear(self.policy.config.hidden_size, 1)
            self.body = self.policy.model

    def take(self, weights):
        set_weights(self.policy, weights).zero_grad()
        own = {name.removeprefix(self.part): each for name, each in weights.items() if self.part in name}
        set_weights(self.critic, own).zero_grad()

    def __call__(self, each):
        states = self.body(torch.tensor([each.prompt + each.ids]))[0][0, len(each.prompt) - 1 : -1]
        return token_logps(self.policy, each, self.temperature), self.head(states)[:, 0]

    def gradient(self):
        critic = ((self.part + name, each) for name, each in self.critic.named_parameters())
        return gradient_of([*self.policy.named_parameters(), *critic])


@torch.no_grad()
def naive_targets(settings, model, reference, sampled, kl_coef, log):
    """Each sequence's log-probs and values when it was sampled, its advantages and its returns."""
    targets = {}
    for each in sampled:
        logp, value = model(each)
        kl = logp - token_logps(reference, each, settings.temperature)
        score = REWARDS[each.row][each.number] - settings.missing_eos_penalty * each.truncated
        rewards = -kl_coef * kl
        rewards[-1] += score
        advantage = torch.tensor(
            naive_gae(rewards.tolist(), value.tolist(), settings.gamma, settings.gae_lambda)
        )
        targets[each] = [logp, value, advantage, advantage + value]
        log["objective/kl"].append(float(kl.sum()))
        log["objective/entropy"].append(-float(logp.sum()))
        log["objective/scores"].append(score)
        log["objective/rlhf_reward"].append(float(rewards.sum()))
        log["reward"].append(REWARDS[each.row][each.number])
    if settings.whiten:
        everything = torch.cat([each[2] for each in targets.values()])
        for each in targets.values():
            each[2] = (each[2] - everything.mean()) / everything.std()
    return targets


def assert_follows_the_formula(trace):
    settings = trace.settings
    model, reference, kl_coef = ActorCritic(settings), stock_model(settings.model), settings.kl_coef
    for step in trace.steps:
        model.take(step.weights)
        log = defaultdict(list, {"objective/kl_coef": [kl_coef]})
        log["val/num_eos_tokens"] = [sum(not each.truncated for each in step.sampled)]
        targets = naive_targets(settings, model, reference, step.sampled, kl_coef, log)
        for update in step.updates:
            model.take(update.weights)
            columns = zip(*([*model(each), *targets[each]] for each in update.sequences), strict=True)
            logp, value, old_logp, old_value, advantage, returns = map(torch.cat, columns)
            ratio = (logp - old_logp).exp()
            free, held = -advantage * ratio, -advantage * ratio.clamp(0.8, 1 + settings.clip_high)
            near = old_value + (value - old_value).clamp(-settings.value_clip, settings.value_clip)
            policy_loss, value_loss = (
                free.max(held),
                0.5 * ((value - returns) ** 2).max((near - returns) ** 2),
            )
            loss = policy_loss.mean() + settings.value_coef * value_loss.mean()
            loss.backward()
            assert_same_gradients(update.gradient, model.gradient())
            log["loss"].append(loss.item())
            log["loss/policy_avg"] += policy_loss.tolist()
            log["loss/value_avg"] += value_loss.tolist()
            log["policy/clipfrac_avg"] += (held > free).tolist()
            log["policy/approxkl_avg"] += (0.5 * (logp - old_logp) ** 2).tolist()
            log["val/ratio"] += ratio.tolist()
        expected = {key: fmean(values) for key, values in log.items()}
        assert {key: step.log[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
        if settings.kl_target:
            error = min(max(expected["objective/kl"] / settings.kl_target - 1, -0.2), 0.2)
            kl_coef *= 1 + error * len(step.sampled) / settings.kl_horizon


@pytest.mark.parametrize("separate", [False, True], ids=["value head", "separate critic"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "gamma": 0.9,
            "gae_lambda": 0.7,
            "whiten": False,
            "value_coef": 1,
            "clip_high": 0.3,
            "token_budget": 1,
        },
        {"missing_eos_penalty": 1.5, "minibatches": 2, "temperature": 1.25, "token_budget": 50},
    ],
    ids=["defaults", "discounted and unwhitened", "end penalty and minibatches"],
)
def test_gradient_and_log_follow_the_formula(model, classifier, separate, settings):
    critic = {"critic": classifier} if separate else {"critic_lr": 0.03}
    trace = run(model, **critic, **settings)
    assert_follows_the_formula(trace)
    first, second = (step.log for step in trace.steps)
    assert first["objective/kl"] == 0 and abs(second["objective/kl"]) > 0.01
    assert 0 < first["completions/clipped_ratio"] < 1
    assert first["policy/clipfrac_avg"] > 0 and first["val/clipfrac_avg"] + second["val/clipfrac_avg"] > 0


def test_the_kl_coefficient_falls_below_the_target_and_rises_above_it(model):
    trace = run(model, steps=3, lr=0.02, kl_target=0.001, kl_horizon=24)
    assert_follows_the_formula(trace)
    assert [step.log["objective/kl_coef"] for step in trace.steps] == pytest.approx([0.3, 0.27, 0.297])


def test_the_value_head_starts_at_zero_and_has_its_own_rate(model):
    trace = run(model, steps=1, passes=1, lr=1e-3, critic_lr=0.05)
    moved = {
        name: (each - trace.steps[0].weights[name]).abs().max() for name, each in trace.final_weights.items()
    }
    assert not trace.steps[0].weights["value_head/weight"].any()
    # Adam's first step is as long as the rate.
    assert [moved["value_head/weight"], moved["lm_head.weight"]] == pytest.approx([0.05, 1e-3], rel=1e-2)


def test_a_language_model_gets_a_head_to_be_the_critic_and_need_not_share_the_padding(teacher, tmp_path):
    padded = save_model_that_ends(tmp_path, vocab_size=2 * VOCABULARY_SIZE)
    (step,) = run(padded, critic=teacher, steps=1).steps
    assert max(max(each.ids) for each in step.sampled) < VOCABULARY_SIZE
    assert step.updates[0].gradient["critic/score.weight"].any()
    assert step.log["objective/kl"] == 0 and step.log["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("kind", [burnish.PPO, burnish.RLOO])
def test_unscored_samples_are_left_out(model, kind):
    table = [[None, 1.0, 0.0, 0.5], [None] * 4, [2.0, 1.0, 0.0, 0.5]]
    (step,) = run(model, kind, steps=1, **given_rewards(table)).steps
    assert all(table[each.row][each.number] is not None for each in step.updates[0].sequences)
    assert step.log["objective/scores"] == pytest.approx(5 / 7) and math.isfinite(step.log["grad_norm"])


def test_rloos_gradient_and_log_do_not_depend_on_the_token_budget(model):
    whole, split = (
        run(model, burnish.RLOO, missing_eos_penalty=1, token_budget=n).steps[0] for n in (999, 1)
    )
    assert_same_gradients(split.updates[0].gradient, whole.updates[0].gradient)
    keys = [key for key in whole.log if key.startswith(("objective", "loss", "val", "policy"))]
    assert [split.log[key] for key in keys] == pytest.approx([whole.log[key] for key in keys], abs=1e-4)
    penalty = whole.log["reward"] - whole.log["objective/scores"]
    assert penalty == pytest.approx(whole.log["completions/clipped_ratio"]) and penalty > 0


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=12), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_temporal_differences(tokens, gamma, decay):
    rewards, values = map(list, zip(*tokens, strict=True))
    actual = generalised_advantages(torch.tensor(rewards), torch.tensor(values), gamma, decay)
    assert actual.tolist() == pytest.approx(naive_gae(rewards, values, gamma, decay), abs=1e-4)


@given(st.lists(NUMBERS, min_size=2, max_size=8))
def test_the_leave_one_out_baseline_is_the_mean_of_the_others(rewards):
    expected = [reward - fmean(rewards[:n] + rewards[n + 1 :]) for n, reward in enumerate(rewards)]
    assert leave_one_out(rewards) == pytest.approx(expected, abs=1e-9)
