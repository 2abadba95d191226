/* Products in 16-bit integers on the calling thread, for operands that are in cache, as attention's are.
 *
 * As in int16.h, each line is rounded to whole multiples of a step of its own, which bounds its norm, so no sum
 * overflows. These lines are short enough to be one block, and are rounded where they lie, with no transposing.
 * With AVX-512, the CPU must have VNNI.
 */
#pragma once

#include <float.h>

#include "gemm.h"
#include "vector_math.h"

/* No element can then pass 16 bits. */
#define SMALL_NORM 32700.0f

/* A pair is two integers of one line. Line i's k-th is pairs[i * line_stride + k * pair_stride]. */
typedef struct {
    int *pairs;
    float *steps;
    ptrdiff_t line_stride, pair_stride, depth; /* in pairs */
} Lines;

typedef short Shorts __attribute__((vector_size(2 * LANES), aligned(4), may_alias));

/* With intrinsics, or from zeros that it can see, the compiler moves each total about. */
#if LANES == 8
enum { MOST_VECTORS = 2 };
#define ZEROED "vpxor %0, %0, %0"
INLINE Integers whole(Vector x) { return (Integers)_mm256_cvtps_epi32(x); }
INLINE Vector root(Vector x) { return _mm256_sqrt_ps(x); }
INLINE Shorts narrowed(Integers x) {
    return (Shorts)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE void add_pairs(Integers *total, Integers x, Integers y) {
    Integers products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(*total), "=&x"(products) : "x"(x), "x"(y));
}
#else
enum { MOST_VECTORS = 4 };
#define ZEROED "vpxord %0, %0, %0"
INLINE Integers whole(Vector x) { return (Integers)_mm512_cvtps_epi32(x); }
INLINE Vector root(Vector x) { return _mm512_sqrt_ps(x); }
INLINE Shorts narrowed(Integers x) { return (Shorts)_mm512_cvtepi32_epi16((__m512i)x); }
INLINE void add_pairs(Integers *total, Integers x, Integers y) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(*total) : "v"(x), "v"(y));
}
#endif

/* The floats that a matrix takes, whether its rows or its columns are rounded. Both counts are multiples of 16. */
INLINE ptrdiff_t room_for(ptrdiff_t rows, ptrdiff_t columns) { return rows * columns / 2 + rows + columns; }

/* The lines from number `line` on, without their first `pairs`. */
INLINE Lines from_line(Lines all, ptrdiff_t line, ptrdiff_t pairs) {
    all.pairs += line * all.line_stride + pairs * all.pair_stride, all.steps += line, all.depth -= pairs;
    return all;
}

INLINE Vector squared(Vector x) { return x * x; }

/* Underflow loses less of a sum of squares than is added here. So values below 1e-22 count as 0. */
INLINE Vector step_of_line(Vector squares, ptrdiff_t depth) {
    return root(squares + depth * FLT_MIN) * (1 / SMALL_NORM);
}

/* The lines are the contiguous rows of m, each a whole number of vectors. */
static TARGET Lines round_rows(float *room, Matrix m, ptrdiff_t count, ptrdiff_t depth) {
    const Lines lines = {(int *)room + round_up(count, LINE_FLOATS), room, depth / 2, 1, depth / 2};
    for (ptrdiff_t first = 0; first < count; first += LANES) {
        Vector squares[LANES] = {0};
        for (ptrdiff_t k = 0; k < depth; k += LANES)
            UNROLLED for (int i = 0; i < LANES; i++)
                squares[i] += squared(load(m.data + min(first + i, count - 1) * m.row_stride + k));
        const Vector steps = step_of_line(sum_each(squares), depth), scales = 1 / steps;
        store(lines.steps + first, steps, false);
        for (ptrdiff_t i = first; i < min(first + LANES, count); i++)
            for (ptrdiff_t k = 0; k < depth; k += LANES)
                *(Shorts *)(lines.pairs + (i * depth + k) / 2) =
                    narrowed(whole(load(m.data + i * m.row_stride + k) * scales[i - first]));
    }
    return lines;
}

/* The lines are the columns of m, of which there is a whole number of vectors. */
static TARGET Lines round_columns(float *room, Matrix m, ptrdiff_t count, ptrdiff_t depth) {
    const Lines lines = {(int *)room + count, room, 1, count, ceil_div(depth, 2)};
    const ptrdiff_t stride = m.row_stride;
    for (ptrdiff_t first = 0; first < count; first += LANES) {
        const float *from = m.data + first;
        Vector squares[4] = {0};
        ptrdiff_t k = 0;
        for (; k + 4 <= depth; k += 4)
            UNROLLED for (int i = 0; i < 4; i++) squares[i] += squared(load(from + (k + i) * stride));
        for (; k < depth; k++) squares[0] += squared(load(from + k * stride));
        const Vector steps = step_of_line(squares[0] + squares[1] + squares[2] + squares[3], depth), scales = 1 / steps;
        store(lines.steps + first, steps, false);
        int *to = lines.pairs + first;
        for (k = 0; k + 2 <= depth; k += 2, from += 2 * stride, to += count)
            *(Integers *)to = (whole(load(from) * scales) & 0xFFFF) | whole(load(from + stride) * scales) << 16;
        if (k < depth) *(Integers *)to = whole(load(from) * scales) & 0xFFFF;
    }
    return lines;
}

/* b's lines lie side by side, and may be deeper than a's. */
typedef struct {
    Lines a, b;
    ptrdiff_t rows, columns;
    float *c;
    ptrdiff_t c_stride;
    bool accumulate;
} SmallProduct;

/* Up to `height` rows from `row`, by `vectors` of columns. A short tile repeats its last row, and stores it once. */
INLINE void multiply_small_tile(const SmallProduct *p, ptrdiff_t row, int height, ptrdiff_t column, int vectors) {
    enum { MOST_ROWS = 8 };
    const ptrdiff_t rows = min(height, p->rows - row), a_stride = p->a.pair_stride, b_stride = p->b.pair_stride;
    const int *a[MOST_ROWS], *b = p->b.pairs + column;
    Integers totals[MOST_ROWS][MOST_VECTORS], y[MOST_VECTORS];
    UNROLLED for (int r = 0; r < height; r++) {
        a[r] = p->a.pairs + (row + min(r, rows - 1)) * p->a.line_stride;
        UNROLLED for (int v = 0; v < vectors; v++) __asm__ volatile(ZEROED : "=v"(totals[r][v]));
    }
    const int *const end = b + p->a.depth * b_stride;
    ptrdiff_t at = 0;
    do {
        UNROLLED for (int v = 0; v < vectors; v++) y[v] = *(const Integers *)(b + v * LANES);
        UNROLLED for (int r = 0; r < height; r++) {
            const Integers x = a[r][at] + (Integers){0};
            UNROLLED for (int v = 0; v < vectors; v++) add_pairs(&totals[r][v], x, y[v]);
        }
    } while (at += a_stride, (b += b_stride) < end);
    const ptrdiff_t c_stride = p->c_stride;
    const float *row_steps = p->a.steps + row;
    const bool accumulate = p->accumulate;
    float *c = p->c + row * c_stride + column;
    Vector steps[MOST_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) steps[v] = load(p->b.steps + column + v * LANES);
    UNROLLED for (int r = 0; r < height; r++, c += c_stride)
        if (r < rows) {
            const float step = row_steps[r];
            UNROLLED for (int v = 0; v < vectors; v++)
                store(c + v * LANES, __builtin_convertvector(totals[r][v], Vector) * step * steps[v], accumulate);
        }
}

INLINE void multiply_small_panel(const SmallProduct *p, ptrdiff_t column, int vectors) {
    const int height = vectors == MOST_VECTORS ? 6 : 8;
    for (ptrdiff_t row = 0; row < p->rows; row += height) multiply_small_tile(p, row, height, column, vectors);
}

static TARGET void multiply_small(const SmallProduct *p) {
    for (ptrdiff_t column = 0; column < p->columns; column += MOST_VECTORS * LANES)
        switch (min((p->columns - column) / LANES, MOST_VECTORS)) {
#if LANES == 16
        case 1: multiply_small_panel(p, column, 1); break;
        case 2: multiply_small_panel(p, column, 2); break;
        case 3: multiply_small_panel(p, column, 3); break;
#endif
        default: multiply_small_panel(p, column, MOST_VECTORS);
        }
}
