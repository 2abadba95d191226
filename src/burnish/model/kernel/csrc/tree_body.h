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

/* One thread's work on one tile and one key head. A column is a query's repeat: [repeat, TILE]. */
typedef struct {
    const TreeAttention *t;
    ptrdiff_t head, first, count, columns;
    int enters[TILE], positions[TILE];
    ptrdiff_t first_key, keys_held;
    Integers seen[CHUNK][TILE / LANES];
    float *scores, *slopes;              /* [CHUNK, columns] */
    float *query, *grad, *results;       /* [columns, size] */
    float *query_columns, *grad_columns; /* [size, columns] */
    float *tops, *totals;                /* [columns] */
} Tile;

static ptrdiff_t scratch_floats(const TreeAttention *t) { return t->repeats * TILE * (2 * CHUNK + 5 * t->size + 2); }

INLINE float *carve(float **from, ptrdiff_t floats) { return (*from += floats) - floats; }

INLINE const int *span_of_query(const TreeAttention *t, ptrdiff_t query) {
    return t->spans + 3 * (t->keys - t->queries + query);
}

INLINE void open_tile(Tile *w, const TreeAttention *t, ptrdiff_t head, ptrdiff_t first, float *scratch) {
    const ptrdiff_t columns = t->repeats * TILE, area = columns * t->size;
    w->t = t, w->head = head, w->first = first, w->columns = columns, w->first_key = w->keys_held = 0;
    w->count = min(TILE, t->queries - first);
    /* A short tile repeats its last query. */
    for (ptrdiff_t i = 0; i < TILE; i++) {
        const int *span = span_of_query(t, first + min(i, w->count - 1));
        w->enters[i] = span[0], w->positions[i] = span[2];
    }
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

/* Each row of the results, times its factor. */
INLINE void write_tile(const Tile *w, float *to, const float *factors) {
    const ptrdiff_t size = w->t->size;
    for (ptrdiff_t c = 0; c < w->columns; c++)
        for (ptrdiff_t k = 0; k < size && c % TILE < w->count; k += LANES)
            store(to + head_of(w, c) * size + k, load(w->results + c * size + k) * factors[c], false);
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
    const ptrdiff_t end = t->keys - t->queries + w->first + w->count;
    ptrdiff_t first = w->first_key + w->keys_held, held = 0;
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
    w->first_key = first, w->keys_held = held;
    return held;
}

/* The chunk's rows of keys, of values or of their gradient. */
INLINE Matrix chunk_of(const Tile *w, const float *array) {
    const TreeAttention *t = w->t;
    return (Matrix){array + (w->first_key * t->key_heads + w->head) * t->size, t->key_heads * t->size, 1};
}

/* to [keys, columns] = chunk [keys, size] @ by [size, columns] */
INLINE void across(const Tile *w, float *to, const float *array, const float *by) {
    const ptrdiff_t n = w->columns;
    SMALL_GEMM((Product){w->keys_held, n, w->t->size, chunk_of(w, array), {by, n, 1}, to, n, false});
}

/* results [columns, size] += weights.T @ chunk [keys, size] */
INLINE void mix(const Tile *w, const float *weights, const float *array) {
    const ptrdiff_t size = w->t->size, n = w->columns;
    SMALL_GEMM((Product){n, size, w->keys_held, {weights, 1, n}, chunk_of(w, array), w->results, size, true});
}

/* chunk [keys, size] += weights [keys, columns] @ rows [columns, size] */
INLINE void hand_back(const Tile *w, float *array, const float *weights, const float *rows) {
    const ptrdiff_t size = w->t->size, n = w->columns;
    const Matrix c = chunk_of(w, array);
    SMALL_GEMM((Product){w->keys_held, size, n, {weights, n, 1}, {rows, size, 1}, (float *)c.data, c.row_stride, true});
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
    for (ptrdiff_t fetched = 0; next_chunk(&w);) {
        across(&w, w.scores, t->key, w.query_columns);
        for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
            Vector top = load(w.tops + c), total = {0};
            for (ptrdiff_t j = 0; j < w.keys_held; j++) top = larger(top, score_at(&w, j, c));
            for (ptrdiff_t j = 0; j < w.keys_held; j++) {
                if (j % 2 && fetched < w.columns)
                    fetch_column(&w, t->out, fetched, 0), fetch_column(&w, t->query, fetched++, 1);
                const Vector weight = exponential(score_at(&w, j, c) - top);
                store(w.scores + j * w.columns + c, weight, false);
                total += weight;
            }
            const Vector shrink = exponential(load(w.tops + c) - top);
            store(w.totals + c, load(w.totals + c) * shrink + total, false);
            store(w.tops + c, top, false);
            for (int lane = 0; lane < LANES; lane++) scale_row(w.results + (c + lane) * t->size, t->size, shrink[lane]);
        }
        mix(&w, w.scores, t->value);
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
    for (ptrdiff_t fetched = 0; next_chunk(&w);) {
        across(&w, w.scores, t->key, w.query_columns);
        across(&w, w.slopes, t->value, w.grad_columns);
        for (ptrdiff_t j = 0; j < w.keys_held; j++) {
            if (fetched < w.columns) {
                fetch_column(&w, g.query, fetched, 0), fetch_column(&w, t->query, fetched, 1);
                fetch_column(&w, g.out, fetched, 1), fetch_column(&w, t->out, fetched++, 1);
            }
            for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
                const Vector weight = exponential(score_at(&w, j, c) - load(w.tops + c)) * load(w.totals + c);
                float *slope = w.slopes + j * w.columns + c;
                store(w.scores + j * w.columns + c, weight, false);
                store(slope, weight * (load(slope) - load(along + c)), false);
            }
        }
        mix(&w, w.slopes, t->key);
        hand_back(&w, g.value, w.scores, w.grad);
        hand_back(&w, g.key, w.slopes, w.query);
    }
    for (ptrdiff_t c = 0; c < w.columns; c++) along[c] = t->scale;
    write_tile(&w, g.query, along);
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
    const ptrdiff_t floats = scratch_floats(&t);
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
    const ptrdiff_t floats = scratch_floats(&t), area = t.keys * t.key_heads * t.size;
    float *scratch = aligned_alloc(64, (threads * floats + 2 * (g.shares - 1) * area) * sizeof(float));
    if (!scratch) return 0;
    float *const later_sums = scratch + threads * floats; /* [shares - 1, 2, area]. The first share's are g's own. */
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(static)
        for (ptrdiff_t share = 0; share < g.shares; share++)
            for (ptrdiff_t head = 0; head < t.key_heads; head++) {
                TreeGradients own = g;
                if (share) own.key = later_sums + 2 * (share - 1) * area, own.value = own.key + area;
                for (ptrdiff_t at = head * t.size; at < area; at += t.key_heads * t.size)
                    memset(own.key + at, 0, t.size * sizeof(float)), memset(own.value + at, 0, t.size * sizeof(float));
                const ptrdiff_t end = start_of_share(&t, share + 1, g.shares);
                for (ptrdiff_t first = start_of_share(&t, share, g.shares); first < end; first += TILE)
                    backward_tile(&t, own, head, first, scratch + omp_get_thread_num() * floats);
            }
#pragma omp for schedule(static) nowait
        for (ptrdiff_t at = 0; at < area; at += LANES)
            for (const float *sums = later_sums; sums < later_sums + 2 * (g.shares - 1) * area; sums += 2 * area)
                store(g.key + at, load(sums + at), true), store(g.value + at, load(sums + area + at), true);
    }
    free(scratch);
    return 1;
}
