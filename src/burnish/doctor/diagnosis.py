"""Runs every rule over a log, and puts causes before their consequences."""

import os
from dataclasses import replace

import numpy as np

from burnish.doctor.findings import SEVERITIES, Diagnosis, Finding, Progress
from burnish.doctor.noise import CLEAR, FEWEST_ROWS, end, mean, start_to_end
from burnish.doctor.rules import CAUSES, RULES
from burnish.doctor.rules.held_out import choose_checkpoint
from burnish.doctor.rules.timing import phases
from burnish.doctor.signals import (
    ACCURACY,
    CLIPPED,
    KL,
    LENGTH,
    MARGIN,
    PAIRED,
    SAMPLING,
    Goal,
    Signals,
    Unchecked,
)
from burnish.runlog.log import Log
from burnish.runlog.reading import read_log


def diagnose(source: str | os.PathLike[str]) -> Diagnosis:
    """What went wrong in a run, given its log file, its folder, a checkpoint's folder or the `Run`."""
    return examine(read_log(source))


@np.errstate(all="ignore")
def examine(log: Log) -> Diagnosis:
    signals = Signals(log)
    findings, unchecked = apply_rules(signals)
    goals = {goal.series.key: goal for goal in (signals.goal, *signals.held_out_goals) if goal}
    progress = [_progress(signals, goal, findings) for goal in goals.values() if len(goal.series) > 1]
    return Diagnosis(
        path=log.name,
        method=log.method,
        verdict=_verdict(signals, findings),
        findings=findings,
        unchecked=unchecked,
        progress=progress,
        time=phases(signals),
        checkpoint=choose_checkpoint(signals),
        curves=_curves(signals, list(goals), findings),
        log=log,
    )


@np.errstate(all="ignore")
def apply_rules(signals: Signals) -> tuple[list[Finding], dict[str, str]]:
    """The findings in order, and why each rule that could not look could not."""
    findings, unchecked = {}, {}
    for rule, methods in RULES.items():
        try:
            if signals.method in methods and (finding := rule(signals)):
                findings[finding.id] = finding
        except Unchecked as reason:
            unchecked[rule.__name__] = str(reason)
    return _causes_first(findings), unchecked


def _causes_first(findings: dict[str, Finding]) -> list[Finding]:
    families: dict[str, list[Finding]] = {}
    for finding in findings.values():
        root = _root(finding, findings)
        family = families.setdefault(root.id, [root])
        if root is not finding:
            family.append(replace(finding, caused_by=root.id))

    def rank(finding: Finding) -> tuple[int, int]:
        return SEVERITIES.index(finding.severity), finding.first_step

    ordered = sorted(families.values(), key=lambda family: min(map(rank, family)))
    return [finding for root, *effects in ordered for finding in (root, *sorted(effects, key=rank))]


def _root(finding: Finding, findings: dict[str, Finding]) -> Finding:
    """A cause is more than a note, overlaps its effect, and has begun by the effect's first quarter."""
    begun_by = finding.first_step + (finding.last_step - finding.first_step) / 4
    for name in CAUSES.get(finding.id, ()):
        cause = findings.get(name)
        if (
            cause
            and cause.severity != "note"
            and cause.first_step <= begun_by
            and cause.last_step >= finding.first_step
        ):
            return _root(cause, findings)
    return finding


def _verdict(signals: Signals, findings: list[Finding]) -> str:
    if not signals.log.series:
        return "Nothing is logged yet."
    counts = {severity: sum(each.severity == severity for each in findings) for severity in SEVERITIES}
    tally = ", ".join(f"{count} {name}{'s' if count > 1 else ''}" for name, count in counts.items() if count)
    if counts["error"]:
        return f"The run went wrong: {tally}."
    if counts["warning"]:
        return f"The run needs a look: {tally}."
    little = not signals.goal or len(signals.goal.series) < 2 * FEWEST_ROWS
    verdict = "No fault found, in a log too short to show much" if little else "No fault found"
    return f"{verdict} ({tally})." if tally else f"{verdict}."


def _progress(signals: Signals, goal: Goal, findings: list[Finding]) -> Progress:
    series, stderr = goal.series, signals.stderr(goal.series)
    if stderr:
        before, after = float(series.values[0]), float(series.values[-1])
        clear = abs(after - before) > 1.96 * float(np.hypot(stderr.values[0], stderr.values[-1]))
    elif len(series) < 2 * FEWEST_ROWS:
        return Progress(series.key, float(series.values[0]), float(series.values[-1]), "too few rows to tell")
    else:
        change = start_to_end(series)
        before, after = mean(series[: max(len(series) // 20, 1)]), mean(end(series))
        clear = abs(change.z) > CLEAR - 0.5 and (after - before) * change.z > 0
        # A collapse swamps the estimate of noise, and has been tested on its own.
        clear |= (after - before) * goal.sign < 0 and any(
            each.severity == "error" and each.id in ("reward_collapse", "loss_spike") for each in findings
        )
    better = (after - before) * goal.sign > 0
    return Progress(series.key, before, after, ("better" if better else "worse") if clear else "within noise")


def _curves(signals: Signals, goals: list[str], findings: list[Finding]) -> list[str]:
    usual: list[tuple[str, ...]] = [("mean_token_accuracy", "token_acc")]
    if signals.method in SAMPLING:
        entropy = (signals.entropy.key,) if signals.entropy else ()
        usual = [KL, entropy, LENGTH, (CLIPPED,), ("frac_reward_zero_std",)]
    elif signals.method in PAIRED:
        usual = [ACCURACY, MARGIN, ("rewards/chosen",), ("rewards/rejected",)]
    keys = [*goals, *(finding.keys[0] for finding in findings if finding.severity != "note")]
    keys += [
        series.key
        for names in (*usual, ("grad_norm",), ("learning_rate",))
        if (series := signals.any(*names))
    ]
    return [key for key in dict.fromkeys(keys) if key in signals.log.series]
