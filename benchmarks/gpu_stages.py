"""The stages of gpu.py that measure. Each yields rows of figures, and fails if a piece has fallen back."""

import contextlib
import dataclasses
import gc
import itertools
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import target_job as job
import torch
from transformers import AutoModelForCausalLM

import burnish
from burnish.groups import Batch, Completion, Group
from burnish.model import adapters, frozen
from burnish.model.device import without_cudnn_attention
from burnish.model.kernel import backward, pieces
from burnish.model.kernel.cuda import attention as paged
from burnish.model.language_model import LanguageModel
from burnish.rollout import Request, Sampling
from burnish.runtime import self_check as checks
from burnish.runtime.memory import GB

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from device.rehearsal import ALL_PIECES, rehearsed
from jobs import HELD_OUT, grpo, training_rows
from tiny import save_tiny_model, tiny_tokenizer

# What the design should reach on an H100, with LoRA.
MARKS = {"tokens_a_second": 5000, "share_of_bandwidth": 0.7}
# A bucket's capture and its checked replays come first.
WARM_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Scale:
    device: str = "cuda"
    changes: dict = dataclasses.field(default_factory=dict)
    """To the target job's shape."""
    rows: tuple = (1, 32, 128, 256)
    contexts: tuple = (256, 4096)
    repeats: int = 20
    micro_batch: int = job.MICRO_BATCH
    prompts: int = job.PROMPTS
    group_size: int = job.GROUP_SIZE
    prompt_tokens: int = job.PROMPT_TOKENS
    median: int = job.MEDIAN
    cap: int = job.CAP
    copied_bytes: int = 2**31
    tunables: tuple = ((256, 512, 1024, 2048), (8192, 16384), (4, 8), (2, 3))

    @property
    def config(self):
        return job.config(**self.changes)


TINY = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
REHEARSAL = Scale("cpu", TINY, (1, 4), (24,), 2, 96, 2, 2, 30, 5, 8, 2**20, ((64, 512), (16384,), (4,), (2,)))


def seconds(scale, work, repeats=1):
    torch.get_device_module(scale.device).synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.get_device_module(scale.device).synchronize()
    return (time.perf_counter() - started) / repeats


@contextlib.contextmanager
def unless_too_large(scale, row):
    """Adds the peak to the row, or says that the work did not fit."""
    gc.collect()
    if scale.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        yield
    except torch.OutOfMemoryError:
        row["fits"] = False
    else:
        row["peak_gb"] = torch.cuda.max_memory_allocated() / GB if scale.device == "cuda" else None


def random_module(scale, dtype):
    torch.manual_seed(0)
    with torch.device(scale.device):
        return AutoModelForCausalLM.from_config(scale.config, dtype=dtype).eval()


def random_model(scale, rank):
    """As a run holds it, but made on the device."""
    module = random_module(scale, torch.float32)
    if rank:
        adapters.add_adapter(module, rank, 32, [], base="", end_ids=())
    with pieces.withheld():
        model = LanguageModel(module, torch.bfloat16)
    frozen.narrow(module, torch.bfloat16)
    assert model.backbone.packs(scale.cap)
    return model


def some_ids(count, seed):
    return random.Random(seed).choices(range(3, 256), k=count)


def self_check(scale):
    for rank in (job.RANK, 0):
        model = random_model(scale, rank)

        def check(model=model):
            checks.check(model.backbone, True, job.engine_for(model, GB))

        yield {"lora_rank": rank, "seconds": seconds(scale, check), "pieces": dict(pieces.outcomes)}
        assert model.backbone.packs(scale.cap) and pieces.outcomes.keys() >= ALL_PIECES
        del model, check


def attention(scale):
    """One layer in which no row shares a page, for each setting of the kernel."""
    source = torch.empty(scale.copied_bytes, dtype=torch.uint8, device=scale.device)
    copy = source.clone()
    bandwidth = 2 * source.nbytes / seconds(scale, lambda: copy.copy_(source), scale.repeats)
    yield {"copy_gb_a_second": bandwidth / GB, "mark": MARKS["share_of_bandwidth"]}
    config, rows, tokens, page = scale.config, scale.rows[-1], scale.contexts[-1], 64
    width, made = -(-tokens // page), {"device": scale.device, "dtype": torch.bfloat16}
    query = torch.randn(rows, config.num_attention_heads, config.head_dim, **made)
    new = torch.randn(2, rows, config.num_key_value_heads, config.head_dim, **made)
    store = torch.randn(2, rows * width, config.num_key_value_heads, page, config.head_dim, **made)
    table = torch.randperm(rows * width).view(rows, width).int().to(scale.device)
    lengths = table.new_tensor([[0, tokens]] * rows)
    assert paged.takes_paged(query, *new, page, 0)

    def attend():
        return paged.attend_paged(query, *new, *store, lengths, table, config.head_dim**-0.5, 0)

    names, expected = ("SPAN", "TILE_BYTES", "WARPS", "STAGES"), attend()
    default = tuple(getattr(paged, name) for name in names)
    for values in dict.fromkeys([default, *itertools.product(*scale.tunables)]):
        setting = dict(zip(names, values, strict=True))
        with patch.multiple(paged, **setting):
            pieces.require_close(attend(), expected, "result")
            rate = new.nbytes * tokens / seconds(scale, attend, scale.repeats)
        yield setting | {"is_default": values == default, "share_of_bandwidth": rate / bandwidth}


def decoding(scale):
    """A step with LoRA, sampling included. The context is a prompt that each group of rows shares."""
    engine = job.engine_for(random_model(scale, job.RANK), 10**12)
    for rows, context, is_captured in itertools.product(scale.rows, scale.contexts, (True, False)):
        size = min(rows, scale.group_size)
        requests = [Request(some_ids(context, number), size, (number,)) for number in range(rows // size)]
        row = {"rows": rows, "context": context, "captured": is_captured}
        with (
            unless_too_large(scale, row),
            contextlib.nullcontext() if is_captured else pieces.withheld("graphs"),
            engine.rollout(requests, Sampling(256)) as rollout,
        ):
            row["prefill_seconds"] = seconds(scale, rollout.step)
            seconds(scale, rollout.step, WARM_STEPS)
            step = seconds(scale, rollout.step, scale.repeats)
            row |= {"step_ms": 1000 * step, "tokens_a_second": rows / step}
        yield row


def generate(scale):
    """transformers' own, on the same rows, in bfloat16 and with no adapter."""
    module = random_module(scale, torch.bfloat16)
    for rows, context in itertools.product(scale.rows, scale.contexts):
        ids, row = torch.tensor([some_ids(context, 0)] * rows, device=scale.device), {}
        times = []

        def note_the_time(_, logits, times=times):
            torch.get_device_module(scale.device).synchronize()
            times.append(time.perf_counter())
            return logits

        with unless_too_large(scale, row):
            options = {"do_sample": True, "top_k": 0, "max_new_tokens": WARM_STEPS + scale.repeats + 1}
            module.generate(
                ids, attention_mask=torch.ones_like(ids), logits_processor=[note_the_time], **options
            )
            step = (times[-1] - times[WARM_STEPS]) / scale.repeats
            row |= {"step_ms": 1000 * step, "tokens_a_second": rows / step}
        yield {"rows": rows, "context": context} | row


def micro_batch(scale):
    """Forward and backward, beside the estimate of what the pass adds to the weights and their gradients."""
    for rank, tokens in ((job.RANK, scale.micro_batch), (0, scale.micro_batch // 2)):
        model, length = random_model(scale, rank), (tokens - scale.prompt_tokens + 1) // 2
        group = Group(some_ids(scale.prompt_tokens, 0), [Completion(some_ids(length, n)) for n in (1, 2)])
        parts = job.plan(scale.config, rank, token_budget=tokens).training()

        def one_pass(model=model, group=group):
            backward(model.logps(Batch([group], torch.device(scale.device))).mean())

        for with_pieces in (True, False):
            row = {"lora_rank": rank, "tokens": tokens, "pieces": with_pieces}
            with contextlib.nullcontext() if with_pieces else pieces.withheld(), unless_too_large(scale, row):
                one_pass()
                row["held_gb"] = torch.cuda.memory_allocated() / GB if scale.device == "cuda" else None
                row["tokens_a_second"] = tokens / seconds(scale, one_pass, 2)
            estimate = (parts["activations"] + parts["narrow copy"]) / GB
            yield row | ({"estimated_gb_above_held": estimate} if with_pieces else {})
        del model, one_pass


def even_ids(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def target(scale):
    """Two steps of the target job with LoRA, through `burnish.train` and at its default budgets."""
    with tempfile.TemporaryDirectory() as folder, job.forced_lengths(scale.median):
        model, estimates, row = Path(folder, "model"), [], {}
        random_module(scale, torch.bfloat16).save_pretrained(model)
        tiny_tokenizer().save_pretrained(model)
        letters = random.Random(0)
        texts = (
            "".join(letters.choices("abcdefgh", k=scale.prompt_tokens - 20)) for _ in range(2 * scale.prompts)
        )
        settings = burnish.GRPO(
            model=model,
            out=Path(folder, "run"),
            data=[{"prompt": text} for text in texts],
            steps=2,
            batch_size=scale.prompts,
            group_size=scale.group_size,
            reward=even_ids,
            reward_workers=0,
            max_new_tokens=scale.cap,
            lora_rank=job.RANK,
            device=scale.device,
            dtype="bfloat16",
        )
        with (
            unless_too_large(scale, row),
            patch("burnish.training.launch.shortfall", lambda plan, _: estimates.append(plan.peak() / GB)),
        ):
            steps = training_rows(burnish.train(settings))
    yield row | {"estimated_gb": estimates[0], "mark": MARKS["tokens_a_second"]}
    for step in steps:
        sampled = step["completions/mean_length"] * scale.prompts * scale.group_size
        kept = ("step", "timer/", "sampling/", "grad_norm", "memory_retries", "completions/mean_length")
        figures = {key: value for key, value in step.items() if key.startswith(kept)}
        yield figures | {"tokens_a_second": sampled / step["timer/generate"]}
        assert step["sampling/sampling_logp_difference/mean"] < 0.1 and step["grad_norm"] > 0


def learning(scale):
    """A tiny model must learn to write letters. On a CPU, interpreting Triton would take too long."""
    slow = ("norm", "rotation", "SwiGLU", "paged attention")
    with (
        tempfile.TemporaryDirectory() as folder,
        pieces.withheld(*slow) if scale.device == "cpu" else contextlib.nullcontext(),
    ):
        model = save_tiny_model(Path(folder, "model"), head_dim=16)
        settings = {"eval": HELD_OUT, "steps": 12, "group_size": 8, "lora_rank": 8, "dtype": "bfloat16"}
        first, *_, last = grpo(model, Path(folder, "run"), device=scale.device, **settings).history
    yield {"before": first["eval_reward"], "after": last["eval_reward"]}
    assert last["eval_reward"] > first["eval_reward"] + 0.3


def main(stage, result, *flags):
    scale, rows = REHEARSAL if "--rehearse" in flags else Scale(), []
    with rehearsed(scale.device), without_cudnn_attention():
        for row in globals()[stage](scale):
            rows.append(row)
            Path(result).write_text(json.dumps(rows))
        if fallen := {piece: why for piece, why in pieces.outcomes.items() if why != pieces.RAN}:
            sys.exit(f"Pieces fell back: {fallen}")


if __name__ == "__main__":
    main(*sys.argv[1:])
