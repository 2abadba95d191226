/* Attention over a tree of tokens, and its gradient.
 *
 * A tile of queries meets only the keys that one of them sees, a chunk at a time. Scores are laid out
 * [key, query], so that a softmax runs down whole vectors, and every product is one of gemm_tiles.h.
 */
#pragma once

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "tree.h"
#include "vector_math.h"

enum { TILE = 16, CHUNK = 96 };

/* One thread's work on one tile and one key head. A column is a query's repeat: [repeat, TILE]. */
typedef struct {
    const TreeAttention *t;
    ptrdiff_t head, first, count, columns;
    int enters[TILE], positions[TILE];
    ptrdiff_t next_key, keys_held;
    int places[CHUNK];
    Integers seen[CHUNK][TILE / LANES];
    float *keys, *values;                          /* [CHUNK, size] */
    float *scores, *slopes;                        /* [CHUNK, columns] */
    float *query, *grad;                           /* [columns, size] */
    float *query_columns, *grad_columns, *results; /* [size, columns] */
    float *tops, *totals;                          /* [columns] */
} Tile;

static ptrdiff_t scratch_floats(const TreeAttention *t) {
    const ptrdiff_t columns = t->repeats * TILE;
    return 2 * CHUNK * (t->size + columns) + 5 * t->size * columns + 2 * columns;
}

INLINE float *carve(float **from, ptrdiff_t floats) { return (*from += floats) - floats; }

INLINE void open_tile(Tile *w, const TreeAttention *t, ptrdiff_t head, ptrdiff_t first, float *scratch) {
    const ptrdiff_t columns = t->repeats * TILE, area = columns * t->size;
    w->t = t, w->head = head, w->first = first, w->columns = columns, w->next_key = 0;
    w->count = min(TILE, t->queries - first);
    /* A short tile repeats its last query. */
    for (ptrdiff_t i = 0; i < TILE; i++) {
        const int *span = t->spans + 3 * (t->keys - t->queries + first + min(i, w->count - 1));
        w->enters[i] = span[0], w->positions[i] = span[2];
    }
    w->keys = carve(&scratch, CHUNK * t->size), w->values = carve(&scratch, CHUNK * t->size);
    w->scores = carve(&scratch, CHUNK * columns), w->slopes = carve(&scratch, CHUNK * columns);
    w->query = carve(&scratch, area), w->grad = carve(&scratch, area), w->results = carve(&scratch, area);
    w->query_columns = carve(&scratch, area), w->grad_columns = carve(&scratch, area);
    w->tops = carve(&scratch, columns), w->totals = carve(&scratch, columns);
    memset(w->results, 0, area * sizeof(float));
}

/* Which of the [queries, heads] a column is. */
INLINE ptrdiff_t head_of(const Tile *w, ptrdiff_t column) {
    const ptrdiff_t query = w->first + min(column % TILE, w->count - 1);
    return (query * w->t->key_heads + w->head) * w->t->repeats + column / TILE;
}

/* The tile's part of `from`, by rows and by columns. The repeats of a last query get zeros. */
INLINE void read_tile(const Tile *w, float *rows, float *columns, const float *from, float factor) {
    const ptrdiff_t size = w->t->size;
    for (ptrdiff_t c = 0; c < w->columns; c++) {
        const float *row = from + head_of(w, c) * size;
        for (ptrdiff_t k = 0; k < size; k += LANES)
            store(rows + c * size + k, c % TILE < w->count ? load(row + k) * factor : (Vector){0}, false);
    }
    transpose(columns, w->columns, rows, size, w->columns, size, false);
}

/* Each column of the results, times its factor. */
INLINE void write_tile(const Tile *w, float *to, const float *factors) {
    const ptrdiff_t size = w->t->size;
    transpose(w->grad, size, w->results, w->columns, size, w->columns, false);
    for (ptrdiff_t c = 0; c < w->columns; c++)
        for (ptrdiff_t k = 0; k < size && c % TILE < w->count; k += LANES)
            store(to + head_of(w, c) * size + k, load(w->grad + c * size + k) * factors[c], false);
}

/* Gathers the next keys that some query sees. False when there are none left. */
INLINE bool next_chunk(Tile *w) {
    const TreeAttention *t = w->t;
    const ptrdiff_t end = t->keys - t->queries + w->first + w->count, size = t->size;
    for (w->keys_held = 0; w->next_key < end && w->keys_held < CHUNK; w->next_key++) {
        const int *span = t->spans + 3 * w->next_key;
        Integers any = {0};
        UNROLLED for (int v = 0; v < TILE / LANES; v++) {
            const Integers enters = ((Integers *)w->enters)[v], distances = ((Integers *)w->positions)[v] - span[2];
            any |= w->seen[w->keys_held][v] = (enters >= span[0]) & (enters < span[1]) & (distances < t->window);
        }
        if (!is_any_negative(any)) continue;
        const ptrdiff_t at = (w->next_key * t->key_heads + w->head) * size;
        copy(w->keys + w->keys_held * size, 0, t->key + at, 0, 1, size, false);
        copy(w->values + w->keys_held * size, 0, t->value + at, 0, 1, size, false);
        w->places[w->keys_held++] = w->next_key;
    }
    return w->keys_held;
}

/* to [keys, columns] = rows [keys, size] @ by [size, columns] */
INLINE void across(const Tile *w, float *to, const float *rows, const float *by) {
    const ptrdiff_t size = w->t->size, n = w->columns;
    SMALL_GEMM((Product){w->keys_held, n, size, {rows, size, 1}, {by, n, 1}, to, n, false});
}

/* results [size, columns] += rows.T @ weights [keys, columns] */
INLINE void mix(const Tile *w, const float *rows, const float *weights) {
    const ptrdiff_t size = w->t->size, n = w->columns;
    SMALL_GEMM((Product){size, n, w->keys_held, {rows, 1, size}, {weights, n, 1}, w->results, n, true});
}

/* Adds weights [keys, columns] @ rows [columns, size] to the keys' places in `to`. It overwrites the values. */
INLINE void hand_back(const Tile *w, float *to, const float *weights, const float *rows) {
    const ptrdiff_t size = w->t->size, n = w->columns;
    SMALL_GEMM((Product){w->keys_held, size, n, {weights, n, 1}, {rows, size, 1}, w->values, size, false});
    for (ptrdiff_t j = 0; j < w->keys_held; j++)
        copy(to + (w->places[j] * w->t->key_heads + w->head) * size, 0, w->values + j * size, 0, 1, size, true);
}

INLINE Vector score_at(const Tile *w, ptrdiff_t key, ptrdiff_t column) {
    const Integers seen = w->seen[key][column % TILE / LANES];
    return where_negative(seen, load(w->scores + key * w->columns + column), everywhere(-INFINITY));
}

static TARGET void forward_tile(const TreeAttention *t, ptrdiff_t head, ptrdiff_t first, float *scratch) {
    Tile w;
    open_tile(&w, t, head, first, scratch);
    read_tile(&w, w.query, w.query_columns, t->query, t->scale);
    /* Finite, since a query may see no key of the first chunks. */
    for (ptrdiff_t c = 0; c < w.columns; c++) w.tops[c] = -3e38f, w.totals[c] = 0;
    while (next_chunk(&w)) {
        across(&w, w.scores, w.keys, w.query_columns);
        for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
            Vector top = load(w.tops + c), total = {0};
            for (ptrdiff_t j = 0; j < w.keys_held; j++) top = larger(top, score_at(&w, j, c));
            for (ptrdiff_t j = 0; j < w.keys_held; j++) {
                const Vector weight = exponential(score_at(&w, j, c) - top);
                store(w.scores + j * w.columns + c, weight, false);
                total += weight;
            }
            const Vector shrink = exponential(load(w.tops + c) - top);
            store(w.totals + c, load(w.totals + c) * shrink + total, false);
            store(w.tops + c, top, false);
            for (float *result = w.results + c; result < w.results + t->size * w.columns; result += w.columns)
                store(result, load(result) * shrink, false);
        }
        mix(&w, w.values, w.scores);
    }
    for (ptrdiff_t c = 0; c < w.columns; c++) {
        w.totals[c] = 1 / w.totals[c];
        if (c % TILE >= w.count) continue;
        t->softmax[2 * head_of(&w, c)] = w.tops[c], t->softmax[2 * head_of(&w, c) + 1] = w.totals[c];
    }
    write_tile(&w, t->out, w.totals);
}

static TARGET void backward_tile(const TreeAttention *t, TreeGradients g, ptrdiff_t head, ptrdiff_t first,
                                 float *scratch) {
    Tile w;
    open_tile(&w, t, head, first, scratch);
    read_tile(&w, w.query, w.query_columns, t->query, t->scale);
    read_tile(&w, w.grad, w.grad_columns, g.out, 1);
    float along[w.columns];
    for (ptrdiff_t c = 0; c < w.columns; c++) {
        const ptrdiff_t at = head_of(&w, c);
        Vector sum = {0};
        for (ptrdiff_t k = 0; k < t->size; k += LANES)
            sum += load(w.grad + c * t->size + k) * load(t->out + at * t->size + k);
        along[c] = sum_lanes(sum);
        w.tops[c] = c % TILE < w.count ? t->softmax[2 * at] : 0;
        w.totals[c] = t->softmax[2 * at + 1];
    }
    while (next_chunk(&w)) {
        across(&w, w.scores, w.keys, w.query_columns);
        across(&w, w.slopes, w.values, w.grad_columns);
        for (ptrdiff_t j = 0; j < w.keys_held; j++)
            for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
                const Vector weight = exponential(score_at(&w, j, c) - load(w.tops + c)) * load(w.totals + c);
                float *slope = w.slopes + j * w.columns + c;
                store(w.scores + j * w.columns + c, weight, false);
                store(slope, weight * (load(slope) - load(along + c)), false);
            }
        mix(&w, w.keys, w.slopes);
        hand_back(&w, g.value, w.scores, w.grad);
        hand_back(&w, g.key, w.slopes, w.query);
    }
    for (ptrdiff_t c = 0; c < w.columns; c++) along[c] = t->scale;
    write_tile(&w, g.query, along);
}

static int attend_tree(TreeAttention t, int threads) {
    const ptrdiff_t floats = scratch_floats(&t), tiles = (t.queries + TILE - 1) / TILE;
    float *scratch = aligned_alloc(64, threads * floats * sizeof(float));
    if (!scratch) return 0;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (ptrdiff_t head = 0; head < t.key_heads; head++)
        for (ptrdiff_t tile = 0; tile < tiles; tile++)
            forward_tile(&t, head, tile * TILE, scratch + omp_get_thread_num() * floats);
    free(scratch);
    return 1;
}

static int attend_tree_backward(TreeAttention t, TreeGradients g, int threads) {
    const ptrdiff_t floats = scratch_floats(&t), area = t.keys * t.key_heads * t.size;
    float *scratch = aligned_alloc(64, threads * floats * sizeof(float));
    if (!scratch) return 0;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (ptrdiff_t head = 0; head < t.key_heads; head++)
        for (ptrdiff_t share = 0; share < g.shares; share++) {
            TreeGradients own = {g.out, g.query, g.key + share * area, g.value + share * area};
            for (ptrdiff_t first = share * TILE; first < t.queries; first += g.shares * TILE)
                backward_tile(&t, own, head, first, scratch + omp_get_thread_num() * floats);
        }
    free(scratch);
    return 1;
}
