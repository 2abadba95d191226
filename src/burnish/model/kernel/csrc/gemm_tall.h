/* x @ weight.T for many rows of x, in AVX-512.
 *
 * A thread packs a few rows of the weight, and runs every row of x past them. Meanwhile it fetches the rows
 * that it will pack next, so that it never waits for main memory.
 */
#pragma once

#include <omp.h>

#include "gemm_tiles.h"

enum {
    TALL_ROWS = 128,
    TALL_HEIGHT = 8, /* by TALL_VECTORS: per multiply-add, a quarter less of b comes from L2 than with 6 x 4 */
    TALL_VECTORS = 3,
    TALL_PANEL = TALL_VECTORS * LANES,
    TALL_COLUMNS = 2 * TALL_PANEL,
    TALL_DEPTH = 640,
    FETCH_EVERY = 32, /* steps of depth */
};

INLINE bool suits_tall(Product p) { return p.rows >= TALL_ROWS && p.columns % LANES == 0; }

/* Rows that are brought into L2 a line at a time. */
typedef struct {
    const float *row;
    ptrdiff_t stride, rows_left, length, at;
} Ahead;

INLINE void fetch(Ahead *ahead, int lines) {
    for (; lines > 0 && ahead->rows_left > 0; lines--) {
        _mm_prefetch(ahead->row + ahead->at, _MM_HINT_T1);
        if ((ahead->at += LINE_FLOATS) >= ahead->length) ahead->at = 0, ahead->row += ahead->stride, ahead->rows_left--;
    }
}

/* A product of at most TALL_HEIGHT rows, whose b is a packed panel. */
INLINE void tall_tile(const Product *p, Ahead *next_a, Ahead *next_b, int vectors) {
    const float *a_rows[TALL_HEIGHT], *b = p->b.data;
    Vector sums[TALL_HEIGHT][PANEL_VECTORS];
    UNROLLED for (int r = 0; r < TALL_HEIGHT; r++) {
        a_rows[r] = p->a.data + min(r, p->rows - 1) * p->a.row_stride;
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (Vector){0};
    }
    for (ptrdiff_t start = 0; start < p->depth; start += FETCH_EVERY) {
        if (start / FETCH_EVERY < TALL_HEIGHT) {
            UNROLLED for (int v = 0; v < vectors; v++)
                _mm_prefetch(p->c + start / FETCH_EVERY * p->c_stride + v * LANES, _MM_HINT_T1);
        }
        fetch(next_a, 8), fetch(next_b, 3);
        const ptrdiff_t end = min(p->depth, start + FETCH_EVERY);
        _Pragma("GCC unroll 2") for (ptrdiff_t k = start; k < end; k++, b += TALL_PANEL)
            add_outer_product(sums, a_rows, k, b, TALL_HEIGHT, vectors);
    }
    const Product out = *p;
    UNROLLED for (int r = 0; r < TALL_HEIGHT; r++)
        if (r < out.rows) {
            UNROLLED for (int v = 0; v < vectors; v++)
                store(out.c + r * out.c_stride + v * LANES, sums[r][v], out.accumulate);
        }
}

static TARGET __attribute__((noinline)) void tall_panel(const Product *p, Ahead *next_a, Ahead *next_b) {
    switch (p->columns / LANES) {
    case 1: tall_tile(p, next_a, next_b, 1); break;
    case 2: tall_tile(p, next_a, next_b, 2); break;
    case 3: tall_tile(p, next_a, next_b, 3); break;
    }
}

/* At most TALL_COLUMNS x TALL_DEPTH of the weight. */
static TARGET void tall_block(Product p, Ahead next_b) {
    _Alignas(64) float packed[TALL_COLUMNS * TALL_DEPTH];
    for (ptrdiff_t j = 0; j < p.columns; j += TALL_PANEL)
        for (ptrdiff_t k = 0; k < p.depth; k += 4 * LINE_FLOATS)
            transpose(packed + j * p.depth + k * TALL_PANEL, TALL_PANEL, starting_at(p.b, k, j).data,
                      p.b.column_stride, min(TALL_PANEL, p.columns - j), min(4 * LINE_FLOATS, p.depth - k), false);
    for (ptrdiff_t i = 0; i < p.rows; i += TALL_HEIGHT) {
        const ptrdiff_t after = i + TALL_HEIGHT;
        Ahead next_a = {starting_at(p.a, after, 0).data, p.a.row_stride, min(TALL_HEIGHT, p.rows - after), p.depth};
        for (ptrdiff_t j = 0; j < p.columns; j += TALL_PANEL) {
            Product tile = {min(TALL_HEIGHT, p.rows - i), min(TALL_PANEL, p.columns - j), p.depth,
                            starting_at(p.a, i, 0), {packed + j * p.depth, TALL_PANEL, 1},
                            p.c + i * p.c_stride + j, p.c_stride, p.accumulate};
            tall_panel(&tile, &next_a, &next_b);
        }
    }
}

/* Threads take turns at the blocks of columns. Where there are too few of those, they divide the rows too. */
static TARGET void multiply_tall(Product p) {
    const ptrdiff_t threads = omp_get_num_threads(), blocks = ceil_div(p.columns, TALL_COLUMNS);
    const ptrdiff_t height = round_up(ceil_div(p.rows, ceil_div(threads, blocks)), TALL_HEIGHT);
    const ptrdiff_t depth = ceil_div(p.depth, ceil_div(p.depth, TALL_DEPTH));
    for (ptrdiff_t turn = omp_get_thread_num(); turn < blocks * ceil_div(p.rows, height); turn += threads) {
        const ptrdiff_t i = turn / blocks * height, j = turn % blocks * TALL_COLUMNS;
        for (ptrdiff_t k = 0; k < p.depth; k += depth) {
            const ptrdiff_t next_k = k + depth < p.depth ? k + depth : 0;
            const ptrdiff_t next_j = next_k ? j : j + threads * TALL_COLUMNS;
            Ahead next_b = {starting_at(p.b, next_k, next_j).data, p.b.column_stride,
                            min(TALL_COLUMNS, p.columns - next_j), depth};
            Product block = {min(height, p.rows - i), min(TALL_COLUMNS, p.columns - j), min(depth, p.depth - k),
                             starting_at(p.a, i, k), starting_at(p.b, k, j),
                             p.c + i * p.c_stride + j, p.c_stride, p.accumulate || k > 0};
            tall_block(block, next_b);
        }
    }
}
