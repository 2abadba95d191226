"""The head in chunks, against one whole array of logits."""

import pytest
import torch
from torch import nn

from burnish.model import chunked
from burnish.model.chunked import logps_of
from burnish.model.head import CPU_AHEAD_TOKENS, Head
from burnish.model.kernel import cpu

TOKENS, WIDTH, VOCABULARY, TEMPERATURE = 300, 8, 37, 0.7


def plain_logps(logits, targets):
    return (logits / TEMPERATURE).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def two_columns(targets):
    return lambda logits, tokens: torch.stack(
        [plain_logps(logits, targets[tokens]), logits.square().mean(1)], 1
    )


@pytest.mark.parametrize("lanes", sorted({0, cpu.lanes}))
@pytest.mark.parametrize("kept_tokens", [0, 128, TOKENS])
@pytest.mark.parametrize("case", ["logps", "first column", "both columns"])
def test_each_token_s_gradient_is_scaled_by_its_own_factor(case, kept_tokens, lanes, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", lanes)
    monkeypatch.setattr(chunked, "CPU_CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunked, "KEPT_LOGITS", kept_tokens * VOCABULARY)
    torch.manual_seed(0)
    layer, states = nn.Linear(WIDTH, VOCABULARY), torch.randn(TOKENS, WIDTH, requires_grad=True)
    targets, factors = torch.randint(VOCABULARY, (TOKENS,)), torch.randn(TOKENS, 2)
    factors[::3], factors[:, 1] = 0, factors[:, 1] * (case == "both columns")
    if case == "logps":
        actual = Head(layer).reduce(states, logps_of(targets, TEMPERATURE))
        expected, factors = plain_logps(layer(states), targets), factors[:, 0]
    else:
        reduction = two_columns(targets)
        actual, expected = Head(layer).reduce(states, reduction), reduction(layer(states), slice(None))
    inputs = (states, layer.weight, layer.bias)
    results = [(each, *torch.autograd.grad(each, inputs, factors)) for each in (actual, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_logits_that_are_read_ahead_are_those_asked_for_in_any_order():
    torch.manual_seed(0)
    layer, states = nn.Linear(WIDTH, VOCABULARY), torch.randn(3 * CPU_AHEAD_TOKENS, WIDTH)
    logits = Head(layer).reading_ahead(states)
    in_order = [(start, start + 50) for start in range(0, len(states), 50)]
    for start, stop in [*in_order, *torch.randint(len(states), (40, 2)).sort().values.tolist()]:
        torch.testing.assert_close(logits(slice(start, stop)), layer(states[start:stop]))


@pytest.mark.parametrize("tokens", [1, 640, 641, 799, 800, 1281])
def test_chunks_cover_the_tokens_once_and_none_is_much_shorter_than_the_others(tokens):
    parts = [range(tokens)[each] for each in chunked.chunks(torch.empty(tokens, 0), 49152)]
    assert [place for part in parts for place in part] == list(range(tokens))
    assert min(160, tokens) <= min(map(len, parts)) <= max(map(len, parts)) <= 640
