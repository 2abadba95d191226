"""The parts of sharing that need no second process."""

import pickle
import statistics

import pytest
import torch
from hypothesis import given, strategies as st

from burnish.groups import Completion, Group
from burnish.runlog.metrics import Metrics
from burnish.runtime.sharing import shares_of, tokens_in


@given(st.lists(st.integers(1, 500), max_size=30), st.integers(1, 5))
def test_shares_cover_the_groups_and_differ_by_at_most_one_of_them(lengths, count):
    groups = [Group([1], [Completion([2] * each)], serial=serial) for serial, each in enumerate(lengths)]
    shares = shares_of(groups, count)
    assert sorted(each.serial for share in shares for each in share) == list(range(len(groups)))
    loads = [sum(map(tokens_in, share)) for share in shares]
    assert len(loads) == count and max(loads) - min(loads) <= max(map(tokens_in, groups), default=0)


@given(
    st.lists(st.lists(st.floats(-100, 100), max_size=5), max_size=4).filter(lambda p: sum(map(len, p)) > 1)
)
def test_merged_metrics_are_those_of_all_the_values(parts):
    whole, values = Metrics(), [value for part in parts for value in part]
    formulas = {"mean": statistics.fmean, "sum": sum, "min": min, "max": max, "std": statistics.stdev}
    for part in parts:
        metrics = Metrics()
        for kind in formulas:
            getattr(metrics, kind)(kind, part)
        whole.merge(metrics)
    assert whole.result() == pytest.approx({kind: f(values) for kind, f in formulas.items()}, abs=1e-6)


def test_rows_that_are_yet_to_be_sampled_count_for_their_cap():
    groups = [Group([1] * length) for length in (900, *[60] * 15)]
    assert sorted(map(len, shares_of(groups, 2, tokens_to_come=4096))) == [8, 8]


def test_a_completion_travels_without_the_rest_of_its_steps():
    step = torch.arange(100_000)
    sent = pickle.dumps(Completion([1, 2], support=[step[:2], step[5:8]]))
    assert len(sent) < 2000
    assert [each.tolist() for each in pickle.loads(sent).support] == [[0, 1], [5, 6, 7]]
