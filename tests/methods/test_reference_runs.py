"""burnish logs what five runs of other trainers logged, and its schedules give their learning rates."""

import os
from pathlib import Path

import pytest
from harness import PAIRS
from jobs import HELD_OUT, PROMPTS, letters, training_rows

import burnish
from burnish.runlog.reading import read_log
from burnish.training.optimizer import lr_factor

LOGS = Path(os.environ.get("BURNISH_OUTSIDE_DATA", ""), "logs/reference")

ALWAYS = {"step", "epoch", "loss", "grad_norm", "learning_rate"}
SAMPLED = {
    *("reward", "reward_std", "frac_reward_zero_std", "entropy", "num_tokens", "completions/clipped_ratio"),
    *(f"completions/{kind}_{of}length" for kind in ("min", "mean", "max") for of in ("", "terminated_")),
}
GRPO = SAMPLED | {
    "step_time",
    *(f"clip_ratio/{each}" for each in ("low_mean", "low_min", "high_mean", "high_max", "region_mean")),
}
COMBINED = {"rewards/combined_reward/mean", "rewards/combined_reward/std"}
KEYS = {
    "ppo-rlhf": {
        *(f"objective/{each}" for each in ("entropy", "kl", "rlhf_reward", "scores")),
        *("loss/policy_avg", "policy/approxkl_avg", "policy/clipfrac_avg", "val/num_eos_tokens", "val/ratio"),
    },
    "grpo-politeness": GRPO | {"kl", *(f"rewards/politeness_reward_func/{each}" for each in ("mean", "std"))},
    "distill-reverse-kl": {"advantage", "importance_weight", "reverse_kl"},
    "dpo": {
        *(f"{kind}/{side}" for kind in ("logits", "logps", "rewards") for side in ("chosen", "rejected")),
        *("rewards/accuracies", "rewards/margins"),
    },
    "grpo-verifiable": {
        *GRPO | COMBINED,
        *(f"sampling/importance_sampling_ratio/{kind}" for kind in ("min", "mean", "max")),
        *(f"sampling/sampling_logp_difference/{kind}" for kind in ("mean", "max")),
        *(f"eval_bbeh_mini_{key}" for key in SAMPLED | COMBINED),
        *(f"eval_bbeh_mini_{key}" for key in ("runtime", "samples_per_second", "steps_per_second")),
    },
}
# The start of each key that burnish does not write. Those of evaluation would cost a second pass.
LEFT_OUT = {
    "ppo-rlhf": ("timer/",),
    "distill-reverse-kl": ("reward",),
    "grpo-verifiable": tuple(f"eval_bbeh_mini_{key}" for key in ("loss", "clip_ratio/", "sampling/")),
}
# The peak, the schedule, the warm-up, and 1 for a run that logs the next step's rate.
SCHEDULES = {
    "ppo-rlhf": (3e-3, "linear", 0, 1),
    "grpo-politeness": (5e-6, "linear", 0, 0),
    "distill-reverse-kl": (1e-6, "cosine", 3, 1),
    "dpo": (5e-5, "cosine", 25, 0),
    "grpo-verifiable": (4e-6, "linear", 0, 0),
}


def politeness_reward_func(completion):
    return letters(completion)


def combined_reward(completion):
    return letters(completion)


def job(method, model):
    online = {"data": PROMPTS, "eval": HELD_OUT[:2], "max_new_tokens": 4, "reward_workers": 0}
    return {
        "ppo": (burnish.PPO, online | {"reward": letters}),
        "rloo": (burnish.RLOO, online | {"reward": letters}),
        "polite": (burnish.GRPO, online | {"reward": politeness_reward_func, "kl_coef": 0.04}),
        "verified": (burnish.GRPO, online | {"reward": combined_reward, "eval": {"bbeh_mini": HELD_OUT[:2]}}),
        "distill": (burnish.Distill, online | {"teacher": model}),
        "distill-full": (burnish.Distill, online | {"teacher": model, "estimator": "full"}),
        "dpo": (burnish.DPO, {"data": PAIRS}),
    }[method]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("ppo-rlhf", "ppo"),
        ("ppo-rlhf", "rloo"),
        ("grpo-politeness", "polite"),
        ("grpo-verifiable", "verified"),
        ("distill-reverse-kl", "distill"),
        ("distill-reverse-kl", "distill-full"),
        ("dpo", "dpo"),
    ],
)
def test_the_log_has_the_runs_keys_and_follows_its_schedule(name, method, tiny_model, tmp_path):
    (kind, settings), (peak, schedule, warmup, _) = job(method, tiny_model), SCHEDULES[name]
    planned = {
        "steps": 3,
        "batch_size": 2,
        "lr": peak,
        "lr_schedule": schedule,
        "warmup_steps": min(warmup, 1),
    }
    run = burnish.train(kind(model=tiny_model, out=tmp_path, **settings, **planned))
    for row in training_rows(run):
        assert row.keys() | run.history[-1].keys() >= ALWAYS | KEYS[name]
        assert row["learning_rate"] == peak * lr_factor(schedule, row["step"] - 1, min(warmup, 1), 3)
    logged = {key for row in run.history for key in row}
    assert logged & {"reward", "eval_reward"} == (
        set()
        if "reward" not in settings
        else {"reward"}
        if method == "verified"
        else {"reward", "eval_reward"}
    )


@pytest.mark.skipif(not LOGS.is_dir(), reason="BURNISH_OUTSIDE_DATA holds no logs of the reference runs")
@pytest.mark.parametrize("name", KEYS)
def test_the_real_log_has_these_keys_and_learning_rates(name):
    log, (peak, schedule, warmup, shift) = read_log(LOGS / f"{name}.json"), SCHEDULES[name]
    kept = {key for key in log.series if not key.startswith(LEFT_OUT.get(name, ()))}
    assert kept | {"step", "epoch"} == ALWAYS | KEYS[name]
    rates = log.series["learning_rate"]
    ours = [peak * lr_factor(schedule, step - 1 + shift, warmup, log.max_steps) for step in rates.steps]
    assert ours == pytest.approx(rates.values, rel=1e-9, abs=1e-20)
