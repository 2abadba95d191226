"""fp32 matrix products on the CPU: a C kernel where one is built and suits the CPU, and torch otherwise."""

from burnish.model.kernel.cpu import kernel_name
from burnish.model.kernel.layers import accelerate
from burnish.model.kernel.products import linear, matmul

__all__ = ["accelerate", "kernel_name", "linear", "matmul"]
