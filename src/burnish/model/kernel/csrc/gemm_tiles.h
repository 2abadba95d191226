/* The inner loops: pieces of a product small enough to be summed in registers. */
#pragma once

#include "gemm.h"
#include "vector.h"

enum {
    PANEL = PANEL_VECTORS * LANES, /* columns of b that one tile spans */
    MAX_TILE_ROWS = 8,
    DOT_ROWS = 4,
};

/* sums += (one column of a) x (one row of b) */
INLINE void add_outer_product(Vector sums[][PANEL_VECTORS], const float *const a_rows[], ptrdiff_t a_offset,
                              const float *b_row, int height, int vectors) {
    Vector b[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) b[v] = load(b_row + v * LANES);
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += a_rows[r][a_offset] * b[v];
}

/* Up to `height` rows of p from `first`. Elements of a are broadcast, so a is read where it lies. */
INLINE void multiply_tile(const Product *p, ptrdiff_t first, int height, int vectors) {
    const ptrdiff_t rows = min(height, p->rows - first), depth = p->depth, b_stride = p->b.row_stride;
    const ptrdiff_t c_stride = p->c_stride;
    const bool accumulate = p->accumulate;
    const float *a_rows[MAX_TILE_ROWS], *b = p->b.data;
    float *c = p->c + first * c_stride;
    Vector sums[MAX_TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int r = 0; r < height; r++) {
        /* A short tile repeats its last row, and drops the repeats when it stores. */
        a_rows[r] = p->a.data + (first + min(r, rows - 1)) * p->a.row_stride;
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[r][v] = (Vector){0};
            prefetch(c + r * c_stride + v * LANES);
        }
    }
    ptrdiff_t k = 0;
    if (p->a.column_stride == 1) {
        /* Each step fetches its share of the next tile's rows, so memory and arithmetic overlap.
         * Rows with no gap between them are fetched in address order, which memory serves fastest. */
        const int steps = LINE_FLOATS / MAX_TILE_ROWS;
        const bool gapless = p->a.row_stride == depth;
        const ptrdiff_t hop = gapless ? steps * height : p->a.row_stride;
        const float *next = a_rows[0] + height * p->a.row_stride;
        while (k + LINE_FLOATS <= depth) {
            const float *ahead = next + (gapless ? k * height : k);
            _Pragma("GCC unroll 1") for (int line = 0; line < MAX_TILE_ROWS; line++, ahead += hop) {
                prefetch(ahead);
                UNROLLED for (int i = 0; i < steps; i++, k++, b += b_stride)
                    add_outer_product(sums, a_rows, k, b, height, vectors);
            }
        }
    }
    for (const ptrdiff_t a_step = p->a.column_stride; k < depth; k++, b += b_stride)
        add_outer_product(sums, a_rows, k * a_step, b, height, vectors);
    UNROLLED for (int r = 0; r < height; r++, c += c_stride)
        if (r < rows) {
            UNROLLED for (int v = 0; v < vectors; v++) store(c + v * LANES, sums[r][v], accumulate);
        }
}

INLINE void multiply_tiles(const Product *p, int vectors) {
    const int height = vectors == PANEL_VECTORS ? 6 : MAX_TILE_ROWS;
    for (ptrdiff_t first = 0; first < p->rows; first += height) multiply_tile(p, first, height, vectors);
}

/* A product at most PANEL wide. Rows of b are contiguous; those of b and c are padded to whole vectors. */
static TARGET __attribute__((noinline)) void multiply_panel(const Product *p) {
    switch (ceil_div(p->columns, LANES)) {
    case 1: multiply_tiles(p, 1); break;
    case 2: multiply_tiles(p, 2); break;
#if PANEL_VECTORS == 4
    case 3: multiply_tiles(p, 3); break;
    case 4: multiply_tiles(p, 4); break;
#endif
    }
}

/* Up to DOT_COLUMNS columns of p from `first`, as dot products. Both operands are contiguous in depth. */
INLINE void dot_tile(const Product *p, ptrdiff_t first, int rows) {
    const ptrdiff_t columns = min(DOT_COLUMNS, p->columns - first);
    const float *next = starting_at(p->b, 0, first + DOT_COLUMNS).data;
    const float *b_columns[DOT_COLUMNS];
    Vector sums[DOT_ROWS][DOT_COLUMNS] = {0};
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++)
        b_columns[j] = p->b.data + (first + min(j, columns - 1)) * p->b.column_stride;
    ptrdiff_t k = 0;
    for (; k + LANES <= p->depth; k += LANES)
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
            prefetch(next + k * DOT_COLUMNS + j * LANES);
            Vector b = load(b_columns[j] + k);
            UNROLLED for (int r = 0; r < rows; r++) sums[r][j] += load(p->a.data + r * p->a.row_stride + k) * b;
        }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int j = 0; j < DOT_COLUMNS; j++)
            if (j < columns) {
                float sum = sum_lanes(sums[r][j]), *cell = p->c + r * p->c_stride + first + j;
                for (ptrdiff_t i = k; i < p->depth; i++) sum += p->a.data[r * p->a.row_stride + i] * b_columns[j][i];
                *cell = p->accumulate ? *cell + sum : sum;
            }
}
