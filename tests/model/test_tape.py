"""A tape against the pass that it recorded, run anew."""

import pytest
import torch

from burnish.model.kernel import Tape, cpu, fused, int16, linear

pytestmark = pytest.mark.skipif(not cpu.lanes, reason="no kernel on this machine")


def layers(x, weights, addresses):
    """The kernel's calls, torch's, views that outlive their tensors, and changes in place."""
    first_half = (x * 2)[:, :64]
    for weight in weights:
        y = linear(fused.rms_norm(x, weight[0], 0, 1e-5), weight)
        addresses.add(y.data_ptr())
        y[:, 64:].add_(first_half)
        x = x + fused.swiglu(y, y.cos()) + weight[1] + 1
        x = torch.add(x, x.T.contiguous().T.flip(0), alpha=0.5)
    return x.double().T.reshape(-1)


@pytest.mark.parametrize("in_int16", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tape_repeats_a_pass_on_new_values_in_a_few_blocks(in_int16, mode):
    torch.manual_seed(0)
    x, weights, addresses = torch.randn(5, 128), torch.randn(20, 128, 128) / 12, set()
    with mode(), int16.multiplying(in_int16):
        with Tape() as tape:
            result = layers(x, weights, addresses)
        assert tape.is_playable and len(addresses) < 10
        for _ in range(3):
            assert torch.equal(result, layers(x, weights, set()))
            x.normal_()
            tape.play()


def test_a_pass_that_reads_a_value_cannot_be_played():
    with Tape() as tape:
        float(torch.ones(8).sum())
    assert not tape.is_playable
