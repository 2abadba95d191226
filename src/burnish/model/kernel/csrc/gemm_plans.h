/* How a product is cut into tiles and shared among threads. Compiled once for each instruction set.
 *
 * Threads divide the output and never the depth, and the depth is cut by shape alone, so each element
 * is summed in the same order whatever the thread count.
 */
#pragma once

#include <omp.h>
#include <string.h>

#include "gemm_tiles.h"
#if LANES == 16
#include "gemm_quads.h"
#include "gemm_tall.h"
#endif

enum {
    BLOCK_ROWS = 48,           /* rows of a that share a panel of b while it is in cache; whole tiles */
    BLOCK_DEPTH = 640,         /* a block of a and a panel of b this deep fit in L2 together */
    STREAM_DEPTH = 16,         /* rows of b read side by side, few enough for the hardware prefetcher */
    STREAM_ROWS = 32,          /* up to here, packing a row-major b costs more than it saves */
    SWAP_ROWS = 256,           /* up to here, so does packing a column-major b */
    SWAP_FLOATS = 1 << 17,     /* packed activations that stay in L2 while the weights stream by */
    WORK_PER_THREAD = 1 << 18, /* multiply-adds that repay waking a thread */
};

/* Copies [depth, columns] of b into contiguous rows, padded with zeros to whole vectors. */
static TARGET Matrix pack(float *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns) {
    ptrdiff_t width = round_up(columns, LANES);
    if (width != columns) memset(to, 0, depth * width * sizeof(float));
    if (b.column_stride == 1) copy(to, width, b.data, b.row_stride, depth, columns, false);
    else transpose(to, width, b.data, b.column_stride, columns, depth, false);
    return (Matrix){to, width, 1};
}

/* At most BLOCK_ROWS x PANEL of a product. A ragged or transposed c is written through a buffer. */
static TARGET void multiply_block(Product p, bool transpose_c) {
    if (!transpose_c && p.columns % LANES == 0) {
        multiply_panel(&p);
        return;
    }
    _Alignas(64) float buffer[BLOCK_ROWS * PANEL];
    multiply_panel(&(Product){p.rows, p.columns, p.depth, p.a, p.b, buffer, PANEL, false});
    if (transpose_c) transpose(p.c, p.c_stride, buffer, PANEL, p.rows, p.columns, p.accumulate);
    else copy(p.c, p.c_stride, buffer, PANEL, p.rows, p.columns, p.accumulate);
}

INLINE float *cell(Product p, ptrdiff_t row, ptrdiff_t column, bool transpose_c) {
    return p.c + (transpose_c ? column * p.c_stride + row : row * p.c_stride + column);
}

/* A product whose b fits the scratch space: the threads pack b together, then share out blocks of c. */
static TARGET void multiply_slab(Product p, bool transpose_c, float *packed_b) {
    const ptrdiff_t panels = ceil_div(p.columns, PANEL), blocks = ceil_div(p.rows, BLOCK_ROWS);
    const ptrdiff_t pack_depth = p.b.column_stride == 1 ? STREAM_DEPTH : 8 * LINE_FLOATS;
#pragma omp for collapse(2) schedule(static)
    for (ptrdiff_t k = 0; k < p.depth; k += pack_depth)
        for (ptrdiff_t j = 0; j < p.columns; j += PANEL) {
            ptrdiff_t columns = min(PANEL, p.columns - j);
            pack(packed_b + j * p.depth + k * round_up(columns, LANES), starting_at(p.b, k, j),
                 min(pack_depth, p.depth - k), columns);
        }

    /* Blocks are split by columns too when there are too few to keep every thread busy. */
    const ptrdiff_t span = PANEL * ceil_div(panels, ceil_div(6 * omp_get_num_threads(), blocks));
#pragma omp for collapse(2) schedule(guided)
    for (ptrdiff_t start = 0; start < p.columns; start += span)
        for (ptrdiff_t i = 0; i < p.rows; i += BLOCK_ROWS) {
            _Alignas(64) float packed_a[BLOCK_DEPTH * BLOCK_ROWS];
            ptrdiff_t rows = min(BLOCK_ROWS, p.rows - i);
            Matrix a = starting_at(p.a, i, 0);
            if (a.column_stride != 1) a = pack(packed_a, a, rows, p.depth);
            for (ptrdiff_t j = start; j < min(start + span, p.columns); j += PANEL) {
                ptrdiff_t columns = min(PANEL, p.columns - j);
                Matrix b = {packed_b + j * p.depth, round_up(columns, LANES), 1};
                float *c = cell(p, i, j, transpose_c);
                multiply_block((Product){rows, columns, p.depth, a, b, c, p.c_stride, p.accumulate}, transpose_c);
            }
        }
}

/* Any product. Only an `a` with contiguous rows, which is not packed, may go deeper than BLOCK_DEPTH. */
static TARGET void multiply_packed(Product p, bool transpose_c, ptrdiff_t max_depth, float *scratch) {
    const ptrdiff_t depth = ceil_div(p.depth, ceil_div(p.depth, max_depth));
    const ptrdiff_t width = min(SCRATCH_FLOATS / depth / PANEL * PANEL, p.columns);
    for (ptrdiff_t j = 0; j < p.columns; j += width)
        for (ptrdiff_t k = 0; k < p.depth; k += depth) {
            Product slab = {p.rows, min(width, p.columns - j), min(depth, p.depth - k),
                            starting_at(p.a, 0, k), starting_at(p.b, k, j),
                            cell(p, 0, j, transpose_c), p.c_stride, p.accumulate || k > 0};
            multiply_slab(slab, transpose_c, scratch);
        }
}

/* x @ weight.T as (weight @ x.T).T: the few rows of x are packed, and the weight streams by once. */
static TARGET void multiply_swapped(Product p, float *scratch) {
    Product swapped = {p.columns, p.rows, p.depth, transposed(p.b), transposed(p.a), p.c, p.c_stride, p.accumulate};
    ptrdiff_t max_depth = SWAP_FLOATS / round_up(p.rows, PANEL);
    multiply_packed(swapped, true, max_depth > BLOCK_DEPTH ? max_depth : BLOCK_DEPTH, scratch);
}

/* x @ weight for a few rows of x: each thread sweeps its columns of the weight from top to bottom. */
static TARGET void multiply_streamed(Product p) {
    const ptrdiff_t span = round_up(ceil_div(p.columns, omp_get_num_threads()), PANEL);
    const ptrdiff_t start = span * omp_get_thread_num(), end = min(start + span, p.columns);
    for (ptrdiff_t k = 0; k < p.depth; k += STREAM_DEPTH)
        for (ptrdiff_t j = start; j < end; j += PANEL) {
            _Alignas(64) float padded[STREAM_DEPTH * PANEL];
            ptrdiff_t depth = min(STREAM_DEPTH, p.depth - k), columns = min(PANEL, end - j);
            Matrix a = starting_at(p.a, 0, k), b = starting_at(p.b, k, j);
            for (ptrdiff_t row = STREAM_DEPTH; row < 2 * STREAM_DEPTH; row++)
                for (ptrdiff_t line = 0; line < PANEL; line += LINE_FLOATS) prefetch(starting_at(b, row, line).data);
            if (columns % LANES) b = pack(padded, b, depth, columns);
            multiply_block((Product){p.rows, columns, depth, a, b, p.c + j, p.c_stride, p.accumulate || k > 0}, false);
        }
}

/* x @ weight.T for too few rows of x to fill a vector. */
static TARGET void multiply_dots(Product p) {
#pragma omp for schedule(static) nowait
    for (ptrdiff_t j = 0; j < p.columns; j += DOT_COLUMNS)
        switch (p.rows) {
        case 1: dot_tile(&p, j, 1); break;
        case 2: dot_tile(&p, j, 2); break;
        case 3: dot_tile(&p, j, 3); break;
        case 4: dot_tile(&p, j, 4); break;
        }
}

/* Every thread of the team runs this with the same arguments. */
static TARGET void multiply(Product p, float *scratch) {
    bool column_major_b = p.b.row_stride == 1;
    if (column_major_b && p.a.column_stride == 1 && p.rows <= DOT_ROWS) multiply_dots(p);
#if LANES == 16
    else if (column_major_b && p.a.column_stride == 1 && suits_quads(p)) multiply_quads(p, scratch);
    else if (column_major_b && p.a.column_stride == 1 && suits_tall(p)) multiply_tall(p);
#endif
    else if (column_major_b && p.rows <= min(SWAP_ROWS, p.columns)) multiply_swapped(p, scratch);
    else if (p.b.column_stride == 1 && p.rows <= STREAM_ROWS) multiply_streamed(p);
    else multiply_packed(p, false, BLOCK_DEPTH, scratch);
}

void GEMM(Product p, float *scratch, int threads) {
    /* Fewer rows than a vector holds take as long as a full one. The team is all threads or one,
     * because libgomp ends the threads that a smaller team leaves out. */
    double work = (double)(p.rows < LANES ? LANES : p.rows) * p.columns * p.depth;
#pragma omp parallel num_threads(threads) if (work >= 2 * WORK_PER_THREAD)
    multiply(p, scratch);
}

TARGET void SMALL_GEMM(Product p) {
    for (ptrdiff_t j = 0; j < p.columns; j += PANEL)
        multiply_panel(&(Product){p.rows, min(PANEL, p.columns - j), p.depth, p.a, starting_at(p.b, 0, j), p.c + j,
                                  p.c_stride, p.accumulate});
}
