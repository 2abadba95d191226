"""Each fault is planted in a simulated healthy run, and each thing that only looks like one too."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from simulated import METHODS, alarms, healthy

from burnish.doctor.diagnosis import examine
from burnish.doctor.noise import compare, noise_of
from burnish.doctor.rules import CAUSES, RULES
from burnish.doctor.terminal import render
from burnish.runlog.log import Log, Series
from burnish.runlog.metrics import Metrics
from burnish.runlog.reading import log_of_rows
from burnish.runlog.samples import (
    LENGTH_CORRELATION,
    REPETITION,
    record_length_correlation,
    record_repetition,
)

STEPS = np.arange(1, 201)
LENGTH, CLIPPED = "completions/mean_length", "completions/clipped_ratio"


def curve(*corners, noise=0.03):
    """Straight lines through (step, value) corners, with noise in proportion."""
    line = np.interp(STEPS, *zip(*corners, strict=True))
    return line * np.exp(np.random.default_rng(len(corners)).normal(0, noise, len(STEPS)))


def level(value, noise=0.03):
    return curve((1, value), noise=noise)


def bump(base, first, last, height):
    return np.where((first <= STEPS) & (last >= STEPS), height, base)


def evaluations(*values):
    return np.linspace(0, 200, len(values)).astype(int), np.array(values, float)


RISING, FALLING = curve((1, 1), (200, 2)), curve((1, 0.7), (200, 0.3))
BASES = {
    "grpo": {"reward": RISING, "reward_std": level(0.5), LENGTH: level(100), "entropy": level(1)},
    "distill": {"reverse_kl": FALLING, "reward": FALLING},
    "ppo": {"objective/scores": RISING},
    "dpo": {"loss": FALLING, "rewards/accuracies": level(0.7), "rewards/margins": RISING},
    "sft": {"loss": FALLING},
}


def run(method, columns=None, **fields):
    columns = {"grad_norm": level(1, 0.2)} | BASES[method] | (columns or {})
    series = {
        key: Series(key, *(each if isinstance(each, tuple) else (STEPS, each)))
        for key, each in columns.items()
    }
    return Log(series, method, **fields)


def findings(log):
    return {finding.id: finding for finding in examine(log).findings}


SATURATED = {
    "loss": curve((1, 0.7), (20, 1e-6)),
    "rewards/accuracies": level(1, 0),
    "rewards/margins": curve((1, 0), (20, 30)),
    "grad_norm": curve((1, 5), (20, 1e-8)),
}
TIED = {"eval_reward": evaluations(0.1, 0.3, 0.5, 0.51), "eval_reward_stderr": evaluations(*[0.02] * 4)}
FAULTS = [
    ("non_finite", "error", "sft", {"loss": bump(FALLING, 150, 200, math.nan)}),
    ("non_finite", "warning", "dpo", {"logits/rejected": bump(level(1), 10, 90, math.nan)}),
    ("non_finite", "note", "sft", {"grad_norm": bump(level(1), 77, 77, math.inf)}),
    ("kl_stuck_at_zero", "warning", "grpo", {"kl": level(0)}),
    ("kl_blowup", "warning", "grpo", {"kl": curve((1, 0.01), (100, 0.05), (140, 5))}),
    ("kl_blowup", "warning", "grpo", {"kl": bump(level(0.02), 90, 90, 4000)}),
    ("kl_blowup", "warning", "ppo", {"objective/kl": -curve((1, 0.1), (140, 400))}),
    ("sampler_mismatch", "warning", "grpo", {"sampling/importance_sampling_ratio/mean": level(0.6)}),
    ("sampler_mismatch", "warning", "grpo", {"sampling/sampling_logp_difference/mean": level(0.4)}),
    ("zero_variance_groups", "warning", "grpo", {"frac_reward_zero_std": curve((1, 0.2), (150, 0.8))}),
    ("zero_variance_groups", "error", "grpo", {"reward_std": level(0)}),
    ("entropy_collapse", "warning", "grpo", {"entropy": curve((1, 1), (100, 0.05))}),
    ("entropy_rise", "warning", "grpo", {"entropy": curve((1, 1), (200, 2))}),
    ("never_terminates", "warning", "grpo", {CLIPPED: level(1, 0)}),
    ("never_terminates", "warning", "ppo", {"val/num_eos_tokens": level(0)}),
    ("truncation", "warning", "grpo", {CLIPPED: level(0.4)}),
    ("truncation", "warning", "grpo", {LENGTH: np.minimum(level(256), 256)}),
    ("length_explosion", "warning", "grpo", {LENGTH: curve((80, 100), (120, 900)), "reward": level(1)}),
    ("length_collapse", "warning", "grpo", {LENGTH: curve((80, 100), (120, 1)), "reward": level(1)}),
    ("repetition", "warning", "grpo", {REPETITION: curve((1, 0.01), (120, 0.8))}),
    ("reward_tracks_length", "warning", "grpo", {LENGTH_CORRELATION: -level(0.95, 0.01)}),
    ("preference_saturated", "error", "dpo", SATURATED),
    ("preference_saturated", "warning", "dpo", SATURATED | {"loss": FALLING}),
    ("likelihood_displacement", "warning", "dpo", {"rewards/chosen": curve((1, 0), (200, -4))}),
    ("grad_spike", "warning", "sft", {"grad_norm": bump(level(1, 0.2), 100, 104, 60)}),
    ("grad_spike", "note", "sft", {"grad_norm": bump(level(1, 0.2), 100, 100, 20)}),
    ("loss_spike", "warning", "sft", {"loss": bump(FALLING, 100, 104, 3)}),
    ("loss_spike", "error", "sft", {"loss": bump(FALLING, 2, 200, level(8))}),
    ("vanishing_gradient", "error", "sft", {"grad_norm": bump(level(1), 100, 200, 0)}),
    ("vanishing_gradient", "warning", "dpo", SATURATED),
    ("reward_collapse", "error", "grpo", {"reward": curve((1, 1), (100, 2), (120, 0.5))}),
    ("reward_collapse", "warning", "grpo", {"reward": curve((80, 2), (90, 0.5), (110, 0.5), (120, 2))}),
    ("reward_collapse", "error", "distill", {"reverse_kl": curve((1, 1), (100, 0.2), (120, 3))}),
    ("no_learning", "warning", "grpo", {"reward": level(1)}),
    ("no_learning", "warning", "dpo", {"loss": level(0.693, 0.005)}),
    ("plateau", "note", "distill", {"reverse_kl": curve((1, 3), (40, 0.2))}),
    ("overfitting", "warning", "sft", {"eval_my_set_loss": evaluations(1, 0.8, 0.7, 0.8, 0.95, 1.1)}),
    ("overfitting", "warning", "grpo", TIED | {"eval_reward": evaluations(0.3, 0.5, 0.3, 0.2)}),
    ("best_not_significant", "note", "grpo", TIED),
    ("generation_bound", "note", "grpo", {"timer/generate": level(8), "step_time": level(10)}),
    ("eval_bound", "note", "sft", {"step_time": level(1), "eval_runtime": evaluations(*[100] * 4)}),
]
NOT_FAULTS = {
    "a policy loss that rises from below zero": ("grpo", {"loss": curve((1, -1), (200, 3))}),
    "a large steady gradient": ("sft", {"grad_norm": level(3000, 0.3)}),
    "one step with no gradient": ("grpo", {"grad_norm": bump(level(1), 200, 200, 0)}),
    "shorter answers that earn more": ("grpo", {LENGTH: curve((1, 200), (100, 2))}),
    "longer answers that earn more": ("grpo", {LENGTH: curve((1, 200), (200, 900))}),
    "one sample a held-out prompt": ("grpo", {"eval_frac_reward_zero_std": evaluations(1, 1, 1)}),
    "a reward that did not apply": ("grpo", {"rewards/code/mean": bump(level(1), 5, 90, math.nan)}),
    "a KL summed over the completion": ("ppo", {"objective/kl": curve((1, 0), (200, 15))}),
    "entropy with -1 for each pad": ("ppo", {"objective/entropy": curve((1, 40), (200, -30))}),
    "a falling reward that is the KL": ("distill", {}),
    "perfect accuracy by a small margin": ("dpo", {"rewards/accuracies": level(1, 0)}),
    "a trainer that logs every norm as 0": ("sft", {"grad_norm": level(0)}),
}


@pytest.mark.parametrize(("name", "severity", "method", "columns"), FAULTS)
def test_a_planted_fault_is_found(name, severity, method, columns):
    assert name not in findings(run(method))
    finding = findings(run(method, columns, best_step=200))[name]
    assert finding.severity == severity and 0 <= finding.first_step <= finding.last_step <= 200
    assert re.search(r"\d", finding.evidence) and finding.advice.startswith("Likely")


def test_every_rule_has_a_planted_fault_and_an_entry_in_the_docs():
    names = {rule.__name__ for rule in RULES}
    assert names == {fault[0] for fault in FAULTS} >= {*CAUSES, *sum(CAUSES.values(), ())}
    docs = (Path(__file__).parents[2] / "docs" / "doctor.md").read_text()
    assert not [name for name in names if f"| `{name}` |" not in docs]


@pytest.mark.parametrize("case", NOT_FAULTS)
def test_what_only_looks_like_a_fault_gets_no_warning(case):
    assert alarms(run(*NOT_FAULTS[case])) == []


def test_a_policy_that_never_moved_is_not_blamed_on_its_reference():
    found = findings(run("grpo", dict.fromkeys(["reward", "reward_std", "grad_norm", "kl"], level(0))))
    assert [(name, each.caused_by) for name, each in found.items()] == [
        ("zero_variance_groups", None),
        ("vanishing_gradient", "zero_variance_groups"),
        ("no_learning", "zero_variance_groups"),
    ]


def test_a_finding_covers_the_steps_of_its_fault():
    spike = findings(run("sft", {"loss": bump(FALLING, 100, 104, 3)}))["loss_spike"]
    assert (spike.first_step, spike.last_step) == (100, 104)


def test_what_came_later_is_not_called_the_cause():
    columns = {"entropy": curve((1, 1), (30, 0.05)), "kl": curve((130, 0.01), (140, 5))}
    assert findings(run("grpo", columns))["entropy_collapse"].caused_by is None


def test_noise_that_could_hide_a_gain_is_not_called_no_learning():
    diagnosis = examine(run("grpo", {"reward": level(1, 1.0), "reward_std": level(0.1)}))
    assert "noisy" in diagnosis.unchecked["no_learning"]


def test_only_the_dead_are_fatal():
    def is_fatal(method, columns):
        return any(finding.fatal for finding in findings(run(method, columns)).values())

    fall = {"reward": curve((1, 1), (80, 2), (90, 0.1))}
    assert is_fatal("dpo", SATURATED) and is_fatal("grpo", fall | {"entropy": curve((80, 1), (90, 0.01))})
    assert not is_fatal("grpo", fall)  # Harder prompts would look the same.
    assert is_fatal("grpo", {"grad_norm": bump(level(1), 150, 200, 0)})
    assert not is_fatal("grpo", {"grad_norm": bump(level(1), 160, 200, 0)})
    assert not is_fatal("grpo", {"grad_norm": np.where((STEPS % 25 == 0) & (STEPS < 140), 1.0, 0)})


def test_the_checkpoint_to_keep_and_its_ties():
    choice = examine(run("grpo", TIED)).checkpoint
    assert (choice.step, choice.key, choice.ties) == (200, "eval_reward", (133,))
    columns = {"eval_loss": evaluations(1, 0.5, 0.6), "eval_f1": evaluations(0.1, 0.7, 0.8)}
    assert examine(run("sft", columns)).checkpoint.step == 100
    assert examine(run("sft", columns, best_metric=0.8, best_step=200)).checkpoint.key == "eval_f1"


def test_nested_timers_are_not_added():
    timers = {"timer/training_step": 10, "timer/generate": 7, "timer/calc_advantages": 9}
    phases = examine(run("ppo", {key: level(value, 0) for key, value in timers.items()})).time
    assert [(each.name, each.seconds) for each in phases] == [("sampling", 1400), ("the rest", 600)]


@pytest.mark.parametrize(("steps", "runs"), [(10, 20), (40, 20), (300, 20), (5000, 6), (100_000, 1)])
def test_under_one_healthy_run_in_twenty_is_warned(steps, runs):
    warned = [bool(alarms(healthy(method, steps, seed))) for method in METHODS for seed in range(runs)]
    assert np.mean(warned) < 0.05


@pytest.mark.parametrize(("rho", "rows"), [(0, 40), (0.6, 60), (0.9, 2000)])
def test_the_standard_error_matches_the_scatter_of_autocorrelated_means(rho, rows):
    shocks = np.random.default_rng(0).normal(size=(300, rows + 100))
    changes = []
    for each in shocks:
        series = Series("x", np.arange(rows), np.convolve(each, rho ** np.arange(101), "valid"))
        changes.append(compare(series[: rows // 3], series[-rows // 3 :], noise_of(series.values)))
    scatter = np.std([change.after - change.before for change in changes])
    assert np.mean([change.stderr for change in changes]) == pytest.approx(scatter, rel=0.25)


KEYS = sorted({key for _, _, method, columns in FAULTS for key in (*columns, *BASES[method])})
VALUES = st.sampled_from([0.0, 1.0, -1.0, 1e308, 5e-324]) | st.floats() | st.floats(0, 2)


@settings(max_examples=20)
@given(
    st.dictionaries(st.sampled_from(KEYS), st.lists(VALUES, min_size=1, max_size=30), min_size=8),
    st.integers(1, 3),
)
def test_any_numbers_get_a_diagnosis(columns, repeats):
    rows = [
        {"step": 7 * n, key: value}
        for key, values in columns.items()
        for n, value in enumerate(values * repeats)
    ]
    log = log_of_rows(sorted(rows, key=lambda row: row["step"]))
    for log.method in METHODS:
        diagnosis = examine(log)
        roots = {each.id for each in diagnosis.findings if not each.caused_by}
        assert all(each.caused_by in {None, *roots} for each in diagnosis.findings)
        assert diagnosis.verdict in render(diagnosis)


def test_the_sample_metrics_match_naive_formulas():
    metrics = Metrics()
    record_repetition(metrics, [[1, 2] * 10, list(range(14)), [3]])
    record_length_correlation(
        metrics, [[(2, 0.0), (4, 1.0), (9, None)], [(10, 5.0), (30, 9.0)], [(1, 1.0), (99, 1.0)]]
    )
    assert metrics.result() == pytest.approx(
        {REPETITION: 11 / 20, LENGTH_CORRELATION: np.corrcoef([-1, 1, -10, 10], [-0.5, 0.5, -2, 2])[0, 1]}
    )


@pytest.mark.parametrize("size", [6, 7, 48])
def test_completions_of_one_length_have_no_correlation_with_it(size):
    metrics = Metrics()
    for length in range(1, 40):
        record_length_correlation(metrics, [[(length, float(reward)) for reward in range(size)]])
    assert not metrics.result()


def test_equal_lengths_have_no_correlation_with_reward():
    metrics = Metrics()
    for size in range(4, 12):
        for length in range(1, 40):
            record_length_correlation(metrics, [[(length, float(reward)) for reward in range(size)]])
    assert metrics.result() == {}


def test_of_series_that_have_the_best_metrics_value_the_reward_is_meant():
    columns = {key: evaluations(0.2, 0.5, 1.0) for key in ("eval_frac_reward_zero_std", "eval_reward")}
    assert examine(run("grpo", columns, best_metric=1.0, best_step=200)).checkpoint.key == "eval_reward"
