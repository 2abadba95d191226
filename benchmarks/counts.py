"""Counts what the target job would ask of a GPU, and holds each count against its budget. Nothing is timed.

Launches and memory are counted at the true size, on fake tensors. Crossings, captures and pages are counted
in rollouts of a thin model, on a pretend device.
"""

import argparse
import contextlib
import gc
import itertools
import json
import random
import sys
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
from burnish.model.kernel import backward, cpu, pieces
from burnish.model.language_model import LanguageModel
from burnish.rollout import Request, Sampling, decoding
from burnish.runtime.memory import GB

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


def decoding_launches(model, mode):
    """Of one step of 256 rows, with the head and the draw. A graph replays the same launches."""
    with (
        mode,
        patch.object(FakeTensor, "numpy", lambda tensor: np.zeros(tensor.shape, np.float32)),
        pieces_but_graphs(),
        job.engine_for(model, 10**12).rollout(requests(), Sampling(job.CAP)) as rollout,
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
    footprint = job.plan(config, rank, token_budget=tokens)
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


@contextlib.contextmanager
def thin_engine(room):
    """On one thin layer, with `room` tokens of cache. Its graphs are pretended, and it attends to nothing."""
    thin = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    thin |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    model = LanguageModel(AutoModelForCausalLM.from_config(job.config(**thin)))
    with (
        captured() as cuda,
        patch.object(cpu, "lanes", 0),
        patch.multiple(pieces, DEVICE_TYPES={"cpu"}, passes=lambda piece, *_: piece == "graphs"),
        patch.multiple(decoding, takes_paged=lambda *_: True, attend_paged=lambda query, *_: query.clone()),
    ):
        yield job.engine_for(model, room * 2 * thin["head_dim"] * 4), cuda


def crossings():
    """The most in any step that neither starts a row nor captures, as the rows dwindle from 256."""
    most = Counter()
    with thin_engine(room=10**6) as (engine, cuda), Placement(), job.forced_lengths(20):
        engine.model.module.to(DEVICE)
        engine.model.backbone.device = DEVICE
        with engine.rollout(requests(), Sampling(job.CAP)) as rollout:
            rollout.step()
            while not rollout.finished:
                captures = cuda.captures
                with Crossings() as step:
                    rollout.step()
                if cuda.captures == captures:
                    most |= step.counts
    assert cuda.replays
    yield "Reads a decoding step", most["reads"], 1
    yield "Uploads a decoding step", most["uploads"], 2
    yield "Captures that met a crossing", cuda.failed_captures, 0


def in_the_whole_rollout(rank):
    """With the true lengths and cache. Which rows run depends on no token's value, so no layer is run."""

    def step_without_layers(step, _):
        step.ways.add(decoding.Way.TRITON)
        return torch.zeros(len(step._seats), 16)

    footprint, spare = job.plan(job.config(), rank).with_budgets(), 0
    with (
        thin_engine(footprint.cache_gb * GB // footprint.cached_token_bytes) as (engine, cuda),
        job.forced_lengths(job.MEDIAN),
        patch.object(decoding.Step, "run", step_without_layers),
        patch("burnish.rollout.rollout.prefill"),
        patch("burnish.rollout.rollout.Twins", lambda _: None),  # Only a CPU seats alike rows together.
        engine.rollout(requests(), Sampling(job.CAP, temperature=0)) as rollout,
    ):
        while not rollout.finished:
            rollout.step()
            spare = max(spare, spare_pages(rollout._scheduler))
    kind, usage = KINDS[rank], rollout.usage
    again = usage.recomputed_tokens / sum(len(draft.ids) for group in rollout.drafts for draft in group)
    yield f"Captures a rollout, {kind}", cuda.captures, 12
    yield f"Pages beyond the live tokens, for each row and prompt, {kind}", spare, 1
    yield f"Rows at once, at most, {kind}", usage.most_rows, None
    yield f"Tokens prefilled again, as % of those sampled, {kind}", 100 * again, None


def spare_pages(scheduler):
    rows, prompts = scheduler.running, scheduler._held_prompts
    live = sum(len(row.draft.ids) for row in rows) + sum(len(prompt.ids) for prompt in prompts)
    return (scheduler.held_pages - live / scheduler.usage.page_tokens) / max(len(rows) + len(prompts), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the counts to this file")
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    print("| count | counted | at most |\n| --- | ---: | ---: |")
    sizes = (at_true_size(rank, job.config()) for rank in KINDS)
    for name, count, budget in itertools.chain(*sizes, crossings(), *map(in_the_whole_rollout, KINDS)):
        rows.append({"count": name, "counted": round(count, 2), "at_most": budget})
        shown = "" if budget is None else f"{budget:,}{'' if count <= budget else ' (missed)'}"
        print(f"| {name} | {round(count, 2):,g} | {shown} |", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))
    return any(row["at_most"] is not None and row["counted"] > row["at_most"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
