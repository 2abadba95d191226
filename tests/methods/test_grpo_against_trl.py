"""TRL's GRPOTrainer is given a run's completions and weights, and must arrive at the same gradients."""

import statistics

import pytest
from architectures import assert_same_gradients
from datasets import Dataset
from harness import given_rewards, gradient_of, set_weights, train
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import burnish

pytestmark = pytest.mark.filterwarnings("ignore:.*(rollout_func|gradient_checkpointing)")

REWARDS = [[0.0, 1.0, 0.25, 1.0], [0.5, 0.5, 0.5, 0.5], [-1.0, 3.0, 0.0, 0.1]]
CAP = 8

# Written out from the papers, so that a wrong preset shows.
TRL_PRESETS = {
    "grpo": {"loss_type": "grpo", "epsilon": 0.2},
    "dapo": {"loss_type": "dapo", "epsilon": 0.2, "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon": 0.2, "scale_rewards": "none"},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}
OF_THE_SAMPLES = [
    *("reward", "reward_std", "rewards/given/mean", "rewards/given/std", "entropy", "num_tokens"),
    "completions/clipped_ratio",
    *(f"completions/{kind}_{of}length" for kind in ("min", "mean", "max") for of in ("", "terminated_")),
]


def replay_in_trl(trace, folder, **options):
    """TRL's gradient and log row for each update. It works out its own advantages and log-probs."""
    settings, updates, gradients = trace.settings, trace.updates, []
    size = len(trace.steps[0].sampled)

    def sampled(state):
        return trace.steps[state.global_step // settings.passes].sampled

    def rollout(prompts, trainer):
        return {
            "prompt_ids": [list(each.prompt) for each in sampled(trainer.state)],
            "completion_ids": [list(each.ids) for each in sampled(trainer.state)],
            "logprobs": None,
        }

    def given(trainer_state, **_):
        return [REWARDS[each.row][each.number] for each in sampled(trainer_state)]

    class Follow(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            set_weights(model, updates[state.global_step].weights)

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(gradient_of(model.named_parameters()))

    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=len(updates),
        per_device_train_batch_size=size,
        num_generations=settings.group_size,
        num_iterations=settings.passes,
        max_completion_length=CAP,
        temperature=settings.temperature,
        beta=settings.kl_coef,
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **TRL_PRESETS[settings.preset] | options,
    )
    trainer = GRPOTrainer(
        settings.model,
        given,
        config,
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * size}),
        rollout_func=rollout,
        callbacks=[Follow()],
    )
    trainer.train()
    return gradients, trainer.state.log_history[: len(updates)]


def assert_agrees_with_trl(model, folder, ours, theirs):
    """Two steps, so that the second samples from weights that are no longer the reference's."""
    trace = train(
        burnish.GRPO, model=model, steps=2, max_new_tokens=CAP, **{"lr": 0.03} | given_rewards(REWARDS) | ours
    )
    gradients, rows = replay_in_trl(trace, folder, **theirs)
    for update, expected in zip(trace.updates, gradients, strict=True):
        assert_same_gradients(update.gradient, expected)

    settings, passes = trace.settings, trace.settings.passes
    of_the_updates = ["loss"]
    # TRL logs the KL after weighting it by the ratio, and at sequence level counts clipped sequences.
    if settings.kl_coef and not (settings.kl_times_ratio and passes > 1):
        of_the_updates += ["kl"]
    if settings.clipping == "objective" and settings.ratio_level == "token":
        of_the_updates += [f"clip_ratio/{side}_mean" for side in ("low", "high", "region")]
    for number, step in enumerate(trace.steps):
        own_rows = rows[number * passes : (number + 1) * passes]
        expected = {key: own_rows[0][key] for key in OF_THE_SAMPLES}
        expected |= {key: statistics.fmean(row[key] for row in own_rows) for key in of_the_updates}
        if settings.clipping == "objective":
            expected["clip_ratio/low_min"] = min(row["clip_ratio/low_min"] for row in own_rows)
            expected["clip_ratio/high_max"] = max(row["clip_ratio/high_max"] for row in own_rows)
        else:
            expected["clip_ratio/high_mean"] = statistics.fmean(row["cispo_clip_ratio"] for row in own_rows)
        # Under batch scaling, TRL asks whether the whole batch is flat.
        if settings.advantage_scale != "batch":
            expected["frac_reward_zero_std"] = own_rows[0]["frac_reward_zero_std"]
        assert {key: step.log[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
        assert ("kl" in step.log) == ("kl" in own_rows[0])
    assert 0 < trace.steps[0].log["completions/clipped_ratio"] < 1
    return trace


@pytest.mark.parametrize("preset", TRL_PRESETS)
def test_on_policy_gradient_and_log_match_trl(model, tmp_path, preset):
    trace = assert_agrees_with_trl(model, tmp_path, {"preset": preset, "kl_coef": 0.3}, {})
    assert trace.steps[1].log["kl"] > 0.01
    assert [step.log["clip_ratio/region_mean"] for step in trace.steps] == [0, 0]


@pytest.mark.parametrize("preset", TRL_PRESETS)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"kl_coef": 0.3, "temperature": 1.25}, {}),
        (
            {"kl_coef": 0.3, "kl_times_ratio": False, "advantage_scale": "batch"},
            {"use_bias_correction_kl": False, "scale_rewards": "batch"},
        ),
    ],
    ids=["no KL", "KL times ratio, warmer", "plain KL, batch scaling"],
)
def test_off_policy_gradient_and_log_match_trl(model, tmp_path, preset, ours, theirs):
    if preset == "gspo" and not ours:
        # Its range is so narrow that a larger step clips every sequence.
        ours = {"lr": 1e-5}
    trace = assert_agrees_with_trl(model, tmp_path, {"preset": preset, "passes": 2, **ours}, theirs)
    assert trace.steps[0].log["clip_ratio/high_mean"] > 0
    assert preset == "cispo" or trace.steps[0].log["clip_ratio/low_mean"] > 0
