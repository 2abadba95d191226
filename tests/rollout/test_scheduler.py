"""The scheduler alone, against a store that holds in each slot the tokens that lead to it."""

import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, strategies as st

from burnish.rollout import scheduler as module
from burnish.rollout.scheduler import Scheduler


@dataclass(eq=False)
class Draft:
    prompt: list
    cap: int
    length: int
    ids: list = field(default_factory=list)


def slots(pages, count, page):
    return [pages[at // page] * page + at % page for at in range(count)]


def prefixes(tokens):
    return [tokens[: at + 1] for at in range(len(tokens))]


def prefill(store, fill):
    before = [store[slot] for slot in fill.context]
    whole = prefixes([each[-1] for each in before] + fill.ids)
    assert before == whole[: len(before)]
    store.update(zip(fill.slots, whole[len(whole) - len(fill.slots) :], strict=True))
    return len(fill.ids)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.lists(st.integers(1, 20), min_size=1, max_size=4)), min_size=1),
    st.fixed_dictionaries(
        {
            "PAGE_TOKENS": st.sampled_from([1, 2, 4]),
            "MAX_ROWS": st.integers(1, 9),
            "HEADROOM": st.integers(0, 3),
            "LEAST_EXPECTED": st.just(0),
        }
    ),
    st.integers(0, 7),
    st.integers(0, 90),
    st.booleans(),
)
def test_every_row_runs_to_its_end_and_finds_its_tokens(shapes, constants, shared, budget, pausing):
    groups = [
        [Draft([0] * shared + [number] * own + [-1], 20, length) for length in lengths]
        for number, (own, lengths) in enumerate(shapes)
    ]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(module, name, value)
        scheduler, page, chance = Scheduler(groups, budget, pausing), module.PAGE_TOKENS, random.Random(0)
        store, paused = {}, []
        prefill(store, scheduler.trunk())
        while not scheduler.finished:
            for row in [row for row in paused if chance.random() < 0.3]:
                paused.remove(row)
                row.draft.ids += [-2] * chance.randrange(row.draft.length - len(row.draft.ids))
                (scheduler.finish if chance.random() < 0.2 else scheduler.resume)(row)
            if not scheduler.can_run:
                continue
            for fills in scheduler.schedule():
                for fill in fills:
                    prefill(store, fill)
            rows = list(scheduler.running)
            assert 0 < len(rows) <= module.MAX_ROWS
            for row in rows:
                tokens, prompt = row.draft.prompt + row.draft.ids, len(row.draft.prompt) - 1
                own = slots(row.table[-(-prompt // page) :], len(row.draft.ids) + 1, page)
                store[own[-1]] = tokens
                assert [store[slot] for slot in slots(row.table, prompt, page) + own] == prefixes(tokens)
                assert len(row.table) == -(-prompt // page) + -(-len(own) // page) <= scheduler.widest_table
            if not pausing:
                # One prompt may be kept for rows of its group that have yet to start.
                prompts = {row.prompt.number: len(row.prompt.ids) for row in rows}
                live = sum(prompts.values()) + sum(len(row.draft.ids) + 1 for row in rows) + shared + 9
                assert scheduler.held_pages * page <= live + page * (len(rows) + len(prompts) + 2)
            for row in rows:
                row.draft.ids.append(row.age)
                if len(row.draft.ids) == row.draft.length:
                    scheduler.finish(row)
                elif pausing and chance.random() < 0.2:
                    scheduler.pause(row)
                    paused.append(row)
    assert pausing or all(len(draft.ids) == draft.length for group in groups for draft in group)
    assert scheduler.held_pages == -(-len(scheduler.trunk().ids) // page)
    assert max(store) < scheduler.usage.most_pages * page
    assert scheduler.usage.pages * page <= max(budget, shared + 9 + 20 + 3 * page)


def run(lengths, cap, budget_tokens):
    """Groups of 8 on prompts of 100 tokens. Returns the usage and the number of steps."""
    drafts = [Draft([row // 8] * 100, cap, length) for row, length in enumerate(lengths)]
    scheduler = Scheduler([drafts[at : at + 8] for at in range(0, len(drafts), 8)], budget_tokens, False)
    steps = 0
    while not scheduler.finished:
        scheduler.schedule()
        steps += 1
        for row in list(scheduler.running):
            row.draft.ids.append(0)
            if len(row.draft.ids) == row.draft.length:
                scheduler.finish(row)
    return scheduler.usage, steps


def test_rows_that_outgrow_the_cache_do_not_thrash():
    chance = random.Random(0)
    lengths = [min(4096, int(chance.lognormvariate(7.6, 0.5))) for _ in range(128)]
    usage, steps = run(lengths, 4096, 12 * 4096)
    assert usage.most_pages == usage.pages
    assert 0 < usage.recomputed_tokens < 0.5 * sum(lengths)
    assert sum(lengths) / steps > 1.5 * 12


@pytest.mark.parametrize("cap", [8, 100, 512])
def test_rows_with_a_short_cap_never_give_way(cap):
    usage, _ = run([cap] * 64, cap, 20 * cap + 400)
    assert usage.recomputed_tokens == 0 and 10 <= usage.most_rows < 64


def test_no_more_is_allocated_than_could_be_held():
    usage, _ = run([1] * 512, 256, 10**9)
    assert (usage.most_rows, usage.pages) == (256, 256 * 4 + 64 * 2)
