"""Prints the GFLOP/s of the CPU kernel and of torch on SmolLM2-135M's matrix products.

python benchmarks/kernel.py [--rows 1 16 1024] [--avx2]
"""

import argparse
import time

import torch

from burnish.model.kernel import cpu, kernel_name, matmul

LAYER_SHAPES = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
HEAD_SHAPE = (49152, 576)
LAYERS = 30
HEAD_CHUNK = 256
TRAINING_ROWS = 128
PRODUCTS = {
    "x @ W.T": lambda multiply, x, weight, grad: multiply(x, weight.T),
    "grad @ W": lambda multiply, x, weight, grad: multiply(grad, weight),
    "W += grad.T @ x": lambda multiply, x, weight, grad: multiply(grad.T, x, weight),
}


def torch_matmul(a, b, out=None):
    return a @ b if out is None else out.addmm_(a, b)


def gflops(product, multiply, weights, rows):
    """The best of three passes over the weights."""
    xs = {shape: torch.randn(rows, shape[1]) for shape in {weight.shape for weight in weights}}
    grads = {shape: torch.randn(rows, shape[0]) for shape in xs}
    operands = [(xs[weight.shape], weight, grads[weight.shape]) for weight in weights]
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        for x, weight, grad in operands:
            product(multiply, x, weight, grad)
        seconds.append(time.perf_counter() - start)
    return 2 * rows * sum(weight.numel() for weight in weights) / min(seconds) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8, 16, 32, 64, 128, 256, 1024])
    parser.add_argument("--avx2", action="store_true", help="use the AVX2 variant on an AVX-512 CPU")
    arguments = parser.parse_args()
    if arguments.avx2:
        cpu.lanes = min(cpu.lanes, 8)

    # Thin products pass over every layer, so that the weights come from memory as they do in decoding.
    layers = [torch.ones(shape) for shape in LAYER_SHAPES * LAYERS]
    head = [torch.ones(HEAD_SHAPE)]
    print(f"{kernel_name()} kernel, {torch.get_num_threads()} threads, GFLOP/s")
    print(f"{'weights':8}{'product':16}{'rows':>6}{'kernel':>8}{'torch':>8}")
    for rows in arguments.rows:
        training = rows >= TRAINING_ROWS
        parts = {"layers": layers[: 4 * len(LAYER_SHAPES)] if training else layers}
        if rows <= HEAD_CHUNK:
            parts["head"] = head
        for part, weights in parts.items():
            for name in PRODUCTS if training else ["x @ W.T"]:
                ours, theirs = (gflops(PRODUCTS[name], f, weights, rows) for f in (matmul, torch_matmul))
                print(f"{part:8}{name:16}{rows:6}{ours:8.0f}{theirs:8.0f}")


if __name__ == "__main__":
    main()
