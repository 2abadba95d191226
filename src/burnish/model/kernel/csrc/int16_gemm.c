/* Multiplies rounded operands. The threads share b, and each rounds the rows of a that it multiplies. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include <omp.h>

#include "int16.h"
#include "vector.h"

enum {
    WHOLE_TILES = 8,  /* rows */
    FEWEST_ROWS = 32, /* that repay a thread's reading all of b */
    SCRATCH_WORDS = SCRATCH_FLOATS / INT16_PANEL,
    SLAB_WORDS = INT16_SLAB / INT16_BLOCK + INT16_SLAB / 2,
};

/* Every thread of the team runs this and the next with the same arguments. */
static TARGET void round_slab(Strips by, Words *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns) {
    const ptrdiff_t strips = round_up(ceil_div(columns, INT16_STRIP), omp_get_num_threads());
    const ptrdiff_t width = round_up(ceil_div(columns, strips), INT16_PANEL);
#pragma omp for schedule(static)
    for (ptrdiff_t j = 0; j < columns; j += width) {
        const Matrix lines = transposed(starting_at(b, 0, j));
        by.round(to + j / INT16_PANEL * panel_words(depth), lines, min(width, columns - j), depth);
    }
}

/* Threads divide the rows. Where there are too few of those, they divide the columns. */
static TARGET void multiply_slab(Strips by, Product p, const Words *b) {
    const ptrdiff_t threads = omp_get_num_threads();
    const ptrdiff_t spans = p.rows <= INT16_STRIP ? threads : ceil_div(threads, ceil_div(p.rows, FEWEST_ROWS));
    const ptrdiff_t strips = round_up(ceil_div(p.rows, INT16_STRIP), threads / spans);
    const ptrdiff_t height = round_up(ceil_div(p.rows, strips), WHOLE_TILES);
    const ptrdiff_t span = round_up(ceil_div(p.columns, spans), INT16_PANEL);
#pragma omp for collapse(2) schedule(dynamic)
    for (ptrdiff_t i = 0; i < p.rows; i += height)
        for (ptrdiff_t start = 0; start < p.columns; start += span) {
            Words a[INT16_STRIP / INT16_PANEL * SLAB_WORDS];
            Product part = p;
            part.rows = min(height, p.rows - i), part.columns = min(span, p.columns - start);
            part.c += i * p.c_stride + start;
            by.round(a, starting_at(p.a, i, 0), part.rows, p.depth);
            by.multiply(part, a, b + start / INT16_PANEL * panel_words(p.depth));
        }
}

TARGET void round_operand(Strips by, Words *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns, int threads) {
#pragma omp parallel num_threads(threads)
    for (ptrdiff_t k = 0; k < depth; k += INT16_SLAB)
        round_slab(by, to + panel_words(k) * ceil_div(columns, INT16_PANEL), starting_at(b, k, 0),
                   min(INT16_SLAB, depth - k), columns);
}

TARGET void gemm_int16(Strips by, Product p, const Words *rounded, float *scratch, int threads) {
    const ptrdiff_t panels = ceil_div(p.columns, INT16_PANEL);
    const ptrdiff_t parts = rounded ? 1 : ceil_div(panels, SCRATCH_WORDS / panel_words(min(INT16_SLAB, p.depth)));
    const ptrdiff_t width = ceil_div(panels, parts) * INT16_PANEL;
#pragma omp parallel num_threads(threads)
    for (ptrdiff_t j = 0; j < p.columns; j += width)
        for (ptrdiff_t k = 0; k < p.depth; k += INT16_SLAB) {
            const Product slab = {p.rows, min(width, p.columns - j), min(INT16_SLAB, p.depth - k),
                                  starting_at(p.a, 0, k), starting_at(p.b, k, j), p.c + j, p.c_stride,
                                  p.accumulate || k > 0};
            if (!rounded) round_slab(by, (Words *)scratch, slab.b, slab.depth, slab.columns);
            multiply_slab(by, slab, rounded ? rounded + panel_words(k) * panels : (Words *)scratch);
        }
}
