"""Splits groups into micro-batches under a token budget, and lays each out with its prefixes shared."""

import functools
import itertools
from collections.abc import Iterator

from burnish.data.chat.targets import shared_length
from burnish.groups import Group
from burnish.model.tree import Path, Tree


def lay_out(groups: list[Group], whole: bool = False) -> tuple[Tree, list[int], list[int]]:
    """A tree of the groups, the place whose output predicts each trainable token, and each branch's last.

    A completion's last token predicts nothing, and is there only if the completions are to be `whole`.
    """
    tree, places, ends, end = Tree(), [], [], None if whole else -1
    shared = shared_length(*(group.prompt[:-1] for group in groups))
    trunk = tree.grow(tree.root, groups[0].prompt[:shared])
    for group in groups:
        prompt = tree.grow(trunk, group.prompt[shared:-1])
        # A branch starts with the prompt's last token, so that its places and targets match one to one.
        branches = [[group.prompt[-1], *completion.ids[:end]] for completion in group.completions]
        for completion, path in zip(group.completions, _grow_branches(tree, prompt, branches), strict=True):
            places += [path[len(prompt) + place] for place in completion.scored]
            ends.append(path[-1])
    return tree, places, ends


def _grow_branches(tree: Tree, prompt: Path, branches: list[list[int]]) -> list[Path]:
    """Branches that start alike share those tokens too. In sorted order, each shares most with the last."""
    path, paths = prompt, {}
    for last, branch in itertools.pairwise([[], *sorted(branches)]):
        shared = shared_length(last, branch)
        path = paths[tuple(branch)] = tree.grow(path[: len(prompt) + shared], branch[shared:])
    return [paths[tuple(branch)] for branch in branches]


def _branch_tokens(group: Group) -> int:
    """Those that the group's branches take in a tree."""
    branches = sorted([group.prompt[-1], *completion.ids[:-1]] for completion in group.completions)
    return sum(len(each) - shared_length(last, each) for last, each in itertools.pairwise([[], *branches]))


def micro_batches(groups: list[Group], budget: int, *, whole_groups: bool, padded: bool) -> list[list[Group]]:
    """Fill micro-batches in order. What cannot be split and is over the budget goes alone."""
    if not groups:
        return []
    shared = shared_length(*(group.prompt[:-1] for group in groups))

    branch_tokens = functools.cache(_branch_tokens)

    def cost(batch: list[Group]) -> int:
        if padded:
            lengths = [len(group.prompt) + len(each.ids) for group in batch for each in group.completions]
            return max(lengths) * len(lengths)
        return shared + sum(len(group.prompt) - 1 - shared + branch_tokens(group) for group in batch)

    def pieces(group: Group) -> Iterator[Group]:
        # Every piece computes the prompt again, so a long one gets as many tokens of branches. Activation
        # checkpointing then keeps the memory to the budget.
        piece, limit = group.keeping([]), budget if padded else max(budget, 2 * len(group.prompt))
        for completion in group.completions:
            longer = group.keeping([*piece.completions, completion])
            if piece.completions and not whole_groups and cost([longer]) > limit:
                yield piece
                longer = group.keeping([completion])
            piece = longer
        if piece.completions:
            yield piece

    batches: list[list[Group]] = []
    for piece in (piece for group in groups for piece in pieces(group)):
        if batches and cost([*batches[-1], piece]) <= budget:
            batches[-1].append(piece)
        else:
            batches.append([piece])
    return batches
