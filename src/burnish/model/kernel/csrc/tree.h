/* Attention in which each token sees the path that leads to it. Arrays are contiguous. */
#pragma once

#include "gemm.h"

/* A token comes after all that it sees. */
typedef struct {
    ptrdiff_t queries, keys, key_heads, repeats, size; /* size is a multiple of 16 */
    const float *query;                                /* [queries, key_heads, repeats, size] */
    const float *key, *value;                          /* [keys, key_heads, size] */
    /* [keys, 3]: when a walk through the tree enters the token, when it leaves it, and its position. */
    const int *spans;
    const int *places; /* [queries]: whose they are, in rising order */
    int window;
    float scale;
    float *out; /* as query. The backward pass needs none, but writes it too unless this is NULL */
} TreeAttention;

/* Tiles add to the same keys, so they are dealt into shares, each with sums of its own. */
typedef struct {
    const float *out;
    float *query, *key, *value;
    ptrdiff_t shares;
    int in_int16; /* All products but the scores, whose errors an exponential would magnify. */
} TreeGradients;
