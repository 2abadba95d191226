"""Lays sequences that share prefixes out as one row of tokens, and attends over them with no padding."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from burnish.model import varlen
from burnish.model.attention import Scoring, additive_mask
from burnish.model.kernel import attend_tree, spans_of, takes_tree
from burnish.model.mixers import Mixer
from burnish.model.segments import Segments

# Short siblings share one attention call, where a masked-out score costs less than another call.
MERGED_QUERIES = 128
# A long run is cut into blocks, so that most of its masked-out upper triangle is never computed.
BLOCKS_A_RUN = 4
MAX_QUERIES = 1024
# On MPS, torch 2.11 attends wrongly over permuted tensors and says nothing (pytorch#181133).
SOUND_ON_VIEWS = {"cpu", "cuda"}

Path = Sequence[int]
"""The places of a sequence's tokens in the tree, from its first token on."""


@dataclass
class Block:
    """Consecutive tokens that one attention call serves, as runs whose paths are much the same."""

    runs: list[tuple[Path, int]] = field(default_factory=list)
    """Each run's whole path, and how many of its last places are the run's own."""
    keys: set[int] = field(default_factory=set)
    size: int = 0

    def admits(self, context: Path, length: int) -> bool:
        return max(self.size + length, len(self.keys.symmetric_difference(context))) <= MERGED_QUERIES

    def add(self, path: Path, length: int) -> None:
        self.runs.append((path, length))
        self.keys.update(path)
        self.size += length

    def visible(self, window: int | None) -> Tensor:
        """[queries, keys], with the keys in order of place."""
        keys, rows = torch.tensor(sorted(self.keys), device="cpu"), []
        for path, length in self.runs:
            on_path = torch.isin(keys, torch.tensor(path, device="cpu"))
            positions = torch.arange(len(path) - length, len(path), device="cpu")
            distance = positions[:, None] - (on_path.cumsum(0) - 1)
            rows.append(on_path & (distance >= 0) & (distance < (window or len(path))))
        return torch.cat(rows)


class Tree:
    """The tokens of one forward pass. The first `cached` places are keys that an earlier pass computed."""

    def __init__(self, cached: int = 0) -> None:
        self.cached = cached
        self.root: Path = range(cached)
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.blocks: list[Block] = []

    def grow(self, path: Path, ids: Sequence[int]) -> Path:
        """Continue `path` with `ids`, and return the longer path."""
        length = min(MAX_QUERIES, max(MERGED_QUERIES, math.ceil(len(ids) / BLOCKS_A_RUN)))
        for offset in range(0, len(ids), length):
            run, start = ids[offset : offset + length], self.cached + len(self.ids)
            if not (self.blocks and self.blocks[-1].admits(path, len(run))):
                self.blocks.append(Block())
            self.ids += run
            self.positions += range(len(path), len(path) + len(run))
            path = [*path, *range(start, start + len(run))]
            self.blocks[-1].add(path, len(run))
        return path

    def runs(self) -> list[varlen.Run]:
        """The blocks' runs, each joined to the one that it continues."""
        joined: list[varlen.Run] = []
        for path, own in (run for block in self.blocks for run in block.runs):
            goes_on = joined and len(path) > own and path[-own - 1] == joined[-1][0][-1]
            joined.append((list(path), own + joined.pop()[1] if goes_on else own))
        return joined

    def parents(self) -> list[int]:
        """The place before each place, cached ones included, or -1 where a sequence starts."""
        parents = [-1] * (self.cached + len(self.ids))
        for path, _ in self.runs():
            for parent, place in itertools.pairwise(path):
                parents[place] = parent
        return parents

    def repeats(self, ends: list[int]) -> list[int]:
        """For each place, how many of the sequences that end at these places pass through it."""
        repeats = [0] * (self.cached + len(self.ids))
        for place in ends:
            repeats[place] += 1
        for place, parent in reversed(list(enumerate(self.parents()))):
            if parent >= 0:
                repeats[parent] += repeats[place]
        return repeats


class TreePlan:
    """Each token attends to the path that leads to it. Differentiable throughout."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree, self._device = tree, device

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.is_plain and takes_tree(query, key, value):
            return attend_tree(query, key, value, self._spans, scoring.scale, scoring.window)
        if varlen.takes(query, key, value, scoring) and self._sequences:
            return self._sequences.attend(query, key, value, scoring)
        return self._masked.attend(query, key, value, scoring)

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        return self._segments.mix(mixer, x)

    @cached_property
    def _segments(self) -> Segments:
        return Segments(self._tree.parents(), self._device)

    @cached_property
    def _spans(self) -> Tensor:
        return spans_of(self._tree.parents())

    @cached_property
    def _sequences(self) -> varlen.Sequences | None:
        runs = self._tree.runs()
        fits = sum(len(path) for path, _ in runs) <= varlen.MOST_KEYS
        return varlen.Sequences(runs, self._device) if fits else None

    @cached_property
    def _masked(self) -> "_Masked":
        return _Masked(self._tree, self._device)


class _Masked:
    """One masked call a block."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._blocks = tree.blocks
        self._device = device
        self._query_counts = [block.size for block in tree.blocks]
        keys = [sorted(block.keys) for block in tree.blocks]
        self._key_counts = [len(places) for places in keys]
        self._key_places = torch.tensor([place for places in keys for place in places], device=device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.window not in self._masks:
            visible = (block.visible(scoring.window).to(self._device) for block in self._blocks)
            self._masks[scoring.window] = [additive_mask(each) for each in visible]
        # One gather and a split: slicing block by block would make a whole-size gradient for each slice.
        blocks = zip(
            query.split(self._query_counts),
            key.index_select(0, self._key_places).split(self._key_counts),
            value.index_select(0, self._key_places).split(self._key_counts),
            self._masks[scoring.window],
            strict=True,
        )
        return torch.cat([_attend_block(*block, scoring) for block in blocks])


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    # [key heads, repeats, tokens, head size]: every backend takes grouped queries as a broadcast.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (part.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for part in (key, value))
    if query.device.type not in SOUND_ON_VIEWS:
        query, key, value = (part.contiguous() for part in (query, key, value))
    if scoring.is_plain:
        mixed = scaled_dot_product_attention(query, key, value, mask.to(query.dtype), scale=scoring.scale)
    else:
        products = query @ key.mT
        mixed = scoring.weights(products.flatten(0, 1), mask).view_as(products) @ value
    return mixed.permute(2, 0, 1, 3).flatten(1, 2)
