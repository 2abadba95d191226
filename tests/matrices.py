"""Operands for the kernel's products, in every layout."""

import torch


def matrix(rows, columns, layout="rows"):
    """A random matrix. The gaps of a sliced one hold NaN, so that a stray read shows."""
    if layout.endswith("columns"):
        return matrix(columns, rows, layout.replace("columns", "rows")).T
    if layout == "sliced rows":
        return torch.full((rows + 2, columns + 3), torch.nan)[1:-1, 1:-2].normal_()
    if layout == "strided":
        return torch.randn(rows, 2 * columns)[:, ::2]
    if layout == "expanded":
        return torch.randn(1, columns).expand(rows, columns)
    return torch.randn(rows, columns)
