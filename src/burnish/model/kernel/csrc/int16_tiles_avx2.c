/* A strip of rounded rows by rounded columns, with AVX2. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include <string.h>

#include "int16.h"
#include "vector.h"

enum {
    TILE_ROWS = 4,
    FETCH_EVERY = 4, /* pairs. Two words are fetched then, so two tiles fetch b's next block between them */
};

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
    const float *x = a[PAIRS].of + first;
    const Words *y = b + PAIRS, *end = y + pairs;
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
    multiply_tile(sums + row, a, first, rows, b, pairs, b + PAIRS + pairs + first / TILE_ROWS * (pairs / FETCH_EVERY));
    if (is_last) hand_over(p, sums + row, row, rows);
}

/* A strip of a by a panel of b, for one slab. p gives the sizes and c. `sums` is zeros before and after. */
static TARGET __attribute__((noinline)) void multiply_panel(const Product *p, Words *sums, const Words *a,
                                                            const Words *b, Upcoming *upcoming) {
    const ptrdiff_t panel = panel_words(p->depth);
    for (ptrdiff_t k = 0; k < p->depth; k += INT16_BLOCK) {
        const ptrdiff_t pairs = panel_words(min(INT16_BLOCK, p->depth - k)) - PAIRS;
        const bool is_last = k + INT16_BLOCK >= p->depth;
        for (size_t i = 0; i < (size_t)p->rows; i += TILE_ROWS) {
            const Words *block = a + i / INT16_PANEL * panel;
            const size_t left = p->rows - i;
            if (i % 16 == 0) fetch_some(upcoming); /* 16 rows of a panel are as much as 8 by 32. */
            if (left >= 4) add_tile(p, sums, i, 4, block, b, pairs, is_last);
            else if (left == 3) add_tile(p, sums, i, 3, block, b, pairs, is_last);
            else if (left == 2) add_tile(p, sums, i, 2, block, b, pairs, is_last);
            else add_tile(p, sums, i, 1, block, b, pairs, is_last);
        }
        a += PAIRS + pairs, b += PAIRS + pairs;
    }
}

TARGET void multiply_strip_avx2(Product p, const Words *a, const Words *b, Upcoming *upcoming) {
    Words sums[INT16_STRIP];
    memset(sums, 0, p.rows * sizeof(Words));
    for (ptrdiff_t left = p.columns; left > 0; left -= INT16_PANEL, p.c += INT16_PANEL, b += panel_words(p.depth)) {
        p.columns = min(INT16_PANEL, left);
        multiply_panel(&p, sums, a, b, upcoming);
    }
}
