"""Layers that carry a state from token to token: linear attention, state spaces and convolutions.

On the fast path such a layer is handed one row of packed tokens. The pass's plan cuts that into sequences,
and runs the layer's own code on each from the state that precedes it.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from burnish.model.family import blocks_of, mixers_of
from burnish.model.kernel import Projecting, delta_rule

State = tuple[Tensor, ...]
"""The convolution's last inputs, then the recurrent state if the layer has one. Each has a row a sequence."""
Mixer = Callable[[Tensor, State], tuple[Tensor, State]]
"""From [sequences, tokens, features] and the state before them, which it may overwrite, to both after."""

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_plan: ContextVar[Any] = ContextVar("plan", default=None)


def follow_plans(body: nn.Module) -> bool:
    """Has the model's mixers ask the plan of a packed pass. Returns whether there are any."""
    hybrid: dict[Any, list[Any]] = {
        block: mixers for block in blocks_of(body) if (mixers := mixers_of(block))
    }
    for block, mixers in hybrid.items():
        if type(block).__module__ != __name__:
            block.__class__ = _block_class(block.__class__)
            for mixer in mixers:
                mixer.__class__ = _mixer_class(mixer.__class__)
    return bool(hybrid)


def joined(rows: Sequence[tuple[State, int]]) -> State:
    """A copy of one row of each state."""
    parts = zip(*([part[row : row + 1] for part in state] for state, row in rows), strict=True)
    return tuple(map(torch.cat, parts))


class _Carried(LinearAttentionLayer):
    """transformers' own writes each state over the last, which no gradient can pass."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.conv_states[0], self.recurrent_states[0] = (*state, None, None)[:2]
        self.has_previous_state[0] = bool(state)

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        size, before = conv_kernel_size or conv_states.shape[-1], self.conv_states[state_idx]
        if before is None:
            before = conv_states.new_zeros(*conv_states.shape[:-1], size)
        whole = torch.cat([before, conv_states], -1)
        self.conv_states[state_idx] = whole[..., -size:]
        return whole

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    @property
    def state(self) -> State:
        return tuple(each for each in (self.conv_states[0], self.recurrent_states[0]) if each is not None)


@functools.cache
def _block_class(stock: Any) -> type:
    """Not every block passes its arguments on, and one that is computed again has no others."""

    def forward(self: Any, *given: Any, **options: Any) -> Any:
        token = _plan.set(options.get("plan"))
        try:
            return stock.forward(self, *given, **options)
        finally:
            _plan.reset(token)

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": __name__})


@functools.cache
def _mixer_class(stock: Any) -> type:
    names = [name for name in inspect.signature(stock.forward).parameters if name in _CACHE_NAMES]
    delta_rule.stand_in(stock, may_overwrite=lambda: _plan.get() is not None)

    def forward(self: Any, *given: Any, **options: Any) -> Any:
        if (plan := _plan.get()) is None:
            return stock.forward(self, *given, **options)

        def mixer(x: Tensor, state: State) -> tuple[Tensor, State]:
            carried = _Carried(state)
            cache = Cache(layers=[carried] * (self.layer_idx + 1))
            return stock.forward(self, x, **{names[0]: cache}), carried.state

        # A replay finds products by their place in the packed row, and these are laid out otherwise.
        with Projecting(None):
            return plan.mix(self.layer_idx, mixer, (given[0] if given else options["hidden_states"])[0])[None]

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": __name__})
