"""Faults of training on chosen and rejected answers."""

from burnish.doctor.findings import Finding, Severity
from burnish.doctor.noise import end, is_above, last_streak, mean, median, since_above
from burnish.doctor.rules.wording import amount, found, is_long, steps_in
from burnish.doctor.signals import ACCURACY, MARGIN, Signals, between, need

# At this margin a pair has under 1% of its first gradient left, and a loss of about SPENT_LOSS.
WIDE_MARGIN = 5.3
SPENT_LOSS = 0.005
DEAD_LOSS = 1e-4


def preference_saturated(signals: Signals) -> Finding | None:
    """The margin counts as well as the loss, which may hold a term for likelihood that never reaches 0."""
    loss = need(signals.get("loss"), "loss", rows=4)
    accuracy, margin = signals.get(*ACCURACY), signals.get(*MARGIN)
    if accuracy and mean(end(accuracy)) < 0.99:
        return None
    if median(end(loss)) < SPENT_LOSS:
        rows = since_above(loss.holding((loss.values < SPENT_LOSS).astype(float)), 0.5)
    elif accuracy and margin and median(end(margin)) > WIDE_MARGIN:
        rows = since_above(margin, WIDE_MARGIN)
    else:
        return None
    if len(rows) < 3 or steps_in(rows) < 10:
        return None
    epoch = between(signals.get("epoch"), rows)
    figures = {"accuracy": accuracy, "margin": margin, "loss": loss}
    ends = ", ".join(f"{name} {amount(median(end(each)))}" for name, each in figures.items() if each)
    when = f", {epoch.values[0]:.2g} epochs in" if epoch else ""
    evidence = f"The pairs are told apart with ease from step {rows.steps[0]}{when}. At the end: {ends}."
    advice = (
        "Likely chosen and rejected differ in something trivial, such as length, format or the model that "
        "wrote them. Compare some pairs; then use closer ones, or stop before this step."
    )
    fatal = is_long(last_streak(loss, abs(loss.values) < DEAD_LOSS))
    keys = [each.key for each in figures.values() if each and each.key != rows.key]
    severity: Severity = "error" if fatal else "warning"
    return found("preference_saturated", severity, rows, evidence, advice, *keys, fatal=fatal)


def likelihood_displacement(signals: Signals) -> Finding | None:
    """Chosen answers lose a little likelihood in most runs. A reward of -1 is ten nats at the usual beta."""
    chosen = need(signals.get("rewards/chosen"), "rewards/chosen", rows=8)
    lost = chosen.holding(-chosen.values)
    if not is_above(lost, 1):
        return None
    evidence = (
        f"rewards/chosen fell to {amount(mean(end(chosen)))}: the chosen answers became less likely too."
    )
    if rejected := signals.get("rewards/rejected"):
        evidence += f" rewards/rejected is {amount(mean(end(rejected)))}."
    advice = (
        "Likely the two answers of a pair are so alike that both are pushed down, in favour of other text. "
        "Read some samples; then raise beta, lower the learning rate, or add an SFT term."
    )
    return found(
        "likelihood_displacement", "warning", since_above(lost, 0.5), evidence, advice, "logps/chosen"
    )
