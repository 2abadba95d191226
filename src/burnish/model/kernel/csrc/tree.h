/* Attention in which each token sees the path that leads to it. Arrays are contiguous. */
#pragma once

#include "gemm.h"

/* The queries are those of the last tokens. A token comes after all that it sees. */
typedef struct {
    ptrdiff_t queries, keys, key_heads, repeats, size; /* size is a multiple of 16 */
    const float *query;                                /* [queries, key_heads, repeats, size] */
    const float *key, *value;                          /* [keys, key_heads, size] */
    /* [keys, 3]: when a walk through the tree enters the token, when it leaves it, and its position. */
    const int *spans;
    int window;
    float scale;
    float *out;     /* as query */
    float *softmax; /* [queries, key_heads, repeats, 2]: the largest score, and 1 over the sum of weights */
} TreeAttention;

/* Tiles add to the same keys, so they are dealt into shares, each with sums of its own. */
typedef struct {
    const float *out;
    float *query, *key, *value;
    ptrdiff_t shares;
} TreeGradients;
