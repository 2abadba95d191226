"""Draws the next token of every running completion from its logits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from burnish.errors import Diverged
from burnish.model.kernel import Softmax
from burnish.rollout.draft import Draft, Sampling

BLOCK = 256
FIRST_CANDIDATES = 256


def extend_drafts(
    drafts: list[Draft], logits: Tensor, sampling: Sampling, seats: list[int] | None = None
) -> None:
    """Give each draft one more token, with its log-probability and the full vocabulary's entropy.

    If some drafts share a row of the logits, `seats` has the row of each.
    """
    rows = None if seats is None else torch.tensor(seats, device=logits.device)
    softmax = Softmax(logits, sampling.temperature or 1.0)
    # Asked for first, so that a device has work while the host draws the noise.
    entropies = _for_each(softmax.entropies()[:, None], rows)
    support: list[Tensor] = []
    if sampling.temperature == 0:
        tokens = _for_each(logits.argmax(-1, keepdim=True), rows)
        chosen = softmax.logps(tokens, rows)
    elif sampling.top_k is None and sampling.top_p == 1:
        tokens = _draw(softmax.probabilities(), drafts, rows)
        chosen = softmax.logps(tokens, rows)
    else:
        probs = softmax.probabilities()
        candidates, kept = _likeliest(probs, sampling.top_k, sampling.top_p)
        kept_probs = probs.gather(1, candidates) * kept
        tokens = _draw(torch.zeros_like(probs).scatter_(1, candidates, kept_probs), drafts, rows)
        chosen = softmax.logps(tokens, rows) - _for_each(kept_probs.sum(-1, keepdim=True).log(), rows)
        support = [_for_each(candidates.where(kept, -1).float(), rows)]
    # Each read waits for the device, so all goes in one. float32 holds any id below 2**24 exactly.
    read = torch.cat([tokens.float(), chosen, entropies, *support], 1).cpu().numpy()
    if np.isnan(read[:, 1]).any():
        raise Diverged(
            "The model's logits are not finite, so nothing can be sampled. Lower lr in config.toml."
        )
    supports = _supports(read[:, 3:]) if support else [None] * len(drafts)
    for draft, (token, logp, entropy), ids in zip(drafts, read[:, :3].tolist(), supports, strict=True):
        draft.extend(int(token), logp, entropy, ids)


def _for_each(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values[rows]


def _supports(candidates: NDArray[np.float32]) -> list[Tensor]:
    """Each row's ids that are not negative."""
    kept = candidates >= 0
    return list(torch.from_numpy(candidates[kept].astype(np.int32)).split(kept.sum(1).tolist()))


def _draw(weights: Tensor, drafts: list[Draft], rows: Tensor | None) -> Tensor:
    """Sample each row in proportion to `weights`: first a block of the vocabulary, then a token in it.

    Each stage is an exponential race. Unlike a cumulative sum, a race is almost never turned by rounding,
    and in two stages it needs a few hundred random numbers, not one for every token.
    """
    if spare := -weights.shape[1] % BLOCK:
        weights = pad(weights, (0, spare))
    blocks = weights.view(len(weights), -1, BLOCK)
    noise = np.stack([draft.noise.standard_exponential(blocks.shape[1] + BLOCK) for draft in drafts])
    block_noise, token_noise = torch.from_numpy(noise).to(weights).split([blocks.shape[1], BLOCK], dim=1)
    block = (_for_each(blocks.sum(-1), rows) / block_noise).argmax(-1, keepdim=True)
    if rows is None:
        inside = blocks.gather(1, block[..., None].expand(-1, 1, BLOCK))[:, 0]
    else:
        inside = blocks[rows, block[:, 0]]
    return block * BLOCK + (inside / token_noise).argmax(-1, keepdim=True)


def _likeliest(probs: Tensor, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    """Candidate ids in order of probability, and which of them top-k and then top-p keep."""
    vocabulary = probs.shape[1]
    top, ids = probs.topk(min(top_k or FIRST_CANDIDATES, vocabulary))
    if top_p == 1:
        return ids, torch.ones_like(ids, dtype=torch.bool)
    if top_k is not None:
        return ids, _nucleus(top / top.sum(-1, keepdim=True), top_p)
    # Most rows are peaked: widen the search only as far as the flattest needs, and never sort it all.
    while True:
        kept = _nucleus(top, top_p)
        # A row that is not finite keeps none.
        needed = max(int(kept.sum(-1).max()), 1)
        if needed < top.shape[1] or needed == vocabulary:
            return ids[:, :needed], kept[:, :needed]
        top, ids = probs.topk(min(8 * needed, vocabulary))


def _nucleus(ranked: Tensor, top_p: float) -> Tensor:
    return ranked.cumsum(-1) - ranked < top_p
