"""What every method that samples logs of its completions and their rewards."""

from burnish.groups import Completion, Group
from burnish.methods.advantages import all_equal, rewards_of
from burnish.rewards import Scores
from burnish.runlog.metrics import OUR_KEYS, Metrics
from burnish.runlog.samples import record_length_correlation, record_repetition


def record_completions(metrics: Metrics, completions: list[Completion]) -> None:
    lengths = [len(each) for each in completions]
    terminated = [len(each) for each in completions if not each.truncated]
    for kind in ("min", "mean", "max"):
        getattr(metrics, kind)(f"completions/{kind}_length", lengths)
        getattr(metrics, kind)(f"completions/{kind}_terminated_length", terminated)
        metrics.otherwise(f"completions/{kind}_terminated_length", 0.0)
    metrics.mean("completions/clipped_ratio", [each.truncated for each in completions])
    record_repetition(metrics, (each.ids for each in completions))
    metrics.ratio("entropy", sum(float(each["entropy"].sum()) for each in completions), sum(lengths))


def record_scores(metrics: Metrics, groups: list[Group], scores: Scores) -> None:
    metrics.mean("reward", scores.total)
    metrics.std("reward_std", scores.total)
    metrics.mean("frac_reward_zero_std", [all_equal(rewards_of([group])) for group in groups])
    record_length_correlation(metrics, ([(len(c), c.reward) for c in g.completions] for g in groups))
    metrics.sum("reward_failures", scores.failures)
    for name, values in scores.by_name.items():
        metrics.mean(f"rewards/{name}/mean", values)
        metrics.std(f"rewards/{name}/std", values)
    for name, logged in scores.metrics.items():
        metrics.mean(f"logged/{name}" if OUR_KEYS.fullmatch(name) else name, logged)
