import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

from burnish.groups import Completion, Group
from burnish.methods.advantages import assign_group_advantages

SCALES = st.sampled_from(["group", "batch", "none"])
# On a grid, two rewards are either equal or clearly apart.
GRIDDED = st.integers(-800, 800).map(lambda eighths: eighths / 8)
TABLES = st.lists(st.lists(GRIDDED, min_size=2, max_size=8), min_size=1, max_size=4)


def advantages(table, scale):
    groups = [Group([1], [Completion([2], reward=reward) for reward in rewards]) for rewards in table]
    assign_group_advantages(groups, scale)
    return [np.array([each.columns["advantage"] for each in group.completions]) for group in groups]


@given(TABLES, SCALES)
def test_advantages_follow_the_formula(table, scale):
    for rewards, actual in zip(table, advantages(table, scale), strict=True):
        peers = rewards if scale == "group" else np.concatenate(table)
        divisor = 1 if scale == "none" else np.std(peers, ddof=1) + 1e-4
        assert actual == pytest.approx((rewards - np.mean(rewards)) / divisor, abs=1e-9)


@given(TABLES, SCALES, GRIDDED)
def test_adding_a_constant_to_the_rewards_changes_nothing(table, scale, shift):
    shifted = advantages([[reward + shift for reward in rewards] for rewards in table], scale)
    assert np.concatenate(shifted) == pytest.approx(np.concatenate(advantages(table, scale)), abs=1e-9)


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=16))
def test_any_rewards_give_bounded_advantages_in_their_own_order_that_sum_to_zero(rewards):
    (actual,), count = advantages([rewards], "group"), len(rewards)
    assert np.abs(actual).max() <= (count - 1) / math.sqrt(count) + 1e-6
    assert actual.sum() == pytest.approx(0, abs=1e-6)
    assert (np.diff(actual[np.argsort(rewards)]) >= 0).all()


@given(st.floats(-1e9, 1e9), SCALES)
def test_a_reward_and_its_roundings_have_no_advantage(reward, scale):
    roundings = [reward, float(np.float32(reward)), math.nextafter(reward, math.inf), reward / 3 * 3]
    assert not advantages([roundings, [0.0, 1.0]], scale)[0].any()


@given(SCALES)
def test_a_group_of_one_or_none_has_no_advantage(scale):
    assert [each.tolist() for each in advantages([[], [3.0]], scale)] == [[], [0.0]]
