"""Takes a few rows through all of a step but the update, and shows what the model would see."""

import math

import torch

from burnish.display.preview import Preview
from burnish.training.job import Job

ROWS = 2


@torch.no_grad()
def dry_run(job: Job, memory: str) -> Preview:
    method, tokenizer = job.method, job.method.renderer.tokenizer
    usable = (job.encoder.encode([row], "train", serial) for serial, row in enumerate(job.train))
    drawn = [groups[0] for _, groups in zip(range(ROWS), filter(None, usable), strict=False)]
    groups = method.collect(method.roll_out(drawn))
    losses = [float(method.loss(batch).sum()) for batch in method.batches(groups)]
    problem = None
    if failures := method.metrics.result().get("reward_failures"):
        problem = f"Rewards failed on {failures:.0f} of these samples. Mend that before you train."
    elif not groups or not method.count(groups):
        problem = "None of these samples counts in the loss: each is unscored or masked."
    elif not math.isfinite(sum(losses)):
        problem = "The loss on these samples is not finite."
    samples = [sample for group in drawn for sample in method.samples([group])]
    return Preview(str(tokenizer.decode(drawn[0].prompt)), len(drawn[0].prompt), samples, memory, problem)
