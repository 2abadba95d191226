/* A tile of queries in attention over a tree: which keys it meets, and its products with them.
 *
 * It meets only runs of keys that it sees, a chunk at a time and where they lie. Scores are laid out [key, query],
 * so that a softmax runs down whole vectors. Every product is one of gemm_tiles.h or of small_int16.h.
 */
#pragma once

#include <string.h>

#include "small_int16.h"
#include "tree.h"

enum { TILE = 16, CHUNK = 96 };
enum { LONGEST_GAP = 4 }; /* unseen keys that cost less to mask than to start a chunk after */

typedef struct {
    int first, count;
} Keys;

/* A key head's keys and values from a multiple of CHUNK, as the first tile to meet them has rounded them. */
typedef struct {
    Lines key_columns, value_columns, value_rows;
} Rounded;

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
    Rounded *rounded;                         /* NULL, unless the products are in int16 */
    Lines rounded_query, rounded_grad, rounded_grad_columns;
    float *room_for_weights, *room_for_tile, *room_for_keys; /* to round them in */
} Tile;

/* The forward pass holds the scores of a chunk of keys, and the backward pass those of all. */
INLINE ptrdiff_t scratch_floats(const TreeAttention *t, ptrdiff_t keys) {
    const ptrdiff_t columns = t->repeats * TILE;
    const ptrdiff_t rooms = 3 * room_for(columns, t->size) + 3 * ceil_div(keys, CHUNK) * room_for(CHUNK, t->size);
    return columns * (2 * keys + 6 * t->size + 3) + round_up(2 * keys, LINE_FLOATS) + room_for(CHUNK, columns) + rooms;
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
    w->chunks = (Keys *)carve(&scratch, round_up(2 * keys, LINE_FLOATS));
    w->room_for_weights = carve(&scratch, room_for(CHUNK, columns));
    w->room_for_tile = carve(&scratch, 3 * room_for(columns, t->size)), w->room_for_keys = scratch, w->rounded = NULL;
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

/* From now on, the products with the query and the gradient that have been read are in int16. */
INLINE void round_tile(Tile *w, Rounded *keys) {
    const ptrdiff_t size = w->t->size, n = w->columns, each = room_for(n, size);
    float *room = w->room_for_tile;
    w->rounded_query = round_columns(room, (Matrix){w->query, size, 1}, size, n);
    w->rounded_grad = round_columns(room + each, (Matrix){w->grad, size, 1}, size, n);
    w->rounded_grad_columns = round_columns(room + 2 * each, (Matrix){w->grad_columns, n, 1}, n, size);
    w->rounded = keys;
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

/* Finds the next keys that some query sees. False when there are none left.
 * They start at an even place, since integers go in pairs, and in int16 they lie within one that is `Rounded`. */
INLINE bool next_chunk(Tile *w) {
    const TreeAttention *t = w->t;
    const ptrdiff_t end = t->places[w->first + w->count - 1] + 1;
    ptrdiff_t first = round_up(w->chunk.first + w->chunk.count, 2), held = 0;
    while (first < end && t->spans[3 * first + 1] <= w->earliest) first++; /* Most are of other branches. */
    for (ptrdiff_t key = first -= first % 2; key < end && key - first - held <= LONGEST_GAP; key++) {
        if (key == first + CHUNK - (w->rounded ? first % CHUNK : 0)) break;
        const int *span = t->spans + 3 * key;
        Integers any = {0};
        UNROLLED for (int v = 0; v < TILE / LANES; v++) {
            const Integers enters = ((Integers *)w->enters)[v], distances = ((Integers *)w->positions)[v] - span[2];
            any |= w->seen[key - first][v] = (enters >= span[0]) & (enters < span[1]) & (distances < t->window);
        }
        if (is_any_negative(any)) held = key + 1 - first;
        else if (!held && key % 2) first = key + 1;
    }
    w->chunk = (Keys){first, held};
    return held;
}

/* The chunk's rows of keys, of values or of their gradient. */
INLINE Matrix chunk_of(const Tile *w, const float *array) {
    const TreeAttention *t = w->t;
    return (Matrix){array + (w->chunk.first * t->key_heads + w->head) * t->size, t->key_heads * t->size, 1};
}

/* A query's slopes sum to 0, so nothing that all keys share is in its gradient. But a large bias would be in the
 * error of rounding. So this takes the mean of the first keys from `count` of the head's `keys`. */
INLINE Matrix centred(const TreeAttention *t, float *to, Matrix keys, ptrdiff_t first, ptrdiff_t count) {
    const ptrdiff_t averaged = min(CHUNK, t->keys);
    for (ptrdiff_t k = 0; k < t->size; k += LANES) {
        Vector mean = {0};
        for (ptrdiff_t j = 0; j < averaged; j++) mean += load(starting_at(keys, j, k).data);
        mean /= (float)averaged;
        for (ptrdiff_t j = 0; j < count; j++)
            store(to + j * t->size + k, load(starting_at(keys, first + j, k).data) - mean, false);
    }
    return (Matrix){to, t->size, 1};
}

/* Those that the chunk lies within. */
INLINE const Rounded *rounded_keys(const Tile *w) {
    const TreeAttention *t = w->t;
    const ptrdiff_t number = w->chunk.first / CHUNK, before = w->chunk.first % CHUNK, each = room_for(CHUNK, t->size);
    Rounded *r = w->rounded + number;
    if (r->key_columns.pairs) return r;
    const ptrdiff_t count = min(CHUNK, t->keys - number * CHUNK);
    const Matrix values = starting_at(chunk_of(w, t->value), -before, 0);
    float *room = w->room_for_keys + 3 * number * each;
    const Matrix keys = starting_at(chunk_of(w, t->key), -w->chunk.first, 0);
    /* The values' room is still free. */
    r->key_columns = round_columns(room, centred(t, room + each, keys, number * CHUNK, count), t->size, count);
    r->value_columns = round_columns(room + each, values, t->size, count);
    r->value_rows = round_rows(room + 2 * each, values, count, t->size);
    return r;
}

/* to [keys, columns] = chunk [keys, size] @ by [size, columns] */
INLINE void across(const Tile *w, float *to, const float *array, const float *by) {
    const ptrdiff_t n = w->columns;
    SMALL_GEMM((Product){w->chunk.count, n, w->t->size, chunk_of(w, array), {by, n, 1}, to, n, false});
}

/* The same of the values, by the gradient. */
INLINE void slope_weights(const Tile *w) {
    if (!w->rounded) return across(w, w->slopes, w->t->value, w->grad_columns);
    const Lines values = from_line(rounded_keys(w)->value_rows, w->chunk.first % CHUNK, 0);
    const ptrdiff_t n = w->columns;
    multiply_small(&(SmallProduct){values, w->rounded_grad_columns, w->chunk.count, n, w->slopes, n, false});
}

/* to [columns, size] += weights.T @ chunk [keys, size] */
INLINE void mix(const Tile *w, float *to, const float *weights, const float *array) {
    const ptrdiff_t keys = w->chunk.count, size = w->t->size, n = w->columns;
    if (!w->rounded) return SMALL_GEMM((Product){n, size, keys, {weights, 1, n}, chunk_of(w, array), to, size, true});
    const Lines a = round_columns(w->room_for_weights, (Matrix){weights, n, 1}, n, keys);
    const Lines b = array == w->t->key ? rounded_keys(w)->key_columns : rounded_keys(w)->value_columns;
    multiply_small(&(SmallProduct){a, from_line(b, 0, w->chunk.first % CHUNK / 2), n, size, to, size, true});
}

/* chunk [keys, size] += weights [keys, columns] @ rows [columns, size] */
INLINE void hand_back(const Tile *w, float *array, const float *weights, const float *rows, const Lines *rounded) {
    const ptrdiff_t keys = w->chunk.count, size = w->t->size, n = w->columns;
    const Matrix a = {weights, n, 1}, c = chunk_of(w, array);
    float *to = (float *)c.data;
    if (!w->rounded) return SMALL_GEMM((Product){keys, size, n, a, {rows, size, 1}, to, c.row_stride, true});
    const Lines lines = round_rows(w->room_for_weights, a, keys, n);
    multiply_small(&(SmallProduct){lines, *rounded, keys, size, to, c.row_stride, true});
}
