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

/* Returns the gate's own result. */
INLINE Vector store_gradients(float *grad_gate, float *grad_up, Vector x, Vector up, Vector grad_y) {
    const Vector share = sigmoid(x), grad = grad_y * share;
    store(grad_gate, grad * up * (1 + x * (1 - share)), false);
    store(grad_up, grad * x, false);
    return x * share * up;
}

static TARGET void gate_backward(const void *arguments) {
    const Gate g = *(const Gate *)arguments;
#pragma omp for nowait
    for (ptrdiff_t k = 0; k < g.size; k += LANES)
        store_gradients(g.grad_gate + k, g.grad_up + k, load(g.gate + k), load(g.up + k), load(g.y + k));
}

static TARGET void kept_gate_backward(const void *arguments) {
    const KeptGate g = *(const KeptGate *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < g.rows; i++) {
        const short *gate = (const short *)g.gate[i], *up = (const short *)g.up[i];
        const Words *next_gate = g.gate[min(i + 1, g.rows - 1)], *next_up = g.up[min(i + 1, g.rows - 1)];
        const float *gate_steps = steps_of_row(g.gate[i], g.size), *up_steps = steps_of_row(g.up[i], g.size);
        prefetch(steps_of_row(next_gate, g.size)), prefetch(steps_of_row(next_up, g.size));
        for (ptrdiff_t start = 0; start < g.size; start += INT16_BLOCK) {
            const float gate_step = *gate_steps++, up_step = *up_steps++;
            for (ptrdiff_t k = start, at = i * g.size + k; k < min(start + INT16_BLOCK, g.size); k += LANES, at += LANES) {
                prefetch(next_gate->of + k / 2), prefetch(next_up->of + k / 2);
                const Vector y = store_gradients(g.grad_gate + at, g.grad_up + at, widened(gate + k) * gate_step,
                                                 widened(up + k) * up_step, load(g.y + at));
                store(g.y + at, y, false);
            }
        }
    }
}
