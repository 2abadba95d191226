/* Operations that go through memory row by row. They are bound by memory, so AVX2 serves every CPU. */
#pragma once

#include <stddef.h>

/* One new token a row. It attends to its prompt's pages and to its own, where its key and value are put. */
typedef struct {
    ptrdiff_t rows, key_heads, repeats, size; /* size is a multiple of 8 */
    const float *query;                       /* [rows, key_heads, repeats, size] */
    const float *key, *value;                 /* [rows, key_heads, size] */
    float *out;                               /* as query */
    float *keys, *values;                     /* [pages, key_heads, page, size] */
    const int *lengths; /* [rows, 2]: of the prompt, and of the row with its new token, or 0 if it is idle */
    const int *table;   /* [rows, width]: the prompt's pages, of which the last may end in a hole, then the row's */
    ptrdiff_t page, width, lengths_stride, table_stride;
    ptrdiff_t window; /* 0 for none */
    float scale;
} Decoding;

/* Returns 0 if memory ran out. */
int attend_decoding(Decoding d, int threads);

/* Below, arrays are contiguous unless they come with strides, and `size` is a multiple of 8. */

/* RMSNorm: y = x / sqrt(mean(x^2) + epsilon) * (offset + weight), for x of [rows, size]. */
typedef struct {
    ptrdiff_t rows, size;
    const float *x, *weight;
    float offset, epsilon;
} Norm;

enum { NORM_BLOCK = 32 };

void normalise(Norm n, float *y, int threads);
/* `grad_weights` gets one sum for each NORM_BLOCK rows, so that no sum depends on the thread count. */
void normalise_backward(Norm n, const float *grad_y, float *grad_x, float *grad_weights, int threads);

/* SwiGLU: y = silu(gate) * up. */
void gate(ptrdiff_t size, const float *gate, const float *up, float *y, int threads);
void gate_backward(ptrdiff_t size, const float *gate, const float *up, const float *grad_y, float *grad_gate,
                   float *grad_up, int threads);

/* Rotary embedding of each head's two halves: y = x * cos + (-second, first) * sin, or its transpose. */
typedef struct {
    ptrdiff_t tokens, heads, size; /* size is a multiple of 16 */
    const float *x;                /* [tokens, heads, size] */
    ptrdiff_t token_stride, head_stride;
    const float *cos, *sin; /* [tokens, size] */
    int transposed;
} Rotation;

void rotate(Rotation r, float *y, int threads);

/* The softmax of each row of logits / temperature, for any `size`. */
typedef struct {
    ptrdiff_t rows, size;
    const float *logits;
    float temperature;
} Softmax;

/* `summary` [rows, 3] gets each row's largest logit, the log of its sum of weights, and its entropy. */
void summarise_softmax(Softmax s, float *summary, int threads);
/* out = factor * probabilities, with one factor a row. */
void scale_softmax(Softmax s, const float *summary, const float *factors, float *out, int threads);

/* Each of `rows` goes to its slot in `kept`, or comes from it, unless the slot is negative. Any `size`. */
void copy_rows(ptrdiff_t count, ptrdiff_t size, int scatter, float *rows, float *kept, const int *slots, int threads);

/* Blocks of 64 values. A byte has two indices into the 16 `levels`, the earlier in its high half. */
void unpack_blocks(ptrdiff_t blocks, const unsigned char *packed, const float *scales, const float *levels, float *out,
                   int threads);

/* One token of the gated delta rule. `heads` counts those of all rows, and `repeats` of them share a query and a key. */
typedef struct {
    ptrdiff_t heads, repeats, key_size, value_size;
    const float *query, *key, *value, *log_decay, *beta;
    float *state; /* [heads, key_size, value_size] */
} DeltaRule;

void step_delta_rule(DeltaRule d, float *out, int threads);
