"""FlashAttention's variable-length kernel on a CPU, as its documentation defines it.

torch's own wrapper runs on top of it. So this checks burnish's layout and arguments, and not the kernel.
"""

import contextlib
import itertools
from unittest.mock import patch

import torch
from device.interpreter import fresh_verdicts

from burnish.model import varlen
from burnish.model.kernel import pieces


def sequences(query, key, value, query_ends, key_ends, *longest, scale, window_size_left, **options):
    """Each one's places, its tensors as [heads, tokens, size], and its weights. Queries align at the end."""
    assert options["window_size_right"] == 0 and query_ends.dtype == key_ends.dtype == torch.int32
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    assert longest == (query_ends.diff().max(), key_ends.diff().max())
    repeats = query.shape[1] // key.shape[1]
    spans = (itertools.starmap(slice, itertools.pairwise(ends.tolist())) for ends in (query_ends, key_ends))
    for asking, answering in zip(*spans, strict=True):
        queries = query[asking].float().transpose(0, 1)
        keys, values = (
            x[answering].float().transpose(0, 1).repeat_interleave(repeats, 0) for x in (key, value)
        )
        ahead = keys.shape[1] - queries.shape[1]
        visible = torch.ones(queries.shape[1], keys.shape[1], dtype=torch.bool).tril(ahead)
        if window_size_left >= 0:
            visible = visible.triu(ahead - window_size_left)
        weights = (queries @ keys.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1)
        yield asking, answering, queries, keys, values, weights


@torch.autocast("cpu", enabled=False)
def forward(query, *arguments, **options):
    mixed = torch.empty_like(query)
    for asking, _, _, _, values, weights in sequences(query, *arguments[:6], **options):
        mixed[asking] = (weights @ values).transpose(0, 1)
    return mixed, torch.zeros(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))


@torch.autocast("cpu", enabled=False)
def backward(grad, query, key, value, _out, _lse, *layout, **options):
    grads = [torch.empty_like(each) for each in (query, key, value)]

    def by_key_head(per_head):
        return per_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for asking, answering, queries, keys, values, weights in sequences(
        query, key, value, *layout[:4], **options
    ):
        pull = grad[asking].float().transpose(0, 1)
        on_weights = pull @ values.mT
        on_scores = options["scale"] * weights * (on_weights - (weights * on_weights).sum(-1, keepdim=True))
        grads[0][asking] = (on_scores @ keys).transpose(0, 1)
        grads[1][answering] = by_key_head(on_scores.mT @ queries)
        grads[2][answering] = by_key_head(weights.mT @ pull)
    return tuple(grads)


@contextlib.contextmanager
def flash_on_the_cpu(forward=forward, backward=backward):
    """Meanwhile a CPU is offered the call, in float32 too, so that a test can be exact."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    try:
        with (
            patch.object(varlen, "DTYPES", {torch.float32, torch.bfloat16}),
            patch.object(pieces, "DEVICE_TYPES", {"cpu", "cuda"}),
            fresh_verdicts(),
        ):
            yield
    finally:
        library._destroy()
