/* Matrix products of fp32 operands, multiplied as 16-bit integers. AVX2 does twice as many of those at once.
 *
 * A line is a row of a or a column of b. Each block of a line is rounded to whole multiples of a step of its own.
 * The step leaves the block a norm below the root of 2^31, so by Cauchy-Schwarz no sum of products overflows.
 * Those sums are exact, and the blocks' are added in fp32 in an order that the depth alone sets. So an element of
 * the result depends on nothing but its own two lines.
 */
#pragma once

#include "gemm.h"

enum {
    INT16_PANEL = 16,             /* lines that are stored side by side */
    INT16_BLOCK = 192,            /* the depth that shares a step */
    INT16_SLAB = 4 * INT16_BLOCK, /* the depth that is multiplied in one sweep */
};

/* For each line of a panel, either a block's step or two of its integers. A block is its steps, then its pairs. */
typedef struct {
    _Alignas(64) float of[INT16_PANEL];
} Words;

static inline ptrdiff_t panel_words(ptrdiff_t depth) {
    return (depth + INT16_BLOCK - 1) / INT16_BLOCK + (depth + 15) / 16 * 8;
}

/* Rounds [lines, depth] of m into panels, on the calling thread. At most STRIP lines, and a slab deep. */
enum { INT16_STRIP = 128 };
void round_strip(Words *to, Matrix m, ptrdiff_t lines, ptrdiff_t depth);

/* Rounds all of b, slab after slab, into panel_words(depth) for each panel. */
void round_operand(Words *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns, int threads);

/* A row that is kept for later is its integers, then its blocks' steps. */
static inline ptrdiff_t row_words(ptrdiff_t size) {
    const ptrdiff_t blocks = (size + INT16_BLOCK - 1) / INT16_BLOCK;
    return (size + 2 * INT16_PANEL - 1) / (2 * INT16_PANEL) + (blocks + INT16_PANEL - 1) / INT16_PANEL;
}

/* As copy_rows, with row_words(size) a slot. */
void copy_rounded_rows(ptrdiff_t count, ptrdiff_t size, int scatter, float *rows, Words *kept, const int *slots,
                       int threads);

/* As gemm_avx2. `rounded` is NULL, or what round_operand made of b, which gives the same result sooner. */
void gemm_int16(Product product, const Words *rounded, float *scratch, int threads);
