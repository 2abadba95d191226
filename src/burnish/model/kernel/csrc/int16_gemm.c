/* Multiplies rounded operands. The threads share b, and each rounds the rows of a that it multiplies. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include <omp.h>
#include <string.h>

#include "int16.h"
#include "vector.h"

enum {
    TILE_ROWS = 4,
    FETCH_EVERY = 4,  /* pairs. Two words are fetched then, so two tiles fetch b's next block between them */
    FEWEST_ROWS = 32, /* that repay a thread's reading all of b */
    SCRATCH_WORDS = SCRATCH_FLOATS / INT16_PANEL,
    SLAB_WORDS = INT16_SLAB / INT16_BLOCK + INT16_SLAB / 2,
};

INLINE Matrix from(Matrix m, ptrdiff_t row, ptrdiff_t column) {
    return (Matrix){m.data + row * m.row_stride + column * m.column_stride, m.row_stride, m.column_stride};
}

/* totals += one pair of each of `rows` lines of a, by the same pair of a panel of b. */
INLINE void add_pair(__m256i totals[][2], const float *x, int rows, const Words *y) {
    const Vector left = load(y->of), right = load(y->of + LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
        /* Left to itself, the compiler regroups the sums, and then runs out of registers. */
        Vector pair = _mm256_broadcast_ss(x + r), product;
        __asm__("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
                : "+x"(totals[r][0]), "+x"(totals[r][1]), "+&x"(pair), "=&x"(product)
                : "x"(left), "x"(right));
    }
}

/* sums += `rows` lines of a block of a, from `first`, by a block of b. */
INLINE void multiply_tile(Words *sums, const Words *a, ptrdiff_t first, int rows, const Words *b, ptrdiff_t pairs,
                          const Words *ahead) {
    __m256i totals[TILE_ROWS][2] = {0};
    const float *x = a[1].of + first;
    const Words *y = b + 1, *end = y + pairs;
    _Pragma("GCC unroll 1") do {
        prefetch(ahead->of), prefetch(ahead[INT16_BLOCK / 4].of), ahead++;
        add_pair(totals, x, rows, y), add_pair(totals, x + INT16_PANEL, rows, y + 1);
        add_pair(totals, x + 2 * INT16_PANEL, rows, y + 2), add_pair(totals, x + 3 * INT16_PANEL, rows, y + 3);
        x += FETCH_EVERY * INT16_PANEL, y += FETCH_EVERY;
    } while (y != end);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) {
            const Vector scaled = _mm256_cvtepi32_ps(totals[r][v]) * a->of[first + r];
            float *to = sums[r].of + v * LANES;
            store(to, _mm256_fmadd_ps(scaled, load(b->of + v * LANES), load(to)), false);
        }
}

/* Moves finished rows to c, and leaves zeros. Done a tile at a time, the writing overlaps with the arithmetic. */
INLINE void hand_over(const Product *p, Words *sums, ptrdiff_t row, int rows) {
    float *c = p->c + row * p->c_stride;
    if (p->columns == INT16_PANEL) copy(c, p->c_stride, sums->of, INT16_PANEL, rows, INT16_PANEL, p->accumulate);
    else copy(c, p->c_stride, sums->of, INT16_PANEL, rows, p->columns, p->accumulate);
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = (Words){0};
}

INLINE void add_tile(const Product *p, Words *sums, size_t row, int rows, const Words *a, const Words *b,
                     ptrdiff_t pairs, bool is_last) {
    const size_t first = row % INT16_PANEL;
    if (is_last) UNROLLED for (int r = 0; r < rows; r++) prefetch(p->c + (row + r) * p->c_stride + INT16_PANEL);
    multiply_tile(sums + row, a, first, rows, b, pairs, b + 1 + pairs + first / TILE_ROWS * (pairs / FETCH_EVERY));
    if (is_last) hand_over(p, sums + row, row, rows);
}

/* A strip of a by a panel of b, for one slab. p gives the sizes and c. `sums` is zeros before and after. */
static TARGET __attribute__((noinline)) void multiply_panel(const Product *p, Words *sums, const Words *a,
                                                            const Words *b) {
    const ptrdiff_t panel = panel_words(p->depth);
    for (ptrdiff_t k = 0; k < p->depth; k += INT16_BLOCK) {
        const ptrdiff_t pairs = panel_words(min(INT16_BLOCK, p->depth - k)) - 1;
        const bool is_last = k + INT16_BLOCK >= p->depth;
        for (size_t i = 0; i < (size_t)p->rows; i += TILE_ROWS) {
            const Words *block = a + i / INT16_PANEL * panel;
            const size_t left = p->rows - i;
            if (left >= 4) add_tile(p, sums, i, 4, block, b, pairs, is_last);
            else if (left == 3) add_tile(p, sums, i, 3, block, b, pairs, is_last);
            else if (left == 2) add_tile(p, sums, i, 2, block, b, pairs, is_last);
            else add_tile(p, sums, i, 1, block, b, pairs, is_last);
        }
        a += 1 + pairs, b += 1 + pairs;
    }
}

/* Every thread of the team runs this and the next with the same arguments. */
static TARGET void round_slab(Words *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns) {
    const ptrdiff_t strips = round_up(ceil_div(columns, INT16_STRIP), omp_get_num_threads());
    const ptrdiff_t width = round_up(ceil_div(columns, strips), INT16_PANEL);
#pragma omp for schedule(static)
    for (ptrdiff_t j = 0; j < columns; j += width) {
        const Matrix lines = {from(b, 0, j).data, b.column_stride, b.row_stride};
        round_strip(to + j / INT16_PANEL * panel_words(depth), lines, min(width, columns - j), depth);
    }
}

/* Threads divide the rows. Where there are too few of those, they divide the columns. */
static TARGET void multiply_slab(Product p, const Words *b) {
    const ptrdiff_t threads = omp_get_num_threads();
    const ptrdiff_t spans = p.rows <= INT16_STRIP ? threads : ceil_div(threads, ceil_div(p.rows, FEWEST_ROWS));
    const ptrdiff_t strips = round_up(ceil_div(p.rows, INT16_STRIP), threads / spans);
    const ptrdiff_t height = round_up(ceil_div(p.rows, strips), TILE_ROWS);
    const ptrdiff_t span = round_up(ceil_div(p.columns, spans), INT16_PANEL);
#pragma omp for collapse(2) schedule(dynamic)
    for (ptrdiff_t i = 0; i < p.rows; i += height)
        for (ptrdiff_t start = 0; start < p.columns; start += span) {
            Words a[INT16_STRIP / INT16_PANEL * SLAB_WORDS], sums[INT16_STRIP];
            Product part = {min(height, p.rows - i), .depth = p.depth, .c_stride = p.c_stride, p.accumulate};
            memset(sums, 0, part.rows * sizeof(Words));
            round_strip(a, from(p.a, i, 0), part.rows, p.depth);
            for (ptrdiff_t j = start; j < min(start + span, p.columns); j += INT16_PANEL) {
                part.columns = min(INT16_PANEL, p.columns - j), part.c = p.c + i * p.c_stride + j;
                multiply_panel(&part, sums, a, b + j / INT16_PANEL * panel_words(p.depth));
            }
        }
}

TARGET void round_operand(Words *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns, int threads) {
#pragma omp parallel num_threads(threads)
    for (ptrdiff_t k = 0; k < depth; k += INT16_SLAB)
        round_slab(to + panel_words(k) * ceil_div(columns, INT16_PANEL), from(b, k, 0), min(INT16_SLAB, depth - k),
                   columns);
}

TARGET void gemm_int16(Product p, const Words *rounded, float *scratch, int threads) {
    const ptrdiff_t panels = ceil_div(p.columns, INT16_PANEL);
    const ptrdiff_t parts = rounded ? 1 : ceil_div(panels, SCRATCH_WORDS / panel_words(min(INT16_SLAB, p.depth)));
    const ptrdiff_t width = ceil_div(panels, parts) * INT16_PANEL;
#pragma omp parallel num_threads(threads)
    for (ptrdiff_t j = 0; j < p.columns; j += width)
        for (ptrdiff_t k = 0; k < p.depth; k += INT16_SLAB) {
            const Product slab = {p.rows, min(width, p.columns - j), min(INT16_SLAB, p.depth - k),
                                  from(p.a, 0, k), from(p.b, k, j), p.c + j, p.c_stride, p.accumulate || k > 0};
            if (!rounded) round_slab((Words *)scratch, slab.b, slab.depth, slab.columns);
            multiply_slab(slab, rounded ? rounded + panel_words(k) * panels : (Words *)scratch);
        }
}
