from itertools import pairwise

from hypothesis import given, strategies as st

from burnish.data.chat.targets import shared_length
from burnish.groups import Completion, Group, completions_of
from burnish.model.packing import lay_out, micro_batches

ids = st.lists(st.integers(0, 2), min_size=1, max_size=7)
groups = st.lists(
    st.builds(Group, ids, st.lists(st.builds(Completion, ids), min_size=1, max_size=4)), min_size=1
)


@given(groups, st.integers(14, 60), st.booleans())
def test_micro_batches_keep_every_completion_and_the_budget(groups, budget, whole_groups):
    batches = micro_batches(groups, budget, whole_groups=whole_groups, padded=False)
    assert [each for batch in batches for each in completions_of(batch)] == completions_of(groups)
    if whole_groups:
        assert sum(map(len, batches)) == len(groups)
    for batch in batches:
        unsplittable = len(batch) == 1 if whole_groups else len(completions_of(batch)) == 1
        assert unsplittable or len(lay_out(batch)[0].ids) <= budget


def test_the_system_prompt_is_laid_out_once_a_batch_and_each_prompt_once_a_group():
    system = [1, 2, 3, 4]
    tree, places, _ = lay_out(
        [
            Group([*system, 5, 6], [Completion([10, 11]), Completion([12])]),
            Group([*system, 7, 8], [Completion([13, 14])]),
        ]
    )
    assert tree.ids == [*system, 5, 6, 10, 7, 8, 13]
    assert tree.positions == [0, 1, 2, 3, 4, 5, 6, 4, 5, 6]
    assert places == [5, 6, 5, 8, 9]


@given(st.sampled_from([0, 1, 127, 128, 129, 256, 300]), st.sampled_from([[], [1], [1] * 200]))
def test_the_shared_length_of_long_texts(length, rest):
    start = list(range(length))
    assert shared_length(start + [2] * 150, start + rest, [*start, 3]) == length
    assert shared_length(start + rest, start + rest) == length + len(rest)


@given(groups, st.booleans())
def test_each_distinct_prefix_is_laid_out_once_whatever_its_group(groups, whole):
    texts = [g.prompt + each.ids[: None if whole else -1] for g in groups for each in g.completions]
    tree, _, ends = lay_out(groups, whole)
    assert len(tree.ids) == len({tuple(text[: end + 1]) for text in texts for end in range(len(text))})
    assert [(tree.ids[end], tree.positions[end] + 1) for end in ends] == [(t[-1], len(t)) for t in texts]


@given(groups, st.integers(14, 60))
def test_a_micro_batch_ends_only_where_the_next_group_would_not_fit(groups, budget):
    for batch, following in pairwise(micro_batches(groups, budget, whole_groups=True, padded=False)):
        assert len(lay_out([*batch, following[0]])[0].ids) > budget


@given(groups)
def test_each_place_sees_exactly_the_text_before_its_token(groups):
    tree, places, _ = lay_out(groups)
    seen = [
        [tree.ids[key] for key, visible in zip(sorted(block.keys), row, strict=True) if visible]
        for block in tree.blocks
        for row in block.visible(None).tolist()
    ]
    texts = [g.prompt + each.ids[:end] for g in groups for each in g.completions for end in each.scored]
    assert [seen[place] for place in places] == texts
    assert [tree.positions[place] + 1 for place in places] == list(map(len, texts))
