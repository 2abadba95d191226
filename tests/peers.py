"""Adapters as another trainer would leave them, and what peft and transformers alone make of them."""

import warnings

import peft
import torch
from tiny import tiny_tokenizer
from transformers import AutoModelForCausalLM

from burnish.cli import main

CHAT = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Red"}]
ROWS = [{"messages": CHAT}]
IDS = torch.arange(2, 40)[None]


def moved_adapter(module, **options):
    """`module` in an adapter whose every trained weight has left its start."""
    torch.manual_seed(1)
    options = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | options
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(module, peft.LoraConfig(**options))
    with torch.no_grad():
        for each in wrapped.parameters():
            if each.requires_grad:
                each += 0.1 * torch.randn_like(each)
    return wrapped.eval()


def save(wrapped, folder, tokenizer=None, **options):
    with warnings.catch_warnings(action="ignore"):
        wrapped.save_pretrained(folder, **options)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def logits_of(module):
    return module.eval()(input_ids=IDS).logits


def assert_same_logits(actual, expected):
    torch.testing.assert_close(logits_of(actual), logits_of(expected), atol=2e-4, rtol=0)


def reply_loss(module):
    """Of the reply in CHAT, with its end token."""
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([[*prompt, *tokenizer.encode("Red<|end|>")]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
    return module.eval()(input_ids=ids, labels=labels).loss


def losses(run):
    return [row["loss"] for row in run.history if "learning_rate" in row]


def exported(run, folder):
    assert main(["export", str(run.folder), "--out", str(folder), "--checkpoint", "last"]) == 0
    return AutoModelForCausalLM.from_pretrained(folder)
