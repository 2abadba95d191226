"""What evaluations show: a model that gets worse on held-out data, and which checkpoint to keep."""

import math

import numpy as np

from burnish.doctor.findings import Choice, Finding
from burnish.doctor.noise import CLEAR, middle, start_to_end
from burnish.doctor.rules.wording import amount, found
from burnish.doctor.signals import ACCURACY, REWARDED, Goal, Signals, Unchecked, need
from burnish.runlog.log import is_evaluation

LOWER_IS_BETTER = ("loss", "kl", "perplexity", "error", "wer", "cer", "mse", "mae")


def overfitting(signals: Signals) -> Finding | None:
    """Training gets better while held-out data gets worse."""
    goals, training = signals.held_out_goals, signals.goal
    need(max((goal.series for goal in goals), key=len, default=None), "evaluations", rows=2)
    if not training or is_evaluation(training.series.key):
        raise Unchecked("the log has no reward or loss from training")
    declines = [(goal, best) for goal in goals if (best := _best_before_decline(signals, goal)) is not None]
    if not declines:
        return None
    goal, best = max(declines, key=lambda each: each[0].score.values[each[1]] - each[0].score.values[-1])
    series, score = goal.series, training.score
    gain = start_to_end(score)
    since = score[score.steps >= series.steps[best]]
    if (gain.z < 2 and len(score) >= 8) or gain.after <= gain.before or not since:
        return None
    if len(since) >= 2 and start_to_end(since).z < -2:  # Both got worse, which is some other fault.
        return None
    evidence = (
        f"{series.key} was best at step {series.steps[best]} ({amount(series.values[best])}) and ends at "
        f"{amount(series.values[-1])}, while {score.key} in training went from "
        f"{amount(goal.sign * gain.before)} to {amount(goal.sign * gain.after)}."
    )
    if len(goals) > 1:
        evidence += f" {len(declines)} of {len(goals)} held-out sets got worse."
    cause = "exploits the training prompts or their reward" if goal.sign > 0 else "is memorising its data"
    advice = f"Likely the model {cause}. Keep step {series.steps[best]}; next time stop there, or add data."
    # A classifier's loss also rises when it only grows too sure of itself.
    accuracies = signals.held_out(*ACCURACY)
    sharper = accuracies and all(each.values[-1] >= each.values.max() for each in accuracies)
    return found("overfitting", "note" if sharper else "warning", series[best:], evidence, advice, score.key)


def _best_before_decline(signals: Signals, goal: Goal) -> int | None:
    """The place of the best evaluation, if the last ones are worse than it beyond noise."""
    values, stderr = goal.score.values, signals.stderr(goal.series)
    best = int(np.argmax(values))
    after = values[best + 1 :]
    if len(after) < (1 if stderr else 2):
        return None
    decline = values[best] - after[-2:].max() if goal.sign < 0 else values[best] - after[-2:].mean()
    if stderr and signals.method in REWARDED:
        noise = math.hypot(stderr.values[best], stderr.values[-1]) / math.sqrt(2)
    elif len(values) >= (5 if goal.sign < 0 else 8):
        # The same rows are scored each time, so only the wobble of the curve is noise.
        noise = float(middle(np.abs(np.diff(values, 2)))) / 1.65
    elif goal.sign < 0:
        noise = stderr.values[-1] if stderr else abs(values[best]) / 50
    else:
        return None
    # The best of many evaluations is high by luck, the more so the more there are.
    chance = noise * (CLEAR + math.sqrt(math.log(len(values))))
    return best if decline > max(chance, abs(values[best]) / 20, 0.01 if goal.sign < 0 else 0) else None


def choose_checkpoint(signals: Signals) -> Choice | None:
    """By the metric that the trainer chose by, if the log shows which; or else by the held-out goal."""
    goal = _trainers_goal(signals) or next(iter(signals.held_out_goals), None)
    trained = goal.series.steps > 0 if goal else None
    if not goal or trained is None or not trained.any():
        return None
    score, stderr = goal.score[trained], signals.stderr(goal.series)
    best, ties = int(np.argmax(score.values)), None
    if stderr:
        errors = stderr.values[trained]
        close = score.values[best] - score.values <= 1.96 * np.hypot(errors, errors[best])
        ties = tuple(int(step) for step in score.steps[close] if step != score.steps[best])
    return Choice(int(score.steps[best]), score.key, float(goal.sign * score.values[best]), ties)


def _trainers_goal(signals: Signals) -> Goal | None:
    """`best_metric` has no name or direction, but it is the highest or lowest value of one series."""
    log = signals.log
    # Several series may have that value, as when a reward and a share both reach 1.
    goals = {goal.series.key for goal in signals.held_out_goals}
    for key in sorted(filter(is_evaluation, log.series), key=lambda key: key not in goals):
        series = signals.get(key)
        if not series or (
            signals.method in REWARDED and key.endswith("loss")
        ):  # A policy's loss says nothing.
            continue
        trained = series[series.steps > 0]
        matches = trained.values == log.best_metric
        if (matches & (trained.steps == log.best_step) if log.best_step else matches).any():
            known = next((goal for goal in signals.held_out_goals if goal.series.key == key), None)
            return known or Goal(series, -1 if key.endswith(LOWER_IS_BETTER) else 1)
    return None


def best_not_significant(signals: Signals) -> Finding | None:
    choice = choose_checkpoint(signals)
    if not (choice and signals.log.best_step):
        return None
    series = need(signals.get(choice.key), "evaluations")
    if choice.ties is None and len(series) > 1:
        raise Unchecked("the log does not tell how noisy its evaluations are")
    if not choice.ties:
        return None
    tied = series[np.isin(series.steps, choice.ties)]
    nearest = int(np.argmin(np.abs(tied.values - choice.value)))
    stderr = need(signals.stderr(series), "standard error")
    evidence = (
        f"{choice.key} is best at step {choice.step} ({amount(choice.value)}), but step "
        f"{tied.steps[nearest]} has {amount(tied.values[nearest])}, and each has a standard error of "
        f"about {amount(float(middle(stderr.values[series.steps >= tied.steps[0]])))}."
    )
    advice = "Likely luck decided between them. Evaluate on more rows before calling one the best."
    rows = series[np.isin(series.steps, (*choice.ties, choice.step))]
    return found("best_not_significant", "note", rows, evidence, advice)
