"""Arithmetic on a CPU's fp32 tensors: a C kernel where one is built and suits it, and torch otherwise."""

from burnish.model.kernel.accumulation import backward, blank_gradient, gradient_so_far, new_gradients
from burnish.model.kernel.cpu import kernel_name
from burnish.model.kernel.decoding import attend_decoding, takes_decoding
from burnish.model.kernel.layers import accelerate, compact
from burnish.model.kernel.products import Projecting, linear, matmul, project
from burnish.model.kernel.softmax import (
    Softmax,
    kl_leaving_slopes,
    logps_leaving_slopes,
    softmax_kl,
    token_logps,
)
from burnish.model.kernel.tape import Tape
from burnish.model.kernel.tree import attend_tree, spans_of, takes_tree

__all__ = [
    "Projecting",
    "Softmax",
    "Tape",
    "accelerate",
    "attend_decoding",
    "attend_tree",
    "backward",
    "blank_gradient",
    "compact",
    "gradient_so_far",
    "kernel_name",
    "kl_leaving_slopes",
    "linear",
    "logps_leaving_slopes",
    "matmul",
    "new_gradients",
    "project",
    "softmax_kl",
    "spans_of",
    "takes_decoding",
    "takes_tree",
    "token_logps",
]
