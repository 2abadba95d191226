"""One decoding step: a new token a row, which attends to its group's prompt and to the row's own tokens."""

from enum import Enum, auto
from functools import cached_property
from itertools import count

from torch import Tensor

from burnish.model.attention import Scoring
from burnish.model.backbone import Backbone
from burnish.model.kernel import attend_decoding, takes_decoding
from burnish.model.kernel.cuda.attention import attend_paged, takes_paged
from burnish.model.mixers import Mixer
from burnish.rollout.gathering import Gathering
from burnish.rollout.seating import ID, OWN_LENGTH, POSITION, PROMPT_LENGTH, TABLE, Seats
from burnish.rollout.states import Stepping
from burnish.rollout.store import Store


class Way(Enum):
    """How a layer attended. The kernels read nothing of a step but what was uploaded."""

    C = auto()
    TRITON = auto()
    TORCH = auto()


class Step:
    """`uploaded` is `seats` on the device."""

    def __init__(
        self, store: Store, seats: Seats, uploaded: Tensor, stepping: Stepping | None = None
    ) -> None:
        self._stepping = stepping
        self._store, self._seats, self._uploaded, self._layer = store, seats, uploaded, count()
        self._lengths, self._table = uploaded[:, PROMPT_LENGTH : OWN_LENGTH + 1], uploaded[:, TABLE:]
        self.ways: set[Way] = set()

    def run(self, backbone: Backbone) -> Tensor:
        """Each seat's new state. Another step on the same seats would write the same keys again."""
        return backbone.run(self._uploaded[:, ID : POSITION + 1].T.long(), self)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        tensors = (query, key, value, *self._store.layer(next(self._layer), key, value))
        layout = (self._lengths, self._table, scoring.scale, scoring.window or 0)
        if scoring.is_plain and takes_decoding(query, key, value):
            self.ways.add(Way.C)
            return attend_decoding(*tensors, *layout)
        if scoring.is_plain and takes_paged(query, key, value, self._store.page_tokens, scoring.window or 0):
            self.ways.add(Way.TRITON)
            return attend_paged(*tensors, *layout)
        self.ways.add(Way.TORCH)
        return self._gathering.attend(*tensors, scoring)

    def mix(self, layer: int, mixer: Mixer, x: Tensor) -> Tensor:
        assert self._stepping
        self.ways.add(Way.TORCH)
        return self._stepping.mix(layer, mixer, x)

    @cached_property
    def _gathering(self) -> Gathering:
        return Gathering(self._store, self._seats, self._uploaded)
