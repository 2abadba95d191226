"""Runs a transformers model's layers: packed through the attention hook where that is exact, else padded."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.groups import Batch, Completion, Group
from burnish.model import family, stack
from burnish.model.attention import HOOK, Plan
from burnish.model.indexers import break_ties_by_place
from burnish.model.mixers import follow_plans
from burnish.model.packing import lay_out
from burnish.model.recompute import recomputing
from burnish.model.replay import Replay
from burnish.model.routing import Routing
from burnish.model.segments import SHORTEST_SHARED
from burnish.model.tree import TreePlan

log = logging.getLogger("burnish")

# Narrow enough that the self-check's short sequences run past it.
PROBE_WINDOW = 3
PROBE_IDS = 25


class Backbone:
    """Token ids in, one state a token out. `body` is a transformers model whose first output is that."""

    def __init__(self, body: Any, compute_dtype: torch.dtype) -> None:
        self.body = body
        self.config = body.config.get_text_config()
        self.device: torch.device = body.device
        self.compute_dtype = compute_dtype
        self._stock_attention = family.stock_attention(body.config)
        self._packs_up_to = 0.0
        self._is_stack = False
        self._said_padded = False
        self._routing: Routing | None = None
        self._routes_with_gradient = False
        self._layers = family.text_body(body)
        self.is_hybrid = follow_plans(self._layers)
        break_ties_by_place(body)

    @property
    def only_attends(self) -> bool:
        """Whether decoding needs nothing that the check at admission has not seen."""
        return bool(self._packs_up_to) and not self.is_hybrid

    def probe(self) -> list[Group]:
        """A hybrid's prompts are long enough for their state to be shared."""
        return probe_groups(SHORTEST_SHARED // 3 if self.is_hybrid else 1)

    def admit(self) -> None:
        """Open the fast path, if the config's rules and a numerical self-check both allow it."""
        obstacle = family.obstacle_to_packing(self.body) or self._self_check()
        if obstacle:
            self.say_padded(obstacle)
        else:
            self._packs_up_to = family.fixed_rope_length(self.config)

    @torch.no_grad()
    def admit_stack(self) -> None:
        """Have int16 train it as a plain stack, if it is one. Another transformers may compute otherwise."""
        if not (self._packs_up_to and stack.is_plain(self.body) and stack.is_bare(self.body)):
            return
        tree, *_ = lay_out(self.probe())
        with family.narrowed(self.body, PROBE_WINDOW):
            expected = self.run(self.inputs(tree.ids, tree.positions), TreePlan(tree, self.device))
            self._is_stack = agree(stack.states(self.body, tree, None, math.inf), expected)
        if not self._is_stack:
            log.warning("%s trains by its own code, which takes more memory.", self.config.model_type)

    def overwritten(self) -> list[Tensor]:
        """The weights whose gradients need not start from zeros."""
        return stack.matrices(self.body) if self._is_stack and stack.takes(self.body) else []

    def stop_packing(self, reason: str) -> None:
        self._packs_up_to = 0.0
        self.say_padded(reason)

    def say_padded(self, reason: str) -> None:
        if not self._said_padded:
            log.warning("%s runs on the slower padded path: %s.", self.config.model_type, reason)
        self._said_padded = True

    def packs(self, longest: int) -> bool:
        """Whether sequences of up to `longest` tokens take the fast path."""
        if longest > self._packs_up_to:
            self.say_padded(f"its rotary embedding changes past {self._packs_up_to:.0f} tokens")
        return longest <= self._packs_up_to

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.compute_dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.compute_dtype)

    def use_attention(self, name: str | None = None) -> None:
        """Switch to the named attention, or to the model's own. It holds through the backward pass."""
        name = name or self._stock_attention
        if self.body.config._attn_implementation != name:
            self.body.config._attn_implementation = name

    def inputs(self, ids: list[int], positions: list[int]) -> Tensor:
        return torch.tensor([ids, positions], device=self.device)

    @contextlib.contextmanager
    def watched(self, routing: Routing) -> Iterator[Routing]:
        """`routing` sees the next pass over a batch. If gradients are on, that is the next which has one."""
        self._routing, self._routes_with_gradient = routing, torch.is_grad_enabled()
        try:
            yield routing
        finally:
            self._routing = None

    def run(self, inputs: Tensor, plan: Plan, body: Callable[..., Any] | None = None) -> Tensor:
        """One packed forward pass: [tokens, features]."""
        self.use_attention(HOOK)
        outputs = (body or self.body)(
            input_ids=inputs[:1],
            position_ids=inputs[1:],
            use_cache=False,
            plan=plan,
            windows=family.layer_windows(self.config),
        )
        return outputs[0].squeeze(0)

    def states(self, batch: Batch, replay: Replay | None = None) -> Tensor:
        """The state that predicts each trainable token: [tokens, features]."""
        routing = self._routing if torch.is_grad_enabled() == self._routes_with_gradient else None
        if routing:
            self._routing = None
        with self.autocast():
            if self.packs(longest_sequence(batch.groups)):
                return self._packed(batch, replay, routing)
            return self.padded(batch, routing=routing)

    def _packed(self, batch: Batch, replay: Replay | None = None, routing: Routing | None = None) -> Tensor:
        whole = bool(routing and routing.reads_routers)
        tree, places, ends = lay_out(batch.groups, whole)
        budget = batch.token_budget + whole * len(ends)
        if self._is_stack and not routing and stack.takes(self.body):
            return stack.states(self.body, tree, replay, budget).index_select(0, batch.tensor(places))
        body = routing.around(self.body, batch.tensor(tree.repeats(ends))) if routing else None
        replaying = replay.body(tree) if replay else contextlib.nullcontext()
        with replaying, recomputing(self._layers, len(tree.ids), budget):
            states = self.run(self.inputs(tree.ids, tree.positions), TreePlan(tree, self.device), body)
        return states.index_select(0, torch.tensor(places, device=self.device))

    def padded(self, batch: Batch, attention: str | None = None, routing: Routing | None = None) -> Tensor:
        # Padding on the right comes after every real token, so no kind of causal layer can see it.
        self.use_attention(attention)
        pairs = [(group.prompt, completion) for group in batch.groups for completion in group.completions]
        end = None if routing and routing.reads_routers else -1
        rows = [torch.tensor([*prompt, *each.ids[:end]], device=self.device) for prompt, each in pairs]
        ids = pad_sequence(rows, batch_first=True)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        body = routing.around(self.body, mask.flatten()) if routing else self.body
        with recomputing(self._layers, ids.numel(), batch.token_budget):
            states = body(input_ids=ids, attention_mask=mask, use_cache=False)[0]
        places = [
            row * ids.shape[1] + len(prompt) - 1 + place
            for row, (prompt, completion) in enumerate(pairs)
            for place in completion.scored
        ]
        return states.flatten(0, 1).index_select(0, torch.tensor(places, device=self.device))

    @torch.no_grad()
    def _self_check(self) -> str | None:
        probe = Batch(self.probe(), self.device)
        try:
            with family.narrowed(self.body, PROBE_WINDOW):
                expected, packed = self.padded(probe, "eager"), self._packed(probe)
        except Exception as error:  # Any model may be given, and any failure means the same.
            return f"its layers do not take packed sequences ({type(error).__name__})"
        return None if agree(packed, expected) else "its layers mix packed sequences"


def probe_groups(repeats: int = 1) -> list[Group]:
    return [
        Group([5, 6, 7, 8, 9] * repeats, [Completion([10, 11, 12, 13]), Completion([14, 15, 16])]),
        Group([5, 6, 17, 18] * repeats, [Completion([19, 20]), Completion([21, 22, 23, 24])]),
    ]


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Equal up to the rounding that a deep model gathers in this precision."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    error = (actual.float() - expected.float()).norm(dim=-1)
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())


def longest_sequence(groups: list[Group]) -> int:
    return max(
        (len(group.prompt) + len(each.ids) for group in groups for each in group.completions), default=0
    )
