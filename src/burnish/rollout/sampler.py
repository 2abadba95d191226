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


def extend_drafts(drafts: list[Draft], logits: Tensor, sampling: Sampling) -> None:
    """Give each draft one more token, with its log-probability and the full vocabulary's entropy."""
    softmax = Softmax(logits, sampling.temperature or 1.0)
    # Asked for first, so that a device has work while the host draws the noise.
    entropies = softmax.entropies()[:, None]
    support: list[Tensor] = []
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
        chosen = softmax.logps(tokens)
    elif sampling.top_k is None and sampling.top_p == 1:
        tokens = _draw(softmax.probabilities(), drafts)
        chosen = softmax.logps(tokens)
    else:
        probs = softmax.probabilities()
        candidates, kept = _likeliest(probs, sampling.top_k, sampling.top_p)
        kept_probs = probs.gather(1, candidates) * kept
        tokens = _draw(torch.zeros_like(probs).scatter_(1, candidates, kept_probs), drafts)
        chosen = softmax.logps(tokens) - kept_probs.sum(-1, keepdim=True).log()
        support = [candidates.where(kept, -1).float()]
    # Each read waits for the device, so all goes in one. float32 holds any id below 2**24 exactly.
    read = torch.cat([tokens.float(), chosen, entropies, *support], 1).cpu().numpy()
    if np.isnan(read[:, 1]).any():
        raise Diverged(
            "The model's logits are not finite, so nothing can be sampled. Lower lr in config.toml."
        )
    supports = _supports(read[:, 3:]) if support else [None] * len(drafts)
    for draft, (token, logp, entropy), ids in zip(drafts, read[:, :3].tolist(), supports, strict=True):
        draft.extend(int(token), logp, entropy, ids)


def _supports(candidates: NDArray[np.float32]) -> list[Tensor]:
    """Each row's ids that are not negative."""
    kept = candidates >= 0
    return list(torch.from_numpy(candidates[kept].astype(np.int32)).split(kept.sum(1).tolist()))


def _draw(weights: Tensor, drafts: list[Draft]) -> Tensor:
    """Sample each row in proportion to `weights`: first a block of the vocabulary, then a token in it.

    Each stage is an exponential race. Unlike a cumulative sum, a race is almost never turned by rounding,
    and in two stages it needs a few hundred random numbers, not one for every token.
    """
    if spare := -weights.shape[1] % BLOCK:
        weights = pad(weights, (0, spare))
    blocks = weights.view(len(drafts), -1, BLOCK)
    noise = np.stack([draft.noise.standard_exponential(blocks.shape[1] + BLOCK) for draft in drafts])
    block_noise, token_noise = torch.from_numpy(noise).to(weights).split([blocks.shape[1], BLOCK], dim=1)
    block = (blocks.sum(-1) / block_noise).argmax(-1, keepdim=True)
    inside = blocks.gather(1, block[..., None].expand(-1, 1, BLOCK))[:, 0]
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
