import pytest
from hypothesis import given, strategies as st

from burnish.data import PROMPTS, Order, open_table, split_holdout
from burnish.errors import InputError


@given(st.integers(1, 30), st.integers(1, 40), st.integers())
def test_each_epoch_covers_every_row_and_resumes_anywhere(size, batch, seed):
    order = Order(size, seed)
    for epoch in (1, 2):
        seen = []
        for _ in range(-(-size // batch)):
            resumed = Order(size, seed, order.position)
            taken = order.take(batch)
            assert resumed.take(batch) == taken
            seen += taken
        assert (sorted(seen), order.epoch) == (list(range(size)), epoch)


def test_epochs_and_seeds_differ():
    order = Order(50, 0)
    assert len({tuple(source.take(50)) for source in (order, order, Order(50, 1))}) == 3


@given(st.lists(st.sampled_from("abcde")).filter(lambda x: len(set(x)) > 1), st.floats(0.01, 0.99))
def test_holdout_divides_prompts(prompts, fraction):
    table = open_table([{"prompt": prompt, "n": n} for n, prompt in enumerate(prompts)], PROMPTS)
    train, held = split_holdout(table, fraction, 0)
    assert len(train) and len(held)
    assert sorted(row.index for row in [*train, *held]) == list(range(len(prompts)))
    assert {row.columns["prompt"] for row in train}.isdisjoint(row.columns["prompt"] for row in held)


def test_holdout_size_and_seed():
    table = open_table([{"prompt": str(n)} for n in range(100)], PROMPTS)
    first, again, other = (split_holdout(table, 0.1, seed)[1] for seed in (0, 0, 1))
    assert len(first) == 10
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_holdout_needs_two_prompts():
    with pytest.raises(InputError, match="two different prompts"):
        split_holdout(open_table([{"prompt": "a"}] * 3, PROMPTS), 0.5, 0)
