"""Samples a model's answers to a file's prompts, and scores them."""

import logging
import math
import time

from burnish.config.target import Sampled
from burnish.data.exposure import Exposure
from burnish.errors import BurnishError
from burnish.inference.sampler import opened
from burnish.methods.advantages import rewards_of
from burnish.runlog.scorecard import Answers, Rows

log = logging.getLogger("burnish")

COMPLETIONS_AT_ONCE = 256
SECONDS_BETWEEN_LINES = 10


def answers_of(settings: Sampled, label: str, known: Exposure, only_set_aside: bool) -> Answers:
    """`known` is that of the run, also when its base answers, so that both get the same rows."""
    with opened(settings) as (sampler, job):
        given = known.set_aside(job.train) if only_set_aside else job.train
        unseen = known.unseen(given)
        table = unseen or given
        log.info("Evaluating %s on %d rows of %s.", label, len(table), table.name)
        assert sampler.rewards
        sampler.rewards.add_labels(known.labels)
        names = sampler.rewards.names
        totals: Rows = [[] for _ in range(len(table))]
        by_name: dict[str, Rows] = {name: [[] for _ in totals] for name in names}
        graded: Rows = [[] for _ in totals]
        size, said = max(COMPLETIONS_AT_ONCE // settings.eval_samples, 1), time.monotonic()
        for start in range(0, len(table), size):
            rows = [table[index] for index in range(start, min(start + size, len(table)))]
            groups = job.encoder.encode(rows, "eval", start)
            sampler.evaluate(groups)
            for group in groups:
                scored = [each for each in group.completions if each.reward is not None]
                totals[group.serial] = rewards_of([group])
                for name, values in by_name.items():
                    values[group.serial] = [value for e in scored if (value := e.rewards[name]) is not None]
                first = (-math.inf if names[0] in e.failed else e.rewards[names[0]] for e in scored)
                graded[group.serial] = [value for value in first if value is not None]
            if time.monotonic() - said > SECONDS_BETWEEN_LINES:
                said = time.monotonic()
                log.info("%d of %d rows", start + len(rows), len(table))
    figures = sampler.metrics.result()
    if not any(totals) or figures["reward_failures"] == sum(map(len, totals)):
        raise BurnishError(f"No answer of {label} got a score: each reward failed or returned None.")
    return Answers(
        label, totals, by_name, figures, sampler.rewards.weights, graded, len(given) - len(unseen), not unseen
    )
