/* Operations that go through memory row by row. They are bound by memory, so AVX2 serves every CPU. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "work.h"

/* Arrays are contiguous unless they come with strides, and `size` is a multiple of 8. */

/* RMSNorm: y = x / sqrt(mean(x^2) + epsilon) * (offset + weight), for x of [rows, size]. */
typedef struct {
    ptrdiff_t rows, size;
    const float *x, *weight;
    float offset, epsilon;
    float *y;
} Norm;

Work normalise;
/* `y` holds its gradient. In a residual branch, it leaves as itself and `grad_x` is added to.
 * `grad_weight` always is. It returns false if memory ran out. */
bool normalise_backward(Norm n, float *grad_x, bool is_branch, float *grad_weight, int threads);

/* out = x + y. */
typedef struct {
    ptrdiff_t size;
    const float *x, *y;
    float *out;
} Sum;

Work add;

/* Rotary embedding of each head's two halves: y = x * cos + (-second, first) * sin, or its transpose. */
typedef struct {
    ptrdiff_t tokens, heads, size; /* size is a multiple of 16 */
    const float *x;                /* [tokens, heads, size] */
    ptrdiff_t token_stride, head_stride;
    const float *cos, *sin; /* [tokens, size] */
    int transposed;
    float *y;
} Rotation;

Work rotate;

/* Each of `rows` goes to its slot in `kept`, or comes from it, unless the slot is negative. Any `size`. */
typedef struct {
    ptrdiff_t count, size;
    int scatter;
    float *rows;
    void *kept;
    const int *slots;
} Keeping;

Work copy_rows;

/* Blocks of 64 values. A byte has two indices into the 16 `levels`, the earlier in its high half. */
void unpack_blocks(ptrdiff_t blocks, const unsigned char *packed, const float *scales, const float *levels, float *out,
                   int threads);

/* One token of the gated delta rule. `heads` counts those of all rows, and `repeats` share a query and a key. */
typedef struct {
    ptrdiff_t heads, repeats, key_size, value_size;
    const float *query, *key, *value, *log_decay, *beta;
    float *state; /* [heads, key_size, value_size] */
} DeltaRule;

void step_delta_rule(DeltaRule d, float *out, int threads);
