"""Whether the run's goal improved, stalled or fell apart."""

from dataclasses import replace

import numpy as np

from burnish.doctor.findings import Finding
from burnish.doctor.noise import (
    CLEAR,
    SEARCHED,
    Change,
    compare,
    end,
    from_first_row,
    largest_move,
    last_streak,
    mean,
    median,
    noise_of,
    rolling_mean,
    start_to_end,
    window,
)
from burnish.doctor.rules.wording import amount, found, is_long, steps_in, steps_of
from burnish.doctor.signals import KL, LENGTH, REWARD_SPREAD, Goal, Signals, Unchecked, between, need
from burnish.runlog.log import Series

FEWEST_STEPS = 50
UNMOVED_KL = 1e-3


def _goal(signals: Signals, rows: int) -> Goal:
    need(signals.goal.series if signals.goal else None, "reward or loss", rows)
    assert signals.goal
    return signals.goal


def reward_collapse(signals: Signals) -> Finding | None:
    """A fall that gives back over half of what was gained, and is large beside the spread of rewards."""
    goal = _goal(signals, rows=8)
    score, fall = goal.score, _largest_fall(goal.score)
    start, size = min(mean(score[: window(score)]), fall.before), fall.before - fall.after
    spread = signals.any(*REWARD_SPREAD) if goal.sign > 0 else None
    least = median(between(spread, fall.early) or spread) / 2 if spread else abs(fall.before) / 4
    if fall.z > -SEARCHED or size < max((fall.before - start) / 2, least):
        return None
    halfway, now = fall.before - size / 2, mean(score[-window(score) :])
    recovered = now >= fall.before - size / 4
    if recovered and fall.z > -SEARCHED - 1:  # Slow noise dips and comes back too.
        return None
    later = score[score.steps > fall.early.steps[-1]]
    before, low, last = (amount(goal.sign * each) for each in (fall.before, fall.after, now))
    evidence = (
        f"{score.key} went from {before} at {steps_of(fall.early)} to {low} at {steps_of(fall.late)}, "
        f"and ends at {last}."
    )
    rate = between(signals.get("learning_rate"), later)
    advice = (
        f"Likely the learning rate{f' ({rate.values.max():.2g})' if rate else ''} is too high. "
        "Go back to a checkpoint before the fall, and lower it (--lr) or add a KL term (--kl-coef)."
    )
    streak = last_streak(later, later.values < halfway)
    fatal = is_long(streak) and start_to_end(streak).z < 1 and _is_degenerate(signals, fall.early, streak)
    rows = later[later.values < halfway] or fall.late
    return found("reward_collapse", "warning" if recovered else "error", rows, evidence, advice, fatal=fatal)


def _largest_fall(score: Series) -> Change:
    """If the first update does the harm, only the first row shows what the model could do."""
    fall, rows, noise = largest_move(score, -1), window(score), noise_of(score.values)
    # The highest stretch is high partly by luck, so the fall must show from the rows around it too.
    first = int(np.searchsorted(score.steps, fall.early.steps[0]))
    around = score[max(first - rows, 0) : first + 2 * rows]
    around = around[around.steps < fall.late.steps[0]]
    fall = replace(fall, z=max(fall.z, compare(around, fall.late, noise).z))
    low = int(np.argmin(rolling_mean(score.values[1:], rows))) + 1
    return min(fall, from_first_row(score, score[low : low + rows]), key=lambda change: change.z)


def _is_degenerate(signals: Signals, healthy: Series, fallen: Series) -> bool:
    """Whether the samples themselves show that the policy broke, as harder data would not."""
    for series in (signals.entropy, signals.get(*LENGTH)):
        before, after = between(series, healthy), between(series, fallen)
        if before and after and not mean(before) / 4 <= mean(after) <= mean(before) * 4:
            return True
    return False


def no_learning(signals: Signals) -> Finding | None:
    """Noise that hides a gain is no evidence: the policy stood still, or a gain worth having is ruled out."""
    goal = _goal(signals, rows=8)
    score, rate = goal.score, signals.get("learning_rate")
    change = start_to_end(score)
    if change.z > 2 or any(_improved(signals, each) for each in signals.held_out_goals):
        return None
    warming_up = rate and len(rate) > 1 and rate.values[-1] > rate.values[:-1].max()
    if steps_in(score) < max(FEWEST_STEPS, (signals.log.max_steps or 0) / 10) or warming_up:
        raise Unchecked("too early in the run to tell")
    noise, third = noise_of(score.values), len(score) // 3
    if compare(score[:1], score[third:], noise).z > CLEAR or largest_move(score, 1).z > SEARCHED + 1:
        return None
    change = compare(score[:third], score[-third:], noise)
    still = _stood_still(signals)
    spread = signals.any(*REWARD_SPREAD)
    small = abs(change.before) / 50
    if goal.sign > 0:
        small = mean(spread) / 4 if spread else noise.of_mean(1) / 2
    small *= min(steps_in(score) / (signals.log.max_steps or 1), 1)  # Part of a run owes part of the gain.
    if not still and change.after - change.before + 2 * change.stderr > small:
        raise Unchecked("the log is too noisy to tell")
    evidence = (
        f"{score.key} was {amount(goal.sign * change.before)} in the first third and "
        f"{amount(goal.sign * change.after)} in the last (standard error {amount(change.stderr)}). {still}"
    )
    advice = (
        "Likely the learning rate is too low, or the reward or data holds no signal that the model can use. "
        "Read some samples; then try a learning rate (--lr) several times as high."
    )
    return found("no_learning", "warning", score, evidence.strip(), advice)


def _stood_still(signals: Signals) -> str:
    if signals.gradient and not signals.gradient.values.any():
        return "No step had a gradient."
    kl = signals.any(*KL) if signals.method != "kto" else None
    if kl and 0 < median(end(kl.holding(np.abs(kl.values)))) < UNMOVED_KL:
        return f"The policy has hardly moved: {kl.key} is {amount(median(end(kl)))}."
    return ""


def _improved(signals: Signals, goal: Goal, since: int = 0) -> bool:
    kept = goal.score.steps >= since
    score, stderr = goal.score[kept], signals.stderr(goal.series)
    if len(score) < 2:
        return False
    gain = score.values[-1] - score.values[0]
    if stderr:
        return bool(gain > 2 * np.hypot(stderr.values[kept][0], stderr.values[-1]))
    # A held-out loss has no sampling noise from one evaluation to the next.
    return start_to_end(score).z > 2 or bool(goal.sign < 0 and gain > abs(score.values[0]) / 100)


def plateau(signals: Signals) -> Finding | None:
    goal = _goal(signals, rows=20)
    score = goal.score
    change, rows = start_to_end(score), window(score)
    if change.z < CLEAR:
        return None
    start, level = mean(score[: max(rows // 2, 1)]), mean(end(score))
    reached = rolling_mean(score.values, rows) >= level - (level - start) / 20
    rest = score[int(np.argmax(reached)) + rows // 2 :]
    if len(rest) < len(score) / 2 or any(
        _improved(signals, each, int(rest.steps[0])) for each in signals.held_out_goals
    ):
        return None
    third = len(rest) // 3
    further = compare(rest[:third], rest[-third:], noise_of(rest.values))
    if abs(further.z) > 2 or further.after - further.before + 2 * further.stderr > (level - start) / 10:
        return None
    evidence = (
        f"{score.key} went from {amount(goal.sign * start)} to {amount(goal.sign * mean(rest))} by step "
        f"{rest.steps[0]}. The other {len(rest) / len(score):.0%} of the run added nothing measurable."
    )
    advice = (
        "Likely the model has learned what this data can teach. Train for fewer steps, or on harder data."
    )
    return found("plateau", "note", rest, evidence, advice)
