#pragma once

#include <stdint.h>

#include "vector_math.h"
#include "wide.h"

INLINE Vector sigmoid(Vector x) {
    const Vector small = exponential((Vector)((Integers)x | INT32_MIN)); /* exp(-|x|) */
    return where_negative((Integers)x, small, everywhere(1)) / (1 + small);
}

static TARGET void gate(const void *arguments) {
    const Gate g = *(const Gate *)arguments;
#pragma omp for nowait
    for (ptrdiff_t k = 0; k < g.size; k += LANES)
        store(g.y + k, load(g.gate + k) * sigmoid(load(g.gate + k)) * load(g.up + k), false);
}

static TARGET void gate_backward(const void *arguments) {
    const Gate g = *(const Gate *)arguments;
#pragma omp for nowait
    for (ptrdiff_t k = 0; k < g.size; k += LANES) {
        const Vector x = load(g.gate + k), share = sigmoid(x), grad = load(g.y + k) * share;
        store(g.grad_gate + k, grad * load(g.up + k) * (1 + x * (1 - share)), false);
        store(g.grad_up + k, grad * x, false);
    }
}
