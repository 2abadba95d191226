"""A small job for each method, and what it means for two runs to be the same."""

from pathlib import Path

from callers import TOOLS, tool_job
from jobs import HELD_OUT, PROMPTS, letters, without_timings

import burnish

GRADERS = Path(__file__).parent / "rewards" / "graders.py"
PAIRS = [
    {"prompt": f"Is {n} odd?", "chosen": "yes" if n % 2 else "no", "rejected": "a" * n} for n in range(1, 8)
]
CHATS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]


def jobs(model):
    """Five rows and steps of two, so that epochs end inside the run, on a short batch."""
    common = {"model": model, "steps": 7, "batch_size": 2, "lr": 3e-3, "eval_every": 3, "warmup_steps": 1}
    prompts = common | {"data": PROMPTS[:5], "eval": HELD_OUT[:2], "max_new_tokens": 5}
    online = prompts | {"reward": letters, "group_size": 3, "reward_workers": 0}
    pairs = common | {"data": PAIRS[:5], "eval": PAIRS[5:]}
    return {
        "grpo": (burnish.GRPO, online | {"kl_coef": 0.1, "passes": 2, "minibatches": 2, "log_every": 2}),
        "grpo-lora": (burnish.GRPO, online | {"kl_coef": 0.1, "lora_rank": 2, "resample": 1, "lr_boost": 9}),
        "grpo-tools": (
            burnish.GRPO,
            online | tool_job(f"{model}-caller") | {"env": f"{TOOLS}:Echo", "lr": 1e-4},
        ),
        "ppo": (burnish.PPO, online | {"kl_target": 0.01, "kl_horizon": 10, "lr_schedule": "cosine"}),
        "ppo-critic": (burnish.PPO, online | {"critic": model, "lora_rank": 2}),
        "rloo": (
            burnish.RLOO,
            online
            | {
                "reference_every": 2,
                "entropy_coef": 0.1,
                "reward": ["regex:[a-m]", f"{GRADERS}:luck"],
                "reward_workers": 1,
            },
        ),
        "distill": (burnish.Distill, online | {"teacher": model, "estimator": "full"}),
        "dpo": (burnish.DPO, pairs),
        "dpo-lora": (burnish.DPO, pairs | {"lora_rank": 2, "lr_schedule": "linear"}),
        "kto": (burnish.KTO, pairs),
        "sft": (burnish.SFT, common | {"data": CHATS, "holdout": 0.3}),
        "reward-model": (burnish.RewardModel, pairs),
        "reward-model-lora": (burnish.RewardModel, pairs | {"lora_rank": 2}),
    }


def outcome(run):
    """The log without its timings, and the bytes of the samples and of the last weights and optimiser."""
    last = run.folder / f"checkpoint-{run.history[-1]['step']}"
    files = [run.folder / "samples.jsonl", *run.final.rglob("*.safetensors"), *last.rglob("*.safetensors")]
    assert len(files) >= 4
    return without_timings(run.history), {
        str(each.relative_to(run.folder)): each.read_bytes() for each in files
    }
