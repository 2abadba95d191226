"""Continuous batching on the trainer's own weights, within a memory budget."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch

from burnish.groups import Completion
from burnish.model import quantised
from burnish.model.family import declared_end_ids, text_body
from burnish.model.language_model import LanguageModel
from burnish.rollout.draft import Draft, Ending, Request, Sampling
from burnish.rollout.keeping import Keeper
from burnish.rollout.padded import PaddedRollout
from burnish.rollout.replaying import Trust
from burnish.rollout.rollout import Rollout
from burnish.rollout.scheduler import LEAST_EXPECTED, MAX_ROWS, Scheduler, Usage
from burnish.rollout.seating import TABLE, Seating
from burnish.rollout.states import States
from burnish.rollout.stepper import Stepper
from burnish.rollout.store import SizePlan, Store

# Where there is memory for a replay, a store of up to this size stays between training's rollouts too, with
# the tapes that are bound to it. Those that need more take so many steps that recording costs them little.
LASTING_BYTES = 2**28

Stepwise = Rollout | PaddedRollout


class Engine:
    def __init__(
        self,
        model: LanguageModel,
        *,
        end_ids: frozenset[int],
        decode: Callable[[list[int]], str],
        context: int,
        cache_bytes: int,
        token_budget: int,
    ) -> None:
        self.model = model
        self._backbone = model.backbone
        self._end_ids = end_ids.union(declared_end_ids(model.module))
        self._decode = decode
        self.context = context
        self._cache_bytes = cache_bytes
        self._token_budget = token_budget
        self._is_quantised = bool(quantised.layers_of(model.module))
        self._trust = Trust()
        self._lasting: Stepper | None = None
        self.usage: Usage | None = None
        """Of the latest rollout. The padded path has none."""
        self._state_bytes = 0

    @property
    def held_tokens(self) -> int:
        """Those that the latest rollout's pages have room for, and as many as its states weigh."""
        if not self.usage:
            return 0
        return self.usage.pages * self.usage.page_tokens + self._state_bytes // self._token_bytes

    @property
    def held_bytes(self) -> int:
        return self.held_tokens * self._token_bytes if self.usage else 0

    def generate(
        self, requests: list[Request], sampling: Sampling, *, to_train: bool = False
    ) -> list[list[Completion]]:
        """Each request's completions. They do not depend on the other requests or on the budgets.

        If they are `to_train`, the model's `replay` keeps what it can of their computation. Between such
        calls the weights may change only in place.
        """
        if not requests:
            return []
        with self.rollout(requests, sampling, to_train=to_train) as rollout:
            while not rollout.finished:
                rollout.step()
        return [[draft.completion(sampling.temperature) for draft in group] for group in rollout.drafts]

    @contextlib.contextmanager
    def rollout(
        self, requests: list[Request], sampling: Sampling, *, pausing: bool = False, to_train: bool = False
    ) -> Iterator[Stepwise]:
        """`generate`, for the caller to step through. Meanwhile gradients are off, and no weight may change.

        With `pausing`, a draft that reaches an end token or a stop string waits to be resumed or finished.
        """
        with self._sampling():
            if not self._packs(requests, sampling):
                yield PaddedRollout(self.model, self._drafts(requests, sampling), sampling, pausing)
                return
            seats, self._state_bytes = self._room_for_states(requests, sampling)
            rollout = Rollout(
                self.model,
                self._drafts(requests, sampling),
                sampling,
                partial(self._stepper_for, to_train=to_train),
                States(self._plan.empty_states) if self._plan.empty_states else None,
                cache_tokens=(self._cache_bytes - self._state_bytes) // self._token_bytes,
                seats=seats,
                token_budget=self._token_budget,
                pausing=pausing,
            )
            self.usage = rollout.usage
            with contextlib.closing(rollout):
                yield rollout

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        head, rounded = self.model.head, self.model.rounded
        parts = filter(None, (text_body(self.model.module), head.projection))
        layers = (layer for part in parts for layer in part.modules())
        with torch.no_grad(), self._backbone.autocast(), head.cast_once(), rounded.in_use(layers):
            yield

    def _room_for_states(self, requests: list[Request], sampling: Sampling) -> tuple[int, int]:
        """How many rows may run at once, and the bytes of the budget that their states and prompts' take."""
        if not self._plan.state_bytes:
            return MAX_ROWS, 0
        rows = sum(each.samples for each in requests)
        state = self._plan.state_bytes * (rows + len(requests)) // rows
        keys = self._token_bytes * min(sampling.max_new_tokens, LEAST_EXPECTED)
        seats = min(max(self._cache_bytes // (state + keys), 1), rows, MAX_ROWS)
        return seats, seats * state

    def _packs(self, requests: list[Request], sampling: Sampling) -> bool:
        return self._backbone.packs(max(len(each.prompt) + self._cap(each, sampling) for each in requests))

    def _cap(self, request: Request, sampling: Sampling) -> int:
        return min(sampling.max_new_tokens, self.context - len(request.prompt))

    def _drafts(self, requests: list[Request], sampling: Sampling) -> list[list[Draft]]:
        ending = Ending(self._end_ids, sampling.stop, self._decode)
        return [
            [Draft(each, sample, self._cap(each, sampling), ending) for sample in range(each.samples)]
            for each in requests
        ]

    def _stepper_for(self, scheduler: Scheduler[Draft], to_train: bool) -> Stepper:
        pages, page, table = scheduler.usage.pages, scheduler.usage.page_tokens, scheduler.widest_table
        replay, is_in_c = self.model.replay if to_train else None, self._plan.attends_in_c
        # Unpacking a weight takes far longer than the Python that a tape would spare.
        is_in_c &= not self._is_quantised
        lasts = bool(replay) and is_in_c and pages * page * self._token_bytes <= LASTING_BYTES
        if lasts and (last := self._lasting):
            is_alike = last.store.page_tokens == page and last.keeper.replay is replay
            if is_alike and last.store.pages >= pages and last.seating.seats.shape[1] >= TABLE + table:
                return last
        if lasts:  # With room for longer prompts, and with more once steps are seen to grow.
            most = LASTING_BYTES // (page * self._token_bytes)
            pages, table = min(2 * pages if self._lasting else pages + pages // 4, most), 2 * table
        parts = Store(pages, page), Seating(table), Keeper(replay), self._trust
        stepper = Stepper(self._backbone, *parts, attends_in_c=is_in_c, lasts=lasts)
        if to_train:
            self._lasting = stepper if lasts else None
        return stepper

    @property
    def _token_bytes(self) -> int:
        return max(self._plan.bytes, 1)

    @cached_property
    def _plan(self) -> SizePlan:
        plan = SizePlan()
        self._backbone.run(self._backbone.inputs([0], [0]), plan)
        return plan
