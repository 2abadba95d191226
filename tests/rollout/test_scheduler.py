from dataclasses import dataclass

from hypothesis import given, strategies as st

from burnish.rollout.scheduler import Scheduler


@dataclass(eq=False)
class Countdown:
    left: int
    done: bool = False


@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4)), st.integers(1, 6), st.integers(1, 3))
def test_every_row_runs_to_its_end_and_its_slots_follow_it(lengths, row_slots, prompt_slots):
    groups = [[Countdown(length) for length in group] for group in lengths]
    scheduler, prefilled, prompt_store = Scheduler(groups, row_slots, prompt_slots), [], {}
    while not scheduler.finished:
        for slot in scheduler.admit():
            prompt_store[slot] = scheduler.prompts[slot]
            prefilled.append(scheduler.prompts[slot])
        assert 0 < len(scheduler.rows) <= row_slots
        assert len(scheduler.prompts) <= prompt_slots
        row_store = dict(enumerate(scheduler.rows))
        for group, row in scheduler.rows:
            assert prompt_store[scheduler.prompts.index(group)] == group
            row.left -= 1
            row.done = row.left == 0
        for moves, store in zip(scheduler.retire(), (row_store, prompt_store), strict=True):
            store.update({target: store[source] for source, target in moves})
        assert [row_store[slot] for slot in range(len(scheduler.rows))] == scheduler.rows
    assert prefilled == list(range(len(groups)))
    assert all(row.left == 0 for group in groups for row in group)
