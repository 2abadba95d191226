"""Each method improves its held-out measure on a tiny model, with all weights and with LoRA."""

import itertools

import pytest
from jobs import HELD_OUT, PROMPTS

import burnish


def letter_share(completion):
    return sum(each.isascii() and each.isalpha() for each in completion) / 2


ONLINE = {"data": PROMPTS, "eval": HELD_OUT, "eval_temperature": 1.0, "eval_samples": 8}
ONLINE |= {"max_new_tokens": 2, "steps": 10, "batch_size": 2, "group_size": 32}
REWARDED = ONLINE | {"reward": letter_share, "reward_workers": 0, "kl_coef": 0.002}
POLITE = [{"prompt": f"Add {n}.", "chosen": f"Sure, {n}", "rejected": f"Nope, {n}"} for n in range(100, 132)]
PAIRS = {"data": POLITE, "holdout": 0.3, "steps": 6}

# The settings, the held-out measure, and how far it must move: up if positive.
JOBS = {
    "grpo": (burnish.GRPO, REWARDED, "reward", 0.25),
    "ppo": (burnish.PPO, REWARDED, "reward", 0.25),
    "rloo": (burnish.RLOO, REWARDED, "reward", 0.25),
    "distill": (burnish.Distill, ONLINE, "reverse_kl", -0.4),
    "distill-full": (burnish.Distill, ONLINE | {"estimator": "full", "group_size": 4}, "reverse_kl", -0.4),
    "dpo": (burnish.DPO, PAIRS, "accuracy", 0.4),
    "sft": (burnish.SFT, PAIRS | {"column": {"completion": "chosen"}}, "loss", -1.5),
    "reward-model": (burnish.RewardModel, PAIRS, "loss", -0.4),
}
# GRPO with all weights is tested with the loop.
CASES = [case for case in itertools.product(JOBS, ["full", "lora"]) if case != ("grpo", "full")]


@pytest.mark.parametrize(("name", "weights"), CASES)
def test_the_held_out_measure_improves(name, weights, tiny_model, teacher, tmp_path, capsys):
    kind, settings, measure, change = JOBS[name]
    if kind is burnish.Distill:
        settings = settings | {"teacher": teacher}
    lora_rank = 8 if weights == "lora" else None
    run = burnish.train(kind(model=tiny_model, out=tmp_path, lr=1e-2, lora_rank=lora_rank, **settings))
    before, after = (run.history[place][f"eval_{measure}"] for place in (0, -1))
    assert (after - before) / change > 1
    assert run.history[-1].get("eval_accuracy", 1) == 1
    verdicts = {"distill": "Closer to the teacher", "sft": "Lower loss"}
    verdicts |= dict.fromkeys(["dpo", "reward-model"], "Ranks pairs better")
    assert f"\n{verdicts.get(kind.method, 'Better')}: " in capsys.readouterr().out
