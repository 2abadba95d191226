/* x @ weight.T for up to 16 rows of x, in AVX-512.
 *
 * With one row of x a lane, each weight that is loaded would feed a single multiply-add, and the loads would
 * set the pace. Here a vector holds four rows by four steps of depth, and four weights load at once.
 */
#pragma once

#include <string.h>

#include "gemm_tiles.h"

enum { QUAD = 4, QUAD_COLUMNS = 6 };

INLINE bool suits_quads(Product p) {
    return p.rows <= LANES && p.depth % QUAD == 0 && p.depth * LANES <= SCRATCH_FLOATS;
}

/* Up to QUAD_COLUMNS columns of p from `first`. `x` is [depth / QUAD, vectors * QUAD rows, QUAD]. */
INLINE void quad_tile(const Product *p, const float *x, ptrdiff_t first, int vectors) {
    const ptrdiff_t columns = min(QUAD_COLUMNS, p->columns - first);
    const float *next = starting_at(p->b, 0, first + 2 * QUAD_COLUMNS).data;
    const float *weights[QUAD_COLUMNS];
    Vector sums[QUAD_COLUMNS][PANEL_VECTORS] = {0};
    UNROLLED for (int j = 0; j < QUAD_COLUMNS; j++)
        weights[j] = p->b.data + (first + min(j, columns - 1)) * p->b.column_stride;
    _Pragma("GCC unroll 1") for (ptrdiff_t k = 0; k < p->depth; k += QUAD, x += vectors * LANES) {
        /* A step uses a line and a half of weights. They are fetched two tiles ahead, into L2. */
        _mm_prefetch(next + k * QUAD_COLUMNS, _MM_HINT_T1);
        _mm_prefetch(next + k * QUAD_COLUMNS + QUAD * QUAD_COLUMNS / 2, _MM_HINT_T1);
        Vector rows[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) rows[v] = load(x + v * LANES);
        UNROLLED for (int j = 0; j < QUAD_COLUMNS; j++) {
            Vector quad = _mm512_broadcast_f32x4(_mm_loadu_ps(weights[j] + k));
            UNROLLED for (int v = 0; v < vectors; v++) sums[j][v] += quad * rows[v];
        }
    }
    _Alignas(64) float totals[QUAD_COLUMNS][LANES * QUAD];
    UNROLLED for (int j = 0; j < QUAD_COLUMNS; j++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            Vector pairs = sums[j][v] + _mm512_permute_ps(sums[j][v], _MM_SHUFFLE(1, 0, 3, 2));
            store(totals[j] + v * LANES, pairs + _mm512_permute_ps(pairs, _MM_SHUFFLE(2, 3, 0, 1)), false);
        }
    for (ptrdiff_t r = 0; r < p->rows; r++) {
        float *c = p->c + r * p->c_stride + first;
        UNROLLED for (int j = 0; j < QUAD_COLUMNS; j++)
            if (j < columns) c[j] = p->accumulate ? c[j] + totals[j][r * QUAD] : totals[j][r * QUAD];
    }
}

static TARGET void multiply_quads(Product p, float *scratch) {
    const ptrdiff_t rows = round_up(p.rows, QUAD);
#pragma omp for schedule(static)
    for (ptrdiff_t k = 0; k < p.depth; k += QUAD)
        for (ptrdiff_t r = 0; r < rows; r++)
            memcpy(scratch + k * rows + r * QUAD, starting_at(p.a, min(r, p.rows - 1), k).data, QUAD * sizeof(float));
#pragma omp for schedule(static) nowait
    for (ptrdiff_t j = 0; j < p.columns; j += QUAD_COLUMNS)
        switch (rows / QUAD) {
        case 1: quad_tile(&p, scratch, j, 1); break;
        case 2: quad_tile(&p, scratch, j, 2); break;
        case 3: quad_tile(&p, scratch, j, 3); break;
        case 4: quad_tile(&p, scratch, j, 4); break;
        }
}
