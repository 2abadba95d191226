"""A sampling policy's KL, entropy and groups, and its agreement with the sampler."""

import math

import numpy as np

from burnish.doctor.findings import Finding
from burnish.doctor.noise import (
    CLEAR,
    SEARCHED,
    compare,
    end,
    from_first_row,
    is_above,
    largest_move,
    last_streak,
    logarithm,
    mean,
    median,
    noise_of,
    rolling_mean,
    since_above,
    start_to_end,
    window,
)
from burnish.doctor.rules.numerics import highest_spike
from burnish.doctor.rules.wording import amount, found, is_long, steps_in, steps_of
from burnish.doctor.signals import KL, LENGTH, Signals, between, need

# At one nat a token, the reference gives the policy's tokens about a third of their probability.
FAR_A_TOKEN = 1.0
FAR_A_SEQUENCE = 100.0
RATIOS = ("sampling/importance_sampling_ratio/mean", "importance_weight")
GAP = "sampling/sampling_logp_difference/mean"


def kl_stuck_at_zero(signals: Signals) -> Finding | None:
    kl = need(signals.get(*KL), "KL", rows=5)
    if kl.values.any() or (signals.gradient and np.count_nonzero(signals.gradient.values) < 3):
        return None
    evidence = f"{kl.key} is exactly 0 in all {len(kl)} rows"
    advice = (
        "Likely the reference model is the policy itself, or the KL weight is 0, so nothing holds the policy "
        "back. If a KL penalty is meant, load the reference as a frozen copy."
    )
    for sign in (signals.entropy, signals.get(*LENGTH), signals.goal and signals.goal.series):
        if sign and len(sign) >= 5:
            move = max((largest_move(sign, way) for way in (1, -1)), key=lambda each: abs(each.z))
            if abs(move.z) > CLEAR:
                moved = f"{sign.key} went from {amount(move.before)} to {amount(move.after)}"
                evidence += f", yet the policy changed: {moved}."
                return found("kl_stuck_at_zero", "warning", kl, evidence, advice, sign.key)
    if not signals.gradient:
        return None
    return found("kl_stuck_at_zero", "note", kl, f"{evidence}, although there were gradients.", advice)


def kl_blowup(signals: Signals) -> Finding | None:
    kl = need(signals.any(*KL), "KL", rows=5)
    per_token = signals.per_token(kl) if "objective/" in kl.key else kl
    kl, far, unit = (per_token, FAR_A_TOKEN, "a token") if per_token else (kl, FAR_A_SEQUENCE, "a completion")
    size = kl.holding(np.abs(kl.values))
    start, last = float(size.values[:3].min()), end(size)
    if median(last) > max(far, 10 * start) and is_above(logarithm(size), math.log(far)):
        rows = since_above(logarithm(size), math.log(far))
        evidence = f"{kl.key} went from {amount(start)} to {amount(median(end(kl)))} nats {unit}."
    elif (spike := highest_spike(size, factor=100)) and spike.peak > 10 * far:
        rows, evidence = spike.rows, str(spike)
    else:
        return None
    advice = (
        "Likely the learning rate is too high or the KL weight too low, so the policy ran away. "
        "Read some samples; then lower the one (--lr) or raise the other (--kl-coef)."
    )
    return found("kl_blowup", "warning", rows, evidence, advice)


def entropy_collapse(signals: Signals) -> Finding | None:
    """Entropy falls in any run that learns. A collapse leaves under a quarter of it."""
    entropy = need(signals.entropy, "entropy", rows=6)
    logs = logarithm(entropy)
    move, first = largest_move(logs, -1), logs[: max(len(logs) // 50, 2)]
    # Near zero a logarithm is all noise, so a fall at the first update is judged on the plain values.
    at_once = from_first_row(entropy, end(entropy))
    if at_once.z < min(move.z, -SEARCHED):
        move, first = at_once, at_once.early
    start, low = mean(entropy[: len(first)]), mean(between(entropy, move.late) or entropy)
    if start <= 0 or low > start / 4 or min(move.z, start_to_end(logs).z) > -SEARCHED:
        return None
    now = median(end(entropy))
    evidence = f"{entropy.key} fell from {amount(start)} to {amount(low)} by {steps_of(move.late)}"
    evidence += f", and ends at {amount(now)}." if now > 2 * low else "."
    advice = (
        "Likely the policy settled on a few answers, and has stopped exploring. "
        "Check that samples still differ; then lower the learning rate, or add a KL term (--kl-coef)."
    )
    smooth = rolling_mean(logs.values, min(window(logs), 5))
    below = np.flatnonzero(smooth < math.log(start / 4))
    rows = entropy[below[0] : below[-1] + len(logs) - len(smooth) + 1] if len(below) else move.late
    return found("entropy_collapse", "warning", rows, evidence, advice)


def entropy_rise(signals: Signals) -> Finding | None:
    entropy = need(signals.entropy, "entropy", rows=8)
    logs = logarithm(entropy)
    change = compare(logs[: window(logs)], end(logs), noise_of(logs.values))
    before, after = mean(entropy[: window(logs)]), mean(end(entropy))
    if change.z < CLEAR or after < max(before * 4 / 3, before + 0.1) or before <= 0:
        return None
    evidence = f"{entropy.key} rose {after / before - 1:.0%}, from {amount(before)} to {amount(after)}."
    advice = (
        "Likely the reward does not mind text that is getting more random. "
        "Read late samples; if they ramble, lower the learning rate or raise the KL weight (--kl-coef)."
    )
    return found("entropy_rise", "warning", since_above(entropy, (before + after) / 2), evidence, advice)


def zero_variance_groups(signals: Signals) -> Finding | None:
    share, spread = signals.get("frac_reward_zero_std"), signals.get("reward_std")
    if not share:  # Older logs show only the steps in which every group was flat.
        spread = need(spread, "spread of rewards in training", rows=5)
        share = spread.holding((spread.values == 0).astype(float))
    last = end(share)
    streak = last_streak(spread, spread.values == 0) if spread else None
    # One reward for every sample of every prompt, in a run that had never gone long without variance.
    fatal = bool(spread and streak and is_long(streak) and len(streak) >= len(spread) / 2)
    if not fatal and (mean(last) < 0.5 or not is_above(share, 0.4) or share.steps[-1] < 5):
        return None
    evidence = (
        f"In {mean(last):.0%} of groups at the end ({steps_of(last)}), every completion got the same reward. "
        "Such a group teaches nothing."
    )
    advice = (
        "Likely the prompts are too easy or too hard for the model, or the reward is too coarse. Drop those "
        "that it always or never solves, give partial credit, or sample more for each (--group-size)."
    )
    rows = since_above(share, 0.5)
    total = fatal or (mean(last) > 0.99 and steps_in(rows) >= 10)
    return found("zero_variance_groups", "error" if total else "warning", rows, evidence, advice, fatal=fatal)


def sampler_mismatch(signals: Signals) -> Finding | None:
    """On the same weights the ratio's mean is 1, and rounding leaves a gap of a few hundredths."""
    ratio, gap = signals.get(*RATIOS), signals.get(GAP)
    need(ratio or gap, "comparison of sampler and trainer")
    advice = (
        "Likely the sampler and the trainer differ in precision, kernels or temperature; a ratio taken over "
        "a whole sequence compounds that, and mutes long completions. Match them, or correct token by token."
    )
    if ratio and abs(median(ratio) - 1) > 0.1:
        off = (ratio.values - 1) * math.copysign(1, median(ratio) - 1)
        few = len(ratio) < 8
        if off.min() > 0.1 if few else noise_of(off).z(float(off.mean()) - 0.05, len(off)) > CLEAR:
            low, high = np.sort(ratio.values)[[len(ratio) // 10, -1 - len(ratio) // 10]]
            evidence = (
                f"The mean ratio of trainer to sampler is {amount(low)}-{amount(high)}, where 1 is right."
            )
            return found("sampler_mismatch", "warning", ratio, evidence, advice)
    if gap and is_above(gap, 0.1):
        evidence = f"Sampler and trainer differ by {amount(mean(end(gap)))} nats a token."
        return found("sampler_mismatch", "warning", since_above(gap, 0.1), evidence, advice)
    return None
