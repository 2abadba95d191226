"""What is compared. Settings go by burnish's names, and side_trl.py translates them."""

from dataclasses import dataclass, field

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
HYBRID = "a random Qwen3.5"
"""compare.py makes it: Qwen3.5-0.8B at half the width and with 20 layers, on SmolLM2's tokens."""
HYBRID_SHAPE = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 20, "head_dim": 256}
HYBRID_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": True}
HYBRID_SHAPE |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
CALLER = "SmolLM2 that adds with a tool"
"""compare.py makes it, by a short SFT on sums of three numbers: two calls, then the answer."""

# So low a rate leaves the policy where it began, and every step samples from the same model.
COMMON = {"model": SMALL, "lr": 1e-9, "device": "cpu", "dtype": "float32"}


@dataclass(frozen=True)
class Workload:
    method: str
    """The name of burnish's settings class."""
    data: str
    """A maker in synthetic.py, or the stem of a file in --data-dir."""
    settings: dict
    variants: dict = field(default_factory=lambda: {"": {}})
    """burnish runs once for each, with these further settings, against one run of TRL."""


def grpo(reward, prompts, samples, cap, **more):
    return {"reward": reward, "batch_size": prompts, "group_size": samples, "max_new_tokens": cap, **more}


CHAT = grpo("polite", 2, 8, cap=128, kl_coef=0.04)
ARITH = grpo("last_number", 4, 4, cap=128)
SKIPPING = {"": {}, "no skipping": {"skip_flat_groups": False}}
PLAIN = {"": {}, "float32": {"dtype": "float32"}}
"""The second is run only where the default is int16."""
TOOLS = grpo("last_number", 4, 8, cap=256, model=CALLER, tool="add", max_turns=3)
DISTILL = {
    "teacher": LARGER,
    "divergence": "reverse",
    "batch_size": 16,
    "group_size": 1,
    "max_new_tokens": 64,
}
ESTIMATORS = {name: {"estimator": name} for name in ("sampled", "full")}
ESTIMATORS["sampled, float32"] = {"estimator": "sampled", "dtype": "float32"}

WORKLOADS = {
    "chat": Workload("GRPO", "chat", CHAT, PLAIN),
    "arith": Workload("GRPO", "arith", ARITH, SKIPPING | PLAIN),
    "lookup": Workload("GRPO", "lookup", grpo("last_number", 2, 8, cap=32), SKIPPING | PLAIN),
    "pairs": Workload("DPO", "pairs", {"batch_size": 8, "beta": 0.1}, PLAIN),
    "distill": Workload("Distill", "chat", DISTILL, ESTIMATORS),
    "chat-lora": Workload("GRPO", "chat", CHAT | {"lora_rank": 16}),
    "chat-360m": Workload("GRPO", "chat", CHAT | {"model": LARGER}),
    "chat-hybrid": Workload("GRPO", "chat", CHAT | {"model": HYBRID}),
    "tools": Workload("GRPO", "sums", TOOLS, SKIPPING | {"sleeping 1 s": {"tool": "Sleeping.add"}}),
    "long-tail": Workload("GRPO", "arith", grpo("last_number", 4, 8, cap=512)),
}
