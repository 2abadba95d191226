"""Counts what the target job would ask of a GPU, and holds each count against its budget. Nothing is timed.

Launches and memory are counted at the true size, on fake tensors. Crossings, captures and pages are counted
in a whole rollout of a thin model, on a pretend device.
"""

import argparse
import gc
import json
import math
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import target_job as job
import torch
from fake_model import as_on_a_gpu, fake_model
from ledger import Ledger
from torch._subclasses import FakeTensor
from transformers import AutoModelForCausalLM

from burnish.groups import Batch, Completion, Group
from burnish.model.kernel import backward, pieces
from burnish.model.language_model import LanguageModel
from burnish.model.size import Size
from burnish.rollout import Engine, Request, Sampling, decoding
from burnish.runtime.memory import GB, Footprint

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from device.capture import captured
from placement import DEVICE, Crossings, Placement

# FlashAttention's backward pass has three kernels, and then sums the gradients of grouped heads in two more.
KERNELS_OF = {"attend_paged": 2, "_varlen_attn": 2, "_varlen_attn_backward": 5}
KINDS = {0: "all weights", job.RANK: "LoRA"}


def requests():
    ids = random.Random(0)
    return [
        Request([ids.randrange(256) for _ in range(job.PROMPT_TOKENS)], job.GROUP_SIZE, (number,))
        for number in range(job.PROMPTS)
    ]


def engine_for(model, cache_bytes):
    limits = {"context": 40960, "cache_bytes": int(cache_bytes), "token_budget": job.MICRO_BATCH}
    return Engine(model, end_ids=frozenset(), decode=str, **limits)


def plan(config, rank, **more):
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        size = Size.of(folder, trust_remote_code=False)
    return Footprint([size], [], [], rank, 1, on_cpu=False, number_bytes=2, total=job.DEVICE_GB * GB, **more)


def decoding_launches(model, mode):
    """Of one step of 256 rows, with the head and the draw. A graph replays the same launches."""
    with (
        mode,
        patch.object(FakeTensor, "numpy", lambda tensor: np.zeros(tensor.shape, np.float32)),
        pieces_but_graphs(),
        engine_for(model, 10**12).rollout(requests(), Sampling(job.CAP)) as rollout,
    ):
        rollout.step()
        with Ledger(KERNELS_OF) as ledger:
            rollout.step()
    return ledger.launches


def pieces_but_graphs():
    return patch.object(pieces, "passes", lambda piece, *_: piece != "graphs")


def training_counts(model, mode, tokens):
    """Of one prompt with two completions."""
    length = (tokens - job.PROMPT_TOKENS + 1) // 2
    completions = [Completion([first] * length) for first in (1, 2)]
    gc.collect()
    with mode, Ledger(KERNELS_OF) as ledger:
        batch = Batch([Group([0] * job.PROMPT_TOKENS, completions)], torch.device("cpu"))
        loss = model.logps(batch).sum()
        kept = ledger.live
        backward(loss)
    masked = sum(count for name, count in ledger.calls.items() if "scaled_dot_product" in name)
    return ledger, kept, masked


def at_true_size(rank, config):
    kind, tokens = KINDS[rank], job.MICRO_BATCH
    with as_on_a_gpu():
        model, mode = fake_model(config, rank)
        yield f"Launches a decoding step, {kind}", decoding_launches(model, mode), 1260 if rank else 760
        ledger, kept, masked = training_counts(model, mode, tokens)
    footprint = plan(config, rank, token_budget=tokens)
    parts = footprint.training()
    copies = 0 if rank else parts["narrow copy"]
    yield f"Launches a micro-batch of {tokens:,} tokens, {kind}", ledger.launches, 7000
    yield f"Attention calls a layer, {kind}", ledger.calls["_varlen_attn"] / config.num_hidden_layers, 1
    yield f"Masked attention calls, {kind}", masked, 0
    yield f"Activations in MB a token, {kind}", (kept - copies) / tokens / 1e6, 4.8
    off = abs(parts["activations"] / (kept - copies) - 1)
    yield f"The estimate of those is off by %, {kind}", 100 * off, 10
    off = abs((parts["activations"] + parts["narrow copy"]) / ledger.peak - 1)
    yield f"The estimate of the pass's peak is off by %, {kind}", 100 * off, 10


def in_a_rollout(rank, median):
    """The thin model has as many tokens of cache as the true one would."""
    thin = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    thin |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    footprint = plan(job.config(), rank).with_budgets()
    room = footprint.cache_gb * GB // footprint.cached_token_bytes
    model = LanguageModel(AutoModelForCausalLM.from_config(job.config(**thin)))
    most, spare = Counter(), -math.inf
    with (
        Placement(),
        captured() as cuda,
        job.forced_lengths(median),
        patch.multiple(pieces, DEVICE_TYPES={"cpu"}, passes=lambda piece, *_: piece == "graphs"),
        patch.multiple(decoding, takes_paged=lambda *_: True, attend_paged=lambda query, *_: query.clone()),
    ):
        model.module.to(DEVICE)
        model.backbone.device = DEVICE
        engine = engine_for(model, room * 2 * thin["head_dim"] * 4)
        with engine.rollout(requests(), Sampling(job.CAP)) as rollout:
            scheduler, usage = rollout._scheduler, rollout.usage
            while not rollout.finished:
                before, rows = (cuda.captures, usage.recomputed_tokens), set(scheduler.running)
                with Crossings() as crossings:
                    rollout.step()
                if before == (cuda.captures, usage.recomputed_tokens) and rows >= set(scheduler.running):
                    most |= crossings.counts
                spare = max(spare, spare_pages(scheduler))
    kind = KINDS[rank]
    yield f"Reads a step that starts no row, {kind}", most["reads"], 1
    yield f"Uploads a step that starts no row, {kind}", most["uploads"], 2
    yield f"Captures that met a crossing, {kind}", cuda.failed_captures, 0
    yield f"Captures a rollout, {kind}", cuda.captures, 12
    yield f"Pages held beyond the live tokens, for each row and prompt, {kind}", spare, 1
    sampled = sum(len(draft.ids) for group in rollout.drafts for draft in group)
    yield f"Rows at once, at most, {kind}", usage.most_rows, None
    yield f"Tokens prefilled again, as % of those sampled, {kind}", 100 * usage.recomputed_tokens / sampled, None


def spare_pages(scheduler):
    rows, prompts = scheduler.running, scheduler._held_prompts
    live = sum(len(row.draft.ids) for row in rows) + sum(len(prompt.ids) for prompt in prompts)
    return (scheduler.held_pages - live / scheduler.usage.page_tokens) / max(len(rows) + len(prompts), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the counts to this file")
    arguments, rows = parser.parse_args(), []
    print("| count | counted | at most |\n| --- | ---: | ---: |")
    for rank in KINDS:
        for name, count, budget in (*at_true_size(rank, job.config()), *in_a_rollout(rank, job.MEDIAN)):
            rows.append({"count": name, "counted": round(count, 2), "at_most": budget})
            shown = "" if budget is None else f"{budget:,}{'' if count <= budget else ' (missed)'}"
            print(f"| {name} | {round(count, 2):,g} | {shown} |", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))
    return any(row["at_most"] is not None and row["counted"] > row["at_most"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
