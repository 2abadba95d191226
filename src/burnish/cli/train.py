"""`burnish grpo` and the other methods' commands, each made from its settings class on first use."""

from typing import Any

from cyclopts import App

from burnish.cli.flags import training_app
from burnish.config.methods import SETTINGS

EXAMPLES = {
    "grpo": "--model M --data train.jsonl --reward number --eval test.jsonl --out runs/sums",
    "ppo": "--model M --data prompts.jsonl --reward model:runs/rm/final --out runs/ppo",
    "rloo": "--model M --data prompts.jsonl --reward score.py:polite --out runs/rloo",
    "distill": "--model M --teacher T --data prompts.jsonl --holdout 0.1 --out runs/small",
    "dpo": "--model M --data pairs.jsonl --lora-rank 16 --holdout 0.1 --out runs/dpo",
    "sft": "--model M --data chats.jsonl --epochs 2 --holdout 0.1 --out runs/sft",
    "reward-model": "--model M --data pairs.jsonl --holdout 0.1 --out runs/rm",
}


def __getattr__(method: str) -> App:
    if method not in SETTINGS:
        raise AttributeError(method)

    def start(**flags: Any) -> None:
        from burnish.api import train

        train(SETTINGS[method](**flags))

    return training_app(SETTINGS[method], start, EXAMPLES[method])
