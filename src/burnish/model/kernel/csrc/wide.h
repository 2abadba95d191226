/* Operations that are bound by arithmetic, most of it exponentials. Each is built for both widths of vector. */
#pragma once

#include "int16.h"
#include "rows.h"
#include "tree.h"

/* One new token a row. It attends to its prompt's pages and to its own, where its key and value are put. */
typedef struct {
    ptrdiff_t rows, key_heads, repeats, size; /* size fills whole vectors */
    const float *query;                       /* [rows, key_heads, repeats, size] */
    const float *key, *value;                 /* [rows, key_heads, size] */
    float *out;                               /* as query */
    float *keys, *values;                     /* [pages, key_heads, page, size] */
    const int *lengths; /* [rows, 2]: of the prompt, and of the row with its new token, or 0 if it is idle */
    const int *table;   /* [rows, any]: the prompt's pages, of which the last may end in a hole, then the row's */
    ptrdiff_t page, lengths_stride, table_stride;
    ptrdiff_t window; /* 0 for none */
    float scale;
} Decoding;

/* SwiGLU: y = silu(gate) * up. In the backward pass, `y` holds its gradient. */
typedef struct {
    ptrdiff_t size; /* fills whole vectors */
    const float *gate, *up;
    float *y, *grad_gate, *grad_up;
} Gate;

/* Its backward pass, from inputs that are kept as rounded rows. `y` comes as its gradient, and leaves as itself. */
typedef struct {
    ptrdiff_t rows, size;            /* size fills whole vectors */
    const Words *kept[2], *fresh[2]; /* of the gate, and of up */
    const int *slots;                /* in `kept`, or if negative, the complement of one in `fresh` */
    float *y, *grad_gate, *grad_up;
} KeptGate;

/* The softmax of each row of logits / temperature, for any `size`. */
typedef struct {
    ptrdiff_t rows, size;
    const float *logits;
    float temperature;
    float *summary;       /* [rows, 3]: the largest logit, the log of the sum of weights, and the entropy */
    const float *factors; /* [rows] */
    float *out;           /* factor * probabilities */
} Softmax;

/* Each row's KL from the softmax of `fixed` to that of `logits`, or the reverse. */
typedef struct {
    ptrdiff_t rows, size;
    float *logits; /* They leave as the slopes of the KL. */
    const float *fixed;
    float temperature;
    int is_reverse;
    float *summary; /* [rows, 5]: the KL, the largest logit of each side, and the log of each one's sum of weights */
} Divergence;

typedef struct {
    Work *attend_decoding, *gate, *gate_backward, *kept_gate_backward, *summarise_softmax, *scale_softmax, *diverge;
    /* Both return 0 if memory ran out. */
    int (*attend_tree)(TreeAttention t, int threads);
    int (*attend_tree_backward)(TreeAttention t, TreeGradients g, int threads);
} Wide;

extern const Wide wide_avx2, wide_avx512;
