"""Splits groups into micro-batches under a token budget, and lays each out with its prefixes shared."""

import bisect

from burnish.data.chat.targets import shared_length
from burnish.groups import Group, completions_of
from burnish.model.tree import Tree


def lay_out(groups: list[Group], whole: bool = False) -> tuple[Tree, list[int], list[int]]:
    """A tree of the groups, the place whose output predicts each trainable token, and each branch's last.

    Texts share all the tokens with which they start alike, whatever their groups. A completion's last token
    predicts nothing, and is there only if the completions are to be `whole`.
    """
    pairs = [(group.prompt, completion) for group in groups for completion in group.completions]
    texts = [[*prompt, *completion.ids[: None if whole else -1]] for prompt, completion in pairs]
    tree, paths = Tree(), {}
    last, path = list[int](), tree.root
    # In sorted order, each text shares most with the one before.
    for index, text in sorted(enumerate(texts), key=lambda each: each[1]):
        shared, last = shared_length(last, text), text
        path = paths[index] = tree.grow(path[:shared], text[shared:])
    places = [
        paths[index][len(prompt) - 1 + place]
        for index, (prompt, completion) in enumerate(pairs)
        for place in completion.scored
    ]
    return tree, places, [paths[index][-1] for index in range(len(texts))]


def micro_batches(groups: list[Group], budget: int, *, whole_groups: bool, padded: bool) -> list[list[Group]]:
    """Fill micro-batches in order. What cannot be split and is over the budget goes alone."""
    pieces = []
    for group in (each for each in groups if each.completions):
        # Every piece computes the prompt again, so a long one gets as many tokens of branches. Activation
        # checkpointing then keeps the memory to the budget.
        limit = budget if padded else max(budget, 2 * len(group.prompt))
        singles = [group.keeping([each]) for each in group.completions]
        parts = [singles] if whole_groups else _filled(singles, limit, padded)
        pieces += [group.keeping(completions_of(part)) for part in parts]
    return _filled(pieces, budget, padded)


def _filled(groups: list[Group], limit: int, padded: bool) -> list[list[Group]]:
    parts: list[list[Group]] = []
    load = _Load(padded)
    for group in groups:
        if not parts or load.add(group) > limit:
            parts.append([])
            (load := _Load(padded)).add(group)
        parts[-1].append(group)
    return parts


class _Load:
    """Counts the tokens of a pass as groups join it."""

    def __init__(self, padded: bool) -> None:
        self._padded, self._longest, self._in_tree = padded, 0, 0
        self._sorted_texts: list[list[int]] = []

    def add(self, group: Group) -> int:
        """Returns how many there are now."""
        texts = self._sorted_texts
        for completion in group.completions:
            text = [*group.prompt, *completion.ids[:-1]]
            place = bisect.bisect(texts, text)
            neighbours = texts[max(place - 1, 0) : place + 1]
            self._in_tree += len(text) - max((shared_length(text, each) for each in neighbours), default=0)
            self._longest = max(self._longest, len(group.prompt) + len(completion.ids))
            texts.insert(place, text)
        return self._longest * len(texts) if self._padded else self._in_tree
