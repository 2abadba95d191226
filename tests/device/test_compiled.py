"""What Triton's compiler makes of each kernel for real GPUs. It needs no driver."""

import pytest
import torch
from device import compiler
from device.faults import plant
from device.interpreter import needs_triton

from burnish.model.kernel.cuda import attention

pytestmark = needs_triton


@pytest.mark.parametrize(
    ("case", "sm"),
    [
        pytest.param(case, sm, marks=[] if case in compiler.USUAL and sm == 90 else pytest.mark.rehearsal)
        for case in compiler.CASES
        for sm in compiler.ARCHITECTURES
    ],
)
def test_each_kernel_is_within_its_budgets(case, sm):
    figures = compiler.figures(case, sm)
    assert len(figures) >= 2
    for figure in figures:
        assert not compiler.excesses(figure), figure
        if figure["kernel"] == "attend_spans":
            assert figure["tensor_cores"] == ("float32" not in case)
        assert figure["wide_loads"] or case not in compiler.USUAL, figure


def test_one_binary_serves_every_count_of_rows_and_every_table():
    """Another would not have been checked, and might be compiled while a graph is being captured."""
    with compiler.compiling(90) as binaries:
        for case in compiler.USUAL.values():
            case()
        checked = set(binaries)
        for case in compiler.USUAL.values():
            for rows in (1, 16, 33):
                case(rows=rows)
        for width, window in [(1, 1), (14, 0), (16, 4096), (200, 77)]:
            compiler.attend(torch.bfloat16, width=width, window=window)
        with pytest.raises(attention.pieces.Mismatch):  # Nothing runs here, so it cannot pass.
            attention._check(torch.device("cpu"), torch.bfloat16, 4, 128, 64, True)
    assert set(binaries) == checked


def excesses_of_attention(case="attention 128"):
    return {name for figure in compiler.figures(case, 90) for name in compiler.excesses(figure)}


def test_too_few_warps_are_caught(monkeypatch):
    monkeypatch.setattr(attention, "WARPS", 1)
    assert {"registers", "spilled"} <= excesses_of_attention()


@pytest.mark.rehearsal
def test_too_many_stages_are_caught(monkeypatch):
    monkeypatch.setattr(attention, "STAGES", 5)
    assert "shared" in excesses_of_attention()


@pytest.mark.rehearsal
def test_a_product_in_tf32_is_caught(monkeypatch, tmp_path):
    """The interpreter multiplies in float32 whatever it is told."""
    plant(monkeypatch, tmp_path, "attention", ', input_precision="ieee"', "")
    assert "tf32" in excesses_of_attention("attention 128, float32")
