/* Attention over a tree of tokens, and its gradient.
 *
 * A tile of queries meets only runs of keys that it sees, a chunk at a time and where they lie. Scores are laid
 * out [key, query], so that a softmax runs down whole vectors, and every product is one of gemm_tiles.h.
 */
#pragma once

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "tree.h"
#include "vector_math.h"

enum { TILE = 16, CHUNK = 96 };
enum { LONGEST_GAP = 4 }; /* unseen keys that cost less to mask than to start a chunk after */
enum { TILE_COST = 32 };  /* what a query takes beside its keys, in keys */

typedef struct {
    int first, count;
} Keys;

/* One thread's work on one tile and one key head. A column is a query's repeat: [repeat, TILE]. */
typedef struct {
    const TreeAttention *t;
    ptrdiff_t head, first, count, columns;
    int enters[TILE], positions[TILE], earliest; /* the least of `enters` */
    Keys chunk;
    Integers seen[CHUNK][TILE / LANES];
    float *query, *grad, *mixed, *grad_query; /* [columns, size] */
    float *query_columns, *grad_columns;      /* [size, columns] */
    float *tops, *totals, *along;             /* [columns] */
    float *scores, *slopes;                   /* [chunk, columns], each with room for all the keys that are held */
    Keys *chunks;                             /* those that have been met */
} Tile;

/* The forward pass holds the scores of a chunk of keys, and the backward pass those of all. */
INLINE ptrdiff_t scratch_floats(const TreeAttention *t, ptrdiff_t keys) {
    return t->repeats * TILE * (2 * keys + 6 * t->size + 3) + round_up(2 * keys, LINE_FLOATS);
}

INLINE float *carve(float **from, ptrdiff_t floats) { return (*from += floats) - floats; }

INLINE const int *span_of_query(const TreeAttention *t, ptrdiff_t query) { return t->spans + 3 * t->places[query]; }

INLINE void open_tile(Tile *w, const TreeAttention *t, ptrdiff_t head, ptrdiff_t first, float *scratch,
                      ptrdiff_t keys) {
    const ptrdiff_t columns = t->repeats * TILE, area = columns * t->size;
    w->t = t, w->head = head, w->first = first, w->columns = columns, w->chunk = (Keys){0};
    w->count = min(TILE, t->queries - first);
    /* A short tile repeats its last query. */
    for (ptrdiff_t i = 0; i < TILE; i++) {
        const int *span = span_of_query(t, first + min(i, w->count - 1));
        w->enters[i] = span[0], w->positions[i] = span[2];
        w->earliest = i ? min(w->earliest, span[0]) : span[0];
    }
    w->query = carve(&scratch, area), w->grad = carve(&scratch, area);
    w->mixed = carve(&scratch, area), w->grad_query = carve(&scratch, area);
    w->query_columns = carve(&scratch, area), w->grad_columns = carve(&scratch, area);
    w->tops = carve(&scratch, columns), w->totals = carve(&scratch, columns), w->along = carve(&scratch, columns);
    w->scores = carve(&scratch, keys * columns), w->slopes = carve(&scratch, keys * columns);
    w->chunks = (Keys *)scratch;
    memset(w->mixed, 0, area * sizeof(float));
    /* Finite, since a query may see no key of the first chunks. */
    for (ptrdiff_t c = 0; c < columns; c++) w->tops[c] = -3e38f, w->totals[c] = 0;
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
#if LANES == 16
    for (ptrdiff_t c = 0; c < w->columns; c += LANES)
        for (ptrdiff_t k = 0; k < size; k += LANES) {
            Vector square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(rows + (c + i) * size + k);
            transpose_square(square);
            UNROLLED for (int i = 0; i < LANES; i++) store(columns + (k + i) * w->columns + c, square[i], false);
        }
#else
    transpose(columns, w->columns, rows, size, w->columns, size, false);
#endif
}

INLINE void write_tile(const Tile *w, float *to, const float *rows, float factor) {
    const ptrdiff_t size = w->t->size;
    for (ptrdiff_t c = 0; c < w->columns; c++)
        for (ptrdiff_t k = 0; k < size && c % TILE < w->count; k += LANES)
            store(to + head_of(w, c) * size + k, load(rows + c * size + k) * factor, false);
}

/* Fetches a column's row of `array`, in this tile or a later one. */
INLINE void fetch_column(const Tile *w, const float *array, ptrdiff_t column, ptrdiff_t tiles_on) {
    const TreeAttention *t = w->t;
    const float *row = array + (head_of(w, column) + tiles_on * TILE * t->key_heads * t->repeats) * t->size;
    for (ptrdiff_t k = 0; k < t->size; k += LINE_FLOATS) __builtin_prefetch(row + k, 0, 2);
}

/* Finds the next keys that some query sees. False when there are none left. */
INLINE bool next_chunk(Tile *w) {
    const TreeAttention *t = w->t;
    const ptrdiff_t end = t->places[w->first + w->count - 1] + 1;
    ptrdiff_t first = w->chunk.first + w->chunk.count, held = 0;
    while (first < end && t->spans[3 * first + 1] <= w->earliest) first++; /* Most are of other branches. */
    for (ptrdiff_t key = first; key < min(end, first + CHUNK) && key - first - held <= LONGEST_GAP; key++) {
        const int *span = t->spans + 3 * key;
        Integers any = {0};
        UNROLLED for (int v = 0; v < TILE / LANES; v++) {
            const Integers enters = ((Integers *)w->enters)[v], distances = ((Integers *)w->positions)[v] - span[2];
            any |= w->seen[key - first][v] = (enters >= span[0]) & (enters < span[1]) & (distances < t->window);
        }
        if (is_any_negative(any)) held = key + 1 - first;
        else if (!held) first++;
    }
    w->chunk = (Keys){first, held};
    return held;
}

/* The chunk's rows of keys, of values or of their gradient. */
INLINE Matrix chunk_of(const Tile *w, const float *array) {
    const TreeAttention *t = w->t;
    return (Matrix){array + (w->chunk.first * t->key_heads + w->head) * t->size, t->key_heads * t->size, 1};
}

/* to [keys, columns] = chunk [keys, size] @ by [size, columns] */
INLINE void across(const Tile *w, float *to, const float *array, const float *by) {
    const ptrdiff_t n = w->columns;
    SMALL_GEMM((Product){w->chunk.count, n, w->t->size, chunk_of(w, array), {by, n, 1}, to, n, false});
}

/* to [columns, size] += weights.T @ chunk [keys, size] */
INLINE void mix(const Tile *w, float *to, const float *weights, const float *array) {
    const ptrdiff_t size = w->t->size, n = w->columns;
    SMALL_GEMM((Product){n, size, w->chunk.count, {weights, 1, n}, chunk_of(w, array), to, size, true});
}

/* chunk [keys, size] += weights [keys, columns] @ rows [columns, size] */
INLINE void hand_back(const Tile *w, float *array, const float *weights, const float *rows) {
    const ptrdiff_t keys = w->chunk.count, size = w->t->size, n = w->columns;
    const Matrix c = chunk_of(w, array);
    SMALL_GEMM((Product){keys, size, n, {weights, n, 1}, {rows, size, 1}, (float *)c.data, c.row_stride, true});
}

INLINE Vector score_at(const Tile *w, ptrdiff_t key, ptrdiff_t column) {
    const Integers seen = w->seen[key][column % TILE / LANES];
    return where_negative(seen, load(w->scores + key * w->columns + column), everywhere(-INFINITY));
}

static TARGET void forward_tile(const TreeAttention *t, ptrdiff_t head, ptrdiff_t first, float *scratch) {
    Tile w;
    open_tile(&w, t, head, first, scratch, CHUNK);
    read_tile(&w, w.query, w.query_columns, t->query, t->scale);
    for (ptrdiff_t fetched = 0; next_chunk(&w);) {
        across(&w, w.scores, t->key, w.query_columns);
        for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
            Vector top = load(w.tops + c), total = {0};
            for (ptrdiff_t j = 0; j < w.chunk.count; j++) top = larger(top, score_at(&w, j, c));
            for (ptrdiff_t j = 0; j < w.chunk.count; j++) {
                if (j % 2 && fetched < w.columns)
                    fetch_column(&w, t->out, fetched, 0), fetch_column(&w, t->query, fetched++, 1);
                const Vector weight = exponential(score_at(&w, j, c) - top);
                store(w.scores + j * w.columns + c, weight, false);
                total += weight;
            }
            const Vector shrink = exponential(load(w.tops + c) - top);
            store(w.totals + c, load(w.totals + c) * shrink + total, false);
            store(w.tops + c, top, false);
            for (int lane = 0; lane < LANES; lane++) scale_row(w.mixed + (c + lane) * t->size, t->size, shrink[lane]);
        }
        mix(&w, w.mixed, w.scores, t->value);
    }
    for (ptrdiff_t c = 0; c < w.columns; c++) scale_row(w.mixed + c * t->size, t->size, 1 / w.totals[c]);
    write_tile(&w, t->out, w.mixed, 1);
}

/* Moves the scores and slopes on by so many keys. */
INLINE void pass_keys(Tile *w, ptrdiff_t keys) { w->scores += keys * w->columns, w->slopes += keys * w->columns; }

/* Holds the scores of all chunks, and the slopes of their weights. Returns how many keys that is. */
INLINE ptrdiff_t score_all(Tile *w) {
    ptrdiff_t keys = 0;
    for (Keys *chunk = w->chunks; next_chunk(w); keys += w->chunk.count, pass_keys(w, w->chunk.count)) {
        *chunk++ = w->chunk;
        across(w, w->scores, w->t->key, w->query_columns);
        for (ptrdiff_t c = 0; c < w->columns; c += LANES) {
            Vector top = load(w->tops + c);
            for (ptrdiff_t j = 0; j < w->chunk.count; j++) {
                const Vector score = score_at(w, j, c);
                store(w->scores + j * w->columns + c, score, false);
                top = larger(top, score);
            }
            store(w->tops + c, top, false);
        }
        across(w, w->slopes, w->t->value, w->grad_columns);
    }
    pass_keys(w, -keys);
    return keys;
}

/* Turns scores into weights. `totals` gets 1 over their sum, and `along` the mean slope under them. */
INLINE void weigh_all(Tile *w, TreeGradients g, ptrdiff_t keys) {
    for (ptrdiff_t c = 0, fetched = 0; c < w->columns; c += LANES) {
        const Vector top = load(w->tops + c);
        Vector total = {0}, along = {0};
        for (ptrdiff_t j = 0, at = c; j < keys; j++, at += w->columns) {
            if (j % 4 == 0 && fetched < w->columns) {
                if (w->t->out) fetch_column(w, w->t->out, fetched, 0);
                fetch_column(w, g.query, fetched, 0), fetch_column(w, g.out, fetched, 1);
                fetch_column(w, w->t->query, fetched++, 1);
            }
            const Vector weight = exponential(load(w->scores + at) - top);
            store(w->scores + at, weight, false);
            total += weight, along += weight * load(w->slopes + at);
        }
        store(w->totals + c, 1 / total, false), store(w->along + c, along / total, false);
    }
}

/* It needs nothing of the forward pass, which can therefore be left out where its result is known. */
static TARGET void backward_tile(const TreeAttention *t, TreeGradients g, ptrdiff_t head, ptrdiff_t first,
                                 float *scratch) {
    Tile w;
    open_tile(&w, t, head, first, scratch, t->keys);
    read_tile(&w, w.query, w.query_columns, t->query, t->scale);
    read_tile(&w, w.grad, w.grad_columns, g.out, 1);
    memset(w.grad_query, 0, w.columns * t->size * sizeof(float));
    ptrdiff_t keys = score_all(&w);
    weigh_all(&w, g, keys);
    for (; keys; keys -= w.chunk.count, pass_keys(&w, w.chunk.count)) {
        w.chunk = *w.chunks++;
        for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
            const Vector share = load(w.totals + c), along = load(w.along + c);
            for (ptrdiff_t j = 0, at = c; j < w.chunk.count; j++, at += w.columns) {
                const Vector weight = load(w.scores + at) * share;
                store(w.scores + at, weight, false);
                store(w.slopes + at, weight * (load(w.slopes + at) - along), false);
            }
        }
        if (t->out) mix(&w, w.mixed, w.scores, t->value);
        hand_back(&w, g.value, w.scores, w.grad);
        mix(&w, w.grad_query, w.slopes, t->key);
        hand_back(&w, g.key, w.slopes, w.query);
    }
    if (t->out) write_tile(&w, t->out, w.mixed, 1);
    write_tile(&w, g.query, w.grad_query, t->scale);
}

INLINE ptrdiff_t cost_of_tile(const TreeAttention *t, ptrdiff_t first) {
    ptrdiff_t farthest = 0;
    for (ptrdiff_t i = first; i < min(first + TILE, t->queries); i++)
        if (span_of_query(t, i)[2] > farthest) farthest = span_of_query(t, i)[2];
    return TILE_COST + min(farthest, t->window);
}

/* The first query of a share. Shares are even in work, and consecutive, as the threads' rows are in a product. */
static TARGET ptrdiff_t start_of_share(const TreeAttention *t, ptrdiff_t share, ptrdiff_t shares) {
    ptrdiff_t total = 0, first = 0;
    for (ptrdiff_t i = 0; i < t->queries; i += TILE) total += cost_of_tile(t, i);
    ptrdiff_t left = total * share / shares;
    for (; first < t->queries && 2 * left > cost_of_tile(t, first); first += TILE) left -= cost_of_tile(t, first);
    return first;
}

static TARGET int attend_tree(TreeAttention t, int threads) {
    const ptrdiff_t floats = scratch_floats(&t, CHUNK);
    float *scratch = aligned_alloc(64, threads * floats * sizeof(float));
    if (!scratch) return 0;
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (ptrdiff_t share = 0; share < threads; share++)
        for (ptrdiff_t head = 0; head < t.key_heads; head++) {
            const ptrdiff_t end = start_of_share(&t, share + 1, threads);
            for (ptrdiff_t first = start_of_share(&t, share, threads); first < end; first += TILE)
                forward_tile(&t, head, first, scratch + omp_get_thread_num() * floats);
        }
    free(scratch);
    return 1;
}

static TARGET int attend_tree_backward(TreeAttention t, TreeGradients g, int threads) {
    const ptrdiff_t floats = scratch_floats(&t, t.keys), area = t.keys * t.key_heads * t.size;
    float *scratch = aligned_alloc(64, (threads * floats + 2 * (g.shares - 1) * area) * sizeof(float));
    if (!scratch) return 0;
    float *const other_sums = scratch + threads * floats; /* [shares - 1, 2, area]. The last share's are g's own. */
    ptrdiff_t starts[g.shares + 1], reaches[g.shares]; /* A share adds to no key past its queries. */
    for (ptrdiff_t share = 0; share <= g.shares; share++) starts[share] = start_of_share(&t, share, g.shares);
    for (ptrdiff_t share = 0; share < g.shares; share++) {
        const ptrdiff_t end = starts[share + 1];
        reaches[share] = end < t.queries ? t.places[end] * t.key_heads * t.size : area;
    }
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(static)
        for (ptrdiff_t share = 0; share < g.shares; share++)
            for (ptrdiff_t head = 0; head < t.key_heads; head++) {
                TreeGradients own = g;
                if (share + 1 < g.shares) own.key = other_sums + 2 * share * area, own.value = own.key + area;
                for (ptrdiff_t at = head * t.size; at < reaches[share]; at += t.key_heads * t.size)
                    memset(own.key + at, 0, t.size * sizeof(float)), memset(own.value + at, 0, t.size * sizeof(float));
                for (ptrdiff_t first = starts[share]; first < starts[share + 1]; first += TILE)
                    backward_tile(&t, own, head, first, scratch + omp_get_thread_num() * floats);
            }
        for (ptrdiff_t share = 0; share + 1 < g.shares; share++) {
            const float *sums = other_sums + 2 * share * area;
#pragma omp for schedule(static)
            for (ptrdiff_t at = 0; at < reaches[share]; at += LANES)
                store(g.key + at, load(sums + at), true), store(g.value + at, load(sums + area + at), true);
        }
    }
    free(scratch);
    return 1;
}
