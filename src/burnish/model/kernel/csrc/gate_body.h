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

enum { GATE, UP };

INLINE const Words *kept_row(const KeptGate *g, int input, ptrdiff_t row) {
    const int slot = g->slots[min(row, g->rows - 1)];
    return slot < 0 ? g->fresh[input] + ~slot * row_words(g->size) : g->kept[input] + slot * row_words(g->size);
}

/* Slots are scattered, so each row fetches the next. */
static TARGET void kept_gate_backward(const void *arguments) {
    const KeptGate g = *(const KeptGate *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < g.rows; i++) {
        const Words *rows[] = {kept_row(&g, GATE, i), kept_row(&g, UP, i)};
        const Words *next[] = {kept_row(&g, GATE, i + 1), kept_row(&g, UP, i + 1)};
        UNROLLED for (int input = GATE; input <= UP; input++) prefetch(steps_of_row(next[input], g.size));
        for (ptrdiff_t k = 0, at = i * g.size; k < g.size; k += LANES, at += LANES) {
            Vector x[2];
            UNROLLED for (int input = GATE; input <= UP; input++) {
                prefetch((const float *)next[input] + k / 2);
                x[input] = widened((const short *)rows[input] + k) * steps_of_row(rows[input], g.size)[k / INT16_BLOCK];
            }
            store(g.y + at, store_gradients(g.grad_gate + at, g.grad_up + at, x[GATE], x[UP], load(g.y + at)), false);
        }
    }
}
