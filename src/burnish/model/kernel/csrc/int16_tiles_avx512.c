/* A strip of rounded rows by rounded columns, with AVX-512's instruction that multiplies pairs and adds them. */
#define TARGET __attribute__((target("avx512f,avx512vnni")))
#define LANES 16

#include "int16.h"
#include "vector.h"

enum { TILE_ROWS = 8, TILE_PANELS = 2 };

/* One block of the panels of b that a tile spans, and what the tiles on it share. */
typedef struct {
    const Words *b[TILE_PANELS];
    ptrdiff_t pairs;
    bool is_first, is_last;
    __mmask16 columns[TILE_PANELS];
    float *c;
} Block;

/* `rows` lines of a block of a, from `row`. A panel of a ends in zeros, so they may pass p's last.
 * For each pair it fetches a word of `ahead`, and of the next panel if it `is_alone`. The last block's sums go to c. */
INLINE void multiply_tile(const Product *p, const Block *block, Words (*sums)[TILE_PANELS], const Words *a, size_t row,
                          int rows, const Words *ahead, bool is_alone) {
    const float *steps = a->of + row % INT16_PANEL;
    const int wanted = block->is_last ? min(rows, p->rows - row) : 0;
    float *c = block->c + row * p->c_stride;
    for (int r = 0; r < wanted; r++)
        UNROLLED for (int v = 0; v < TILE_PANELS; v++) prefetch(c + r * p->c_stride + (TILE_PANELS + v) * LANES);

    __m512i totals[TILE_ROWS][TILE_PANELS] = {0};
    _Pragma("GCC unroll 2") for (ptrdiff_t k = 1; k <= block->pairs; k++) {
        Vector y[TILE_PANELS];
        prefetch(ahead[k].of);
        if (is_alone) prefetch(ahead[k + panel_words(p->depth)].of);
        UNROLLED for (int v = 0; v < TILE_PANELS; v++) y[v] = load(block->b[v][k].of);
        UNROLLED for (int r = 0; r < rows; r++) {
            const Vector x = _mm512_set1_ps(steps[k * INT16_PANEL + r]);
            /* With the intrinsic, the compiler moves each total between registers. */
            UNROLLED for (int v = 0; v < TILE_PANELS; v++)
                __asm__("vpdpwssd %2, %1, %0" : "+v"(totals[r][v]) : "v"(x), "v"(y[v]));
        }
    }

    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_PANELS; v++) {
            float *sum = sums[row + r][v].of, *to = c + r * p->c_stride + v * LANES;
            const Vector scaled = _mm512_cvtepi32_ps(totals[r][v]) * steps[r];
            Vector total = _mm512_fmadd_ps(scaled, load(block->b[v]->of), block->is_first ? (Vector){0} : load(sum));
            if (r >= wanted) {
                store(sum, total, false);
                continue;
            }
            if (p->accumulate) total += _mm512_maskz_loadu_ps(block->columns[v], to);
            _mm512_mask_storeu_ps(to, block->columns[v], total);
        }
}

TARGET void multiply_strip_avx512(Product p, const Words *a, const Words *b, Upcoming *upcoming) {
    const ptrdiff_t panel = panel_words(p.depth);
    Words sums[INT16_STRIP][TILE_PANELS];
    for (ptrdiff_t j = 0; j < p.columns; j += TILE_PANELS * LANES, b += TILE_PANELS * panel)
        for (ptrdiff_t k = 0; k < p.depth; k += INT16_BLOCK) {
            Block block = {.pairs = panel_words(min(INT16_BLOCK, p.depth - k)) - 1, .c = p.c + j};
            block.is_first = k == 0, block.is_last = k + INT16_BLOCK >= p.depth;
            for (int v = 0; v < TILE_PANELS; v++) {
                /* A panel past the last repeats the first, and writes no column. */
                const ptrdiff_t left = p.columns - j - v * LANES;
                block.b[v] = b + (left > 0 ? v * panel : 0) + panel_words(k);
                block.columns[v] = first_lanes(left);
            }
            /* The tiles take turns to fetch the panels' next blocks. */
            const Words *next = block.is_last ? b + TILE_PANELS * panel : block.b[0] + 1 + block.pairs;
            for (size_t i = 0; i < (size_t)p.rows; i += TILE_ROWS) {
                const Words *lines = a + i / INT16_PANEL * panel + panel_words(k);
                const Words *ahead = next + i / TILE_ROWS % TILE_PANELS * panel;
                fetch_some(upcoming);
                if (p.rows - i <= TILE_ROWS / 2) multiply_tile(&p, &block, sums, lines, i, TILE_ROWS / 2, ahead, !i);
                else if (p.rows <= TILE_ROWS) multiply_tile(&p, &block, sums, lines, i, TILE_ROWS, ahead, true);
                else multiply_tile(&p, &block, sums, lines, i, TILE_ROWS, ahead, false);
            }
        }
}
