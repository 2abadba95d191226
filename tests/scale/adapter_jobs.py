"""What torchrun runs for test_sharded_adapters.py: GRPO from each of some models, sharded."""

import sys
from pathlib import Path

from jobs import grpo

from burnish.training import verdict

SETTINGS = {"lora_rank": 4, "kl_coef": 0.1, "device": "cpu", "token_budget": 36}

if __name__ == "__main__":
    verdict.leave_report = lambda run: None
    for model in sys.argv[1:]:
        for dtype in ("float32", "bfloat16"):
            grpo(model, Path(f"{model}-{dtype}"), shard=True, dtype=dtype, **SETTINGS)
