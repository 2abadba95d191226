/* Each thread rounds and multiplies for a rectangle of c of its own, and shares nothing that it has rounded.
 * Between cores with separate caches, handing lines over takes longer than rounding them twice. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include <omp.h>
#include <stdint.h>

#include "int16.h"
#include "vector.h"

enum {
    TILE_ROWS = 8,
    TILE_COLUMNS = 32,
    HELD_LINES = 640, /* at most. They should stay in a core's own cache */
    SWEPT_LINES = 64,
    LONG_ROW = 30000,
    SLAB_WORDS = INT16_SLAB / INT16_BLOCK * PAIRS + INT16_SLAB / 2,
};

typedef enum { ROWS, COLUMNS } Side;

INLINE ptrdiff_t count_of(Product p, Side side) { return side == ROWS ? p.rows : p.columns; }
INLINE Matrix lines_of(Product p, Side side) { return side == ROWS ? p.a : transposed(p.b); }

/* Up to `count` rows or columns from `first`. */
INLINE Product cut(Product p, Side side, ptrdiff_t first, ptrdiff_t count) {
    if (side == ROWS) p.rows = min(count, p.rows - first), p.a = starting_at(p.a, first, 0), p.c += first * p.c_stride;
    else p.columns = min(count, p.columns - first), p.b = starting_at(p.b, 0, first), p.c += first;
    return p;
}

/* Past the last slab, the depth is 0 or less. */
INLINE Product slab_at(Product p, ptrdiff_t k) {
    p.depth = min(INT16_SLAB, p.depth - k), p.a = starting_at(p.a, 0, k), p.b = starting_at(p.b, k, 0);
    p.accumulate |= k > 0;
    return p;
}

/* The size of equal parts of at most `most`, in whole tiles. */
INLINE ptrdiff_t even_part(ptrdiff_t lines, ptrdiff_t most) {
    return round_up(ceil_div(lines, ceil_div(lines, most)), TILE_COLUMNS);
}

static TARGET void round_lines(Strips by, Words *to, Matrix m, ptrdiff_t lines, ptrdiff_t depth) {
    for (ptrdiff_t i = 0; i < lines; i += INT16_STRIP)
        by.round(to + i / INT16_PANEL * panel_words(depth), starting_at(m, i, 0), min(INT16_STRIP, lines - i), depth);
}

INLINE Upcoming fetching(Product next, Side side, Product during) {
    if (next.depth <= 0) return (Upcoming){0};
    const Matrix m = lines_of(next, side);
    Upcoming u = m.column_stride == 1 ? (Upcoming){m.data, m.row_stride, count_of(next, side), next.depth}
                                      : (Upcoming){m.data, m.column_stride, next.depth, count_of(next, side)};
    const ptrdiff_t tiles = ceil_div(during.rows, TILE_ROWS) * ceil_div(during.columns, TILE_COLUMNS);
    u.each_tile = ceil_div(u.runs * ceil_div(u.length, LINE_FLOATS), tiles * ceil_div(during.depth, INT16_BLOCK));
    return u;
}

static TARGET void multiply_rounded(Strips by, Product p, const Words *a, const Words *b, Upcoming *upcoming) {
    for (ptrdiff_t i = 0; i < p.rows; i += INT16_STRIP)
        by.multiply(cut(p, ROWS, i, INT16_STRIP), a + i / INT16_PANEL * panel_words(p.depth), b, upcoming);
}

static _Thread_local Words held[HELD_LINES / INT16_PANEL * SLAB_WORDS];

/* One side's lines are held. The other's are rounded a strip at a time, and each is fetched during the one before.
 * The last strip fetches the first of `then`. */
static TARGET void sweep(Strips by, Product slab, Side swept, Product then) {
    const ptrdiff_t lines = count_of(slab, swept), width = even_part(lines, SWEPT_LINES);
    for (ptrdiff_t first = 0; first < lines; first += width) {
        const Product strip = cut(slab, swept, first, width);
        const bool is_last = first + width >= lines;
        const Product next = is_last ? cut(then, swept, 0, width) : cut(slab, swept, first + width, width);
        Upcoming upcoming = fetching(next, swept, strip);
        Words rounded[SWEPT_LINES / INT16_PANEL * SLAB_WORDS];
        by.round(rounded, lines_of(strip, swept), count_of(strip, swept), slab.depth);
        multiply_rounded(by, strip, swept == ROWS ? rounded : held, swept == ROWS ? held : rounded, &upcoming);
    }
}

/* Several products hold the b that they share. One alone holds its side with fewer lines. */
static TARGET void round_and_multiply(Strips by, const Product *p, int count) {
    const Side side = count == 1 && p->rows <= p->columns ? ROWS : COLUMNS;
    const ptrdiff_t lines = count_of(*p, side), part = even_part(lines, HELD_LINES);
    for (ptrdiff_t first = 0; first < lines; first += part)
        for (ptrdiff_t k = 0; k < p->depth; k += INT16_SLAB)
            for (int i = 0; i < count; i++) {
                const Product slab = slab_at(cut(p[i], side, first, part), k);
                if (!i) round_lines(by, held, lines_of(slab, side), count_of(slab, side), slab.depth);
                sweep(by, slab, !side, i + 1 < count ? slab_at(p[i + 1], k) : slab_at(*p, k + INT16_SLAB));
            }
}

/* p's columns start at number `first` of the `columns` that round_operand rounded. */
static TARGET void multiply_by_rounded(Strips by, Product p, const Words *b, ptrdiff_t first, ptrdiff_t columns) {
    const ptrdiff_t height = even_part(p.rows, 2 * INT16_STRIP), width = p.rows > INT16_STRIP ? INT16_STRIP : p.columns;
    for (ptrdiff_t i = 0; i < p.rows; i += height)
        for (ptrdiff_t k = 0; k < p.depth; k += INT16_SLAB) {
            const Product slab = slab_at(cut(p, ROWS, i, height), k);
            const Words *panels = b + panel_words(k) * ceil_div(columns, INT16_PANEL);
            round_lines(by, held, slab.a, slab.rows, slab.depth);
            for (ptrdiff_t j = 0; j < p.columns; j += width)
                multiply_rounded(by, cut(slab, COLUMNS, j, width), held,
                                 panels + (first + j) / INT16_PANEL * panel_words(slab.depth), &(Upcoming){0});
        }
}

typedef struct {
    ptrdiff_t rows, columns, across; /* a rectangle's, and how many lie side by side */
} Grid;

/* The cheapest. A line costs as much as 32 elements of c. A contiguous row, which is a token's, costs four times
 * that, since the rest of a layer is divided by tokens, and a thread has only its own at hand. Of rows as long as a
 * vocabulary, it has none. */
INLINE Grid grid_for(Product p, int threads) {
    const bool are_at_hand = p.a.column_stride == 1 && p.depth < LONG_ROW;
    Grid best = {0};
    for (ptrdiff_t across = 1, least = PTRDIFF_MAX; across <= threads; across++) {
        const ptrdiff_t rows = round_up(ceil_div(p.rows, threads / across), TILE_ROWS);
        const ptrdiff_t columns = round_up(ceil_div(p.columns, across), TILE_COLUMNS);
        const ptrdiff_t cost = rows * columns / 32 + (are_at_hand ? 4 : 1) * rows + columns;
        if (cost < least) least = cost, best = (Grid){rows, columns, across};
    }
    return best;
}

TARGET void gemm_int16(const void *arguments) {
    const RoundedProduct *r = arguments;
    const Product p = r->product;
    const Grid grid = grid_for(p, omp_get_num_threads());
    const ptrdiff_t row = omp_get_thread_num() / grid.across * grid.rows;
    const ptrdiff_t column = omp_get_thread_num() % grid.across * grid.columns;
    if (row >= p.rows || column >= p.columns) return;
    const Product own = cut(cut(p, ROWS, row, grid.rows), COLUMNS, column, grid.columns);
    if (r->rounded) multiply_by_rounded(r->by, own, r->rounded, column, p.columns);
    else round_and_multiply(r->by, &own, 1);
}

/* The threads divide the products as they would one that has all their rows. */
TARGET void gemm_stacked(Strips by, const Stacked *s, int threads) {
    Product whole = s->products[0];
    for (int i = 1; i < s->count; i++) whole.rows += s->products[i].rows;
#pragma omp parallel num_threads(threads)
    {
        const Grid grid = grid_for(whole, omp_get_num_threads());
        const ptrdiff_t column = omp_get_thread_num() % grid.across * grid.columns;
        ptrdiff_t row = omp_get_thread_num() / grid.across * grid.rows;
        Stacked own = {.count = 0};
        for (const Product *p = s->products; p < s->products + s->count; row -= p++->rows) {
            const ptrdiff_t first = row > 0 ? row : 0, end = min(row + grid.rows, p->rows);
            if (first < end && column < p->columns)
                own.products[own.count++] = cut(cut(*p, ROWS, first, end - first), COLUMNS, column, grid.columns);
        }
        if (own.count) round_and_multiply(by, own.products, own.count);
    }
}

TARGET void round_operand(Strips by, Words *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (ptrdiff_t j = 0; j < columns; j += TILE_COLUMNS)
        for (ptrdiff_t k = 0; k < depth; k += INT16_SLAB) {
            const ptrdiff_t slab = min(INT16_SLAB, depth - k);
            Words *panels = to + panel_words(k) * ceil_div(columns, INT16_PANEL) + j / INT16_PANEL * panel_words(slab);
            by.round(panels, transposed(starting_at(b, k, j)), min(TILE_COLUMNS, columns - j), slab);
        }
}
