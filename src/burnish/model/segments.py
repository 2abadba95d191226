"""Cuts a tree of tokens into sequences for the layers that carry a state, so that prefixes run once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.model.mixers import Mixer, State, joined

# A call of its own costs more than running a shorter prefix again for each branch.
SHORTEST_SHARED = 16
# Sequences that nothing continues share a call, filled up at their ends by at most this share.
MOST_FILLING = 1 / 8


@dataclass(eq=False)
class Segment:
    places: list[int]
    before: "Segment | None"
    depth: int
    is_continued: bool = False


class Segments:
    """Differentiable throughout: a prefix gets the gradients of all that continue it through its state."""

    def __init__(self, parents: list[int], device: torch.device) -> None:
        self._calls = list(_calls(list(_segments(parents))))
        # A lone token would go to a layer's code for decoding, whose kernels have no gradient.
        self._shapes = [(len(call), max(len(call[0].places), 2)) for call in self._calls]
        inputs = [
            place
            for call, (_, length) in zip(self._calls, self._shapes, strict=True)
            for each in call
            for place in each.places + [-1] * (length - len(each.places))
        ]
        outputs = {place: index for index, place in enumerate(inputs)}
        indices = [max(place, 0) for place in inputs] + [outputs[place] for place in range(len(parents))]
        self._inputs, self._outputs = torch.tensor(indices, device=device).split([len(inputs), len(parents)])

    def mix(self, mixer: Mixer, x: Tensor) -> Tensor:
        parts = x.index_select(0, self._inputs).split([rows * length for rows, length in self._shapes])
        after: dict[Segment, tuple[State, int]] = {}
        results = []
        for call, shape, part in zip(self._calls, self._shapes, parts, strict=True):
            before = joined([after[each.before] for each in call if each.before])
            result, state = mixer(part.unflatten(0, shape), before)
            after |= {each: (state, row) for row, each in enumerate(call) if each.is_continued}
            results.append(result.flatten(0, 1))
        return torch.cat(results).index_select(0, self._outputs)


def _segments(parents: list[int]) -> Iterator[Segment]:
    children = defaultdict[int, list[int]](list)
    for place, parent in enumerate(parents):
        children[parent].append(place)
    growing = [Segment([place], None, 0) for place in children[-1]]
    while growing:
        segment = growing.pop()
        while len(branches := children[segment.places[-1]]) == 1:
            segment.places += branches
        if branches and len(segment.places) < SHORTEST_SHARED:
            growing += [Segment([*segment.places, each], segment.before, segment.depth) for each in branches]
        else:
            segment.is_continued = bool(branches)
            growing += [Segment([each], segment, segment.depth + 1) for each in branches]
            yield segment


def _calls(segments: list[Segment]) -> Iterator[list[Segment]]:
    """Each has its longest first. Filling would reach the state, so one that is continued is never filled."""
    call: list[Segment] = []
    for each in sorted(segments, key=lambda each: (each.depth, -len(each.places))):
        if call:
            longest = len(call[0].places)
            filling = sum(longest - len(other.places) for other in (*call, each))
            may_fill = len(each.places) == longest or not each.is_continued
            if each.depth != call[0].depth or not may_fill or filling > MOST_FILLING * longest * len(call):
                yield call
                call = []
        call.append(each)
    yield call
