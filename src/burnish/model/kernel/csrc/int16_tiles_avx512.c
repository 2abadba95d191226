/* A strip of rounded rows by rounded columns, with AVX-512's instruction that multiplies pairs and adds them.
 *
 * AMD's cores add on twice as many ports as they multiply on, so there it pays to trade products for sums, as
 * Winograd did in 1968: x1 y1 + x2 y2 = (x1 + y2)(x2 + y1) - x1 x2 - y1 y2. The last two terms belong to one line
 * each, and are summed once, as its offset. Totals may wrap around on the way, and still end exact.
 */
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define LANES 16

#include "int16.h"
#include "vector.h"

enum { TILE_ROWS = 8, TILE_PANELS = 2 };
enum { TRIPLE = 3 }; /* Two pairs of three go Winograd's way, which keeps all ports busy. */

/* One block of the panels of b that a tile spans, and what the tiles on it share. */
typedef struct {
    const Words *b[TILE_PANELS];
    ptrdiff_t pairs;
    bool is_first, is_last;
    __mmask16 columns[TILE_PANELS];
    float *c;
} Block;

typedef __m512i Totals[TILE_ROWS][TILE_PANELS];

INLINE __m512i integers(const Words *words) { return _mm512_load_si512(words); }
INLINE __m512i spread(const float *word) { return (__m512i)_mm512_set1_ps(*word); }

/* Word `k` of `rows` lines from x, by that of the block. With intrinsics, the compiler moves each total about. */
INLINE void add_pair(Totals totals, const float *x, int rows, const Block *block, ptrdiff_t k) {
    __m512i y[TILE_PANELS];
    UNROLLED for (int v = 0; v < TILE_PANELS; v++) y[v] = integers(block->b[v] + k);
    UNROLLED for (int r = 0; r < rows; r++) {
        const __m512i pair = spread(x + k * INT16_PANEL + r);
        UNROLLED for (int v = 0; v < TILE_PANELS; v++)
            __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(totals[r][v]) : "v"(pair), "v"(y[v]));
    }
}

/* The same of words `k` and `k + 1`, less their share of the offsets. */
INLINE void add_two_pairs(Totals totals, const float *x, int rows, const Block *block, ptrdiff_t k) {
    __m512i y1[TILE_PANELS], y2[TILE_PANELS], left, right;
    UNROLLED for (int v = 0; v < TILE_PANELS; v++)
        y1[v] = integers(block->b[v] + k), y2[v] = integers(block->b[v] + k + 1);
    UNROLLED for (int r = 0; r < rows; r++) {
        const __m512i x1 = spread(x + k * INT16_PANEL + r), x2 = spread(x + (k + 1) * INT16_PANEL + r);
        UNROLLED for (int v = 0; v < TILE_PANELS; v++)
            __asm__ volatile("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpdpwssd %1, %2, %0"
                             : "+v"(totals[r][v]), "=&v"(left), "=&v"(right)
                             : "v"(x1), "v"(x2), "v"(y1[v]), "v"(y2[v]));
    }
}

INLINE void fetch_words(const Words *words, int count, ptrdiff_t panel, bool also_next_panel) {
    UNROLLED for (int i = 0; i < count; i++) {
        prefetch(words[i].of);
        if (also_next_panel) prefetch(words[i + panel].of);
    }
}

/* `rows` lines of a block of a, from `row`. A panel of a ends in zeros, so they may pass p's last.
 * For each pair it fetches a word of `ahead`, and of the next panel if it `is_alone`. The last block's sums go to c. */
INLINE void multiply_tile(const Product *p, const Block *block, Words (*sums)[TILE_PANELS], const Words *a, size_t row,
                          int rows, const Words *ahead, bool is_alone, bool by_winograd) {
    const float *steps = a->of + row % INT16_PANEL;
    const int wanted = block->is_last ? min(rows, p->rows - row) : 0;
    float *c = block->c + row * p->c_stride;
    for (int r = 0; r < wanted; r++)
        UNROLLED for (int v = 0; v < TILE_PANELS; v++) prefetch(c + r * p->c_stride + (TILE_PANELS + v) * LANES);

    Totals totals = {0};
    const ptrdiff_t end = PAIRS + block->pairs, panel = panel_words(p->depth);
    ptrdiff_t k = PAIRS;
    fetch_words(ahead, PAIRS, panel, is_alone);
    if (by_winograd) {
        UNROLLED for (int r = 0; r < rows; r++) {
            const __m512i offset = spread(steps + OFFSETS * INT16_PANEL + r);
            UNROLLED for (int v = 0; v < TILE_PANELS; v++)
                totals[r][v] = _mm512_add_epi32(offset, integers(block->b[v] + OFFSETS));
        }
        _Pragma("GCC unroll 1") for (; k + TRIPLE <= end; k += TRIPLE) {
            fetch_words(ahead + k, TRIPLE, panel, is_alone);
            add_two_pairs(totals, steps, rows, block, k), add_pair(totals, steps, rows, block, k + 2);
        }
    } else {
        /* From zeros that it can see, the compiler copies each total about in the loop, which slows it. */
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < TILE_PANELS; v++) __asm__ volatile("vpxord %0, %0, %0" : "=v"(totals[r][v]));
    }
    _Pragma("GCC unroll 2") for (; k < end; k++) {
        fetch_words(ahead + k, 1, panel, is_alone);
        add_pair(totals, steps, rows, block, k);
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

INLINE void multiply_strip(Product p, const Words *a, const Words *b, Upcoming *upcoming, bool by_winograd) {
    const ptrdiff_t panel = panel_words(p.depth);
    Words sums[INT16_STRIP][TILE_PANELS];
    for (ptrdiff_t j = 0; j < p.columns; j += TILE_PANELS * LANES, b += TILE_PANELS * panel)
        for (ptrdiff_t k = 0; k < p.depth; k += INT16_BLOCK) {
            Block block = {.pairs = panel_words(min(INT16_BLOCK, p.depth - k)) - PAIRS, .c = p.c + j};
            block.is_first = k == 0, block.is_last = k + INT16_BLOCK >= p.depth;
            for (int v = 0; v < TILE_PANELS; v++) {
                /* A panel past the last repeats the first, and writes no column. */
                const ptrdiff_t left = p.columns - j - v * LANES;
                block.b[v] = b + (left > 0 ? v * panel : 0) + panel_words(k);
                block.columns[v] = first_lanes(left);
            }
            /* The tiles take turns to fetch the panels' next blocks. */
            const Words *next = block.is_last ? b + TILE_PANELS * panel : block.b[0] + PAIRS + block.pairs;
            for (size_t i = 0; i < (size_t)p.rows; i += TILE_ROWS) {
                const Words *lines = a + i / INT16_PANEL * panel + panel_words(k);
                const Words *ahead = next + i / TILE_ROWS % TILE_PANELS * panel;
                fetch_some(upcoming);
                if (p.rows - i <= TILE_ROWS / 2)
                    multiply_tile(&p, &block, sums, lines, i, TILE_ROWS / 2, ahead, !i, by_winograd);
                else if (p.rows <= TILE_ROWS)
                    multiply_tile(&p, &block, sums, lines, i, TILE_ROWS, ahead, true, by_winograd);
                else multiply_tile(&p, &block, sums, lines, i, TILE_ROWS, ahead, false, by_winograd);
            }
        }
}

TARGET void multiply_strip_avx512(Product p, const Words *a, const Words *b, Upcoming *upcoming) {
    multiply_strip(p, a, b, upcoming, false);
}

TARGET void multiply_strip_winograd(Product p, const Words *a, const Words *b, Upcoming *upcoming) {
    multiply_strip(p, a, b, upcoming, true);
}

TARGET void round_strip_winograd(Words *to, Matrix m, ptrdiff_t lines, ptrdiff_t depth) {
    round_strip_avx512(to, m, lines, depth);
    for (ptrdiff_t i = 0; i < lines; i += INT16_PANEL)
        for (ptrdiff_t start = 0; start < depth; start += INT16_BLOCK) {
            const ptrdiff_t end = panel_words(min(INT16_BLOCK, depth - start));
            __m512i offsets = {0};
            for (ptrdiff_t k = PAIRS; k + TRIPLE <= end; k += TRIPLE)
                offsets = _mm512_sub_epi32(offsets, _mm512_madd_epi16(integers(to + k), integers(to + k + 1)));
            _mm512_store_si512(to + OFFSETS, offsets);
            to += end;
        }
}
