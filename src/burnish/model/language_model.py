"""A causal language model as training sees it: groups in, log-probabilities out."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from burnish.groups import Batch
from burnish.model.backbone import Backbone, agree
from burnish.model.chunked import Reduction, logps_of
from burnish.model.family import below_the_head, text_body
from burnish.model.head import Head, restricted
from burnish.model.kernel import accelerate, int16, token_logps
from burnish.model.replay import Replay
from burnish.model.vocabulary import has_adapter

Context = Callable[[], contextlib.AbstractContextManager[None]]


class LanguageModel:
    """Wraps a transformers causal LM. It stays in evaluation mode, so dropout is never on."""

    def __init__(self, module: Any, compute_dtype: torch.dtype = torch.float32) -> None:
        self.module = module.eval()
        accelerate(module)
        self.backbone = Backbone(below_the_head(module), compute_dtype)
        projection = module.get_output_embeddings()
        is_linear = isinstance(projection, nn.Linear) or has_adapter(projection)
        self.head = Head(projection if is_linear else None, self.backbone.config)
        self._context: Context = contextlib.nullcontext
        self.replay: Replay | None = None
        """What the sampler has computed with the weights as they are."""
        self.rounded = int16.RoundedWeights()
        """The sampler's."""
        if self._head_is_separable():
            self.backbone.admit()
        else:
            self.backbone, self.head = Backbone(module, compute_dtype), Head(None)
            self.backbone.say_padded("its head is more than a linear layer")

    @property
    def state_size(self) -> int:
        return self.backbone.config.vocab_size if self.head.projection is None else self.head.state_size

    def within(self, context: Context) -> Self:
        """A view that scores inside `context`, such as one that turns the adapter off."""
        view = copy.copy(self)
        view._context, view.replay = context, None
        return view

    def keep_products(self, budget_bytes: float, in_int16: bool = False) -> None:
        """From now on, so much memory may hold what sampling computes. Forget it before a weight changes."""
        body, self.rounded = text_body(self.module), int16.RoundedWeights()
        self.replay = Replay(body, self.head.projection, budget_bytes, in_int16) if budget_bytes else None

    def share_vocabulary(self, other: "LanguageModel") -> None:
        """Have both models leave out the padding that only one of their vocabularies has."""
        self.head.width = other.head.width = min(each.backbone.config.vocab_size for each in (self, other))

    def logps(self, batch: Batch, temperature: float | None = None, states: Tensor | None = None) -> Tensor:
        """The log-probability of each trainable token, under the distribution that it was sampled from."""
        support, temperature = batch.support, temperature or batch.temperature
        firsts = [place for place, original in enumerate(batch.originals) if place == original]
        targets = batch.targets

        def within_support(logits: Tensor, tokens: slice) -> Tensor:
            return token_logps(restricted(logits, support and support[tokens]), targets[tokens], temperature)

        if support or len(firsts) == len(targets):
            return self.reduce(batch, within_support if support else logps_of(targets, temperature), states)
        # Completions that start alike go through the head once, and autograd sums their gradients.
        of_targets = logps_of(targets.index_select(0, batch.tensor(firsts)), temperature)
        places = {first: place for place, first in enumerate(firsts)}
        copies = batch.tensor([places[each] for each in batch.originals])
        return self._reduce(batch, of_targets, states, firsts).index_select(0, copies)

    def logps_and_entropies(self, batch: Batch, states: Tensor | None = None) -> tuple[Tensor, ...]:
        """`logps`, and the entropy over the whole vocabulary at each token."""
        support, temperature = batch.support, batch.temperature

        def both(logits: Tensor, tokens: slice) -> Tensor:
            logp = token_logps(
                restricted(logits, support and support[tokens]), batch.targets[tokens], temperature
            )
            logps = (logits / temperature).log_softmax(-1)
            return torch.stack([logp, -(logps.exp() * logps.nan_to_num(neginf=0)).sum(-1)], 1)

        return self.reduce(batch, both, states).unbind(1)

    def reduce(self, batch: Batch, reduction: Reduction, states: Tensor | None = None) -> Tensor:
        """`reduction` of the logits before each trainable token. Pass `states` if they are at hand."""
        return self._reduce(batch, reduction, states, None)

    def states(self, batch: Batch) -> Tensor:
        """The state that predicts each trainable token."""
        if self.replay:
            self.replay.find(batch)
        with self._context():
            return self._states(batch, self.replay)

    def _states(self, batch: Batch, replay: Replay | None) -> Tensor:
        """The sampler's rounded weights give the same bits sooner. The head rounds its own, so that the check
        of the sampler still meets one weight that the two do not share."""
        with self.rounded.again() if replay and replay.is_current else contextlib.nullcontext():
            return self.backbone.states(batch, replay)

    def _reduce(
        self, batch: Batch, reduction: Reduction, states: Tensor | None, only: list[int] | None
    ) -> Tensor:
        # States that the caller gives need not be those that the sampler had.
        replay, recall = self.replay if states is None else None, None
        if replay:
            slots = replay.find(batch)[slice(None) if only is None else only]

            def recall(tokens: slice, *inputs: Any) -> Tensor | None:
                return replay.logits(slots[tokens], *inputs)

        with self._context():
            states = self._states(batch, replay) if states is None else states
            states = states if only is None else states.index_select(0, batch.tensor(only))
            with self.backbone.autocast():
                return self.head.reduce(states, reduction, recall)

    @torch.no_grad()
    def _head_is_separable(self) -> bool:
        if self.head.projection is None or self.backbone.body is self.module:
            return False
        self.backbone.use_attention()
        ids = torch.tensor([[5, 6, 7]], device=self.backbone.device)
        states = self.backbone.body(input_ids=ids, use_cache=False)[0][0]
        if states.shape[-1] != self.head.state_size:
            return False
        logits, expected = self.head.logits(states), self.module(input_ids=ids, use_cache=False).logits[0]
        return logits.shape == expected.shape and agree(logits, expected.to(states.dtype))
