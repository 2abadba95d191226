"""Prints the tokens a second of burnish's engine and of transformers' `generate`, on 2 prompts x 8 rows."""

import argparse
import time
from statistics import median

import torch
from synthetic import make_rows
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import SMALL

from burnish.model.device import keep_freed_memory
from burnish.model.language_model import LanguageModel
from burnish.rollout import Engine, Request, Sampling

PROMPTS, SAMPLES = 2, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="new tokens a row (default 64)")
    parser.add_argument("--runs", type=int, default=3, metavar="N")
    arguments = parser.parse_args()
    keep_freed_memory()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    chats = [row["prompt"] for row in make_rows("chat")[:PROMPTS]]
    padded = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    stock, own = (
        AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32) for _ in range(2)
    )
    # With no end token, every row runs to the cap.
    for model in (stock, own):
        model.config.eos_token_id = model.generation_config.eos_token_id = None
    limits = {"context": 8192, "cache_bytes": 10**9, "token_budget": 1024}
    engine = Engine(LanguageModel(own), end_ids=frozenset(), decode=tokenizer.decode, **limits)
    requests = [Request(ids, SAMPLES, (number,)) for number, ids in enumerate(prompts)]

    def ours(cap):
        return sum(len(each) for group in engine.generate(requests, Sampling(cap)) for each in group)

    def theirs(cap):
        ids = stock.generate(
            **padded, do_sample=True, top_k=0, num_return_sequences=SAMPLES, max_new_tokens=cap
        )
        return ids[:, padded["input_ids"].shape[1] :].numel()

    def timed(generate, cap):
        started = time.perf_counter()
        return generate(cap), time.perf_counter() - started

    def rate(generate):
        """A call for one token is taken off, so that sharing the prompts' prefill counts for nothing."""
        (first, prefill), (tokens, seconds) = timed(generate, 1), timed(generate, arguments.tokens + 1)
        return (tokens - first) / (seconds - prefill)

    ours(2), theirs(2)
    runs = [(rate(ours), rate(theirs)) for _ in range(arguments.runs)]
    fast, slow = map(median, zip(*runs, strict=True))
    ratios = [a / b for a, b in runs]
    print(f"burnish {fast:.0f} tokens/s, generate {slow:.0f} tokens/s")
    print(f"ratio {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")


if __name__ == "__main__":
    main()
