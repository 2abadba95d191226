/* Matrix products of fp32 operands, multiplied as 16-bit integers. A CPU does twice as many of those at once.
 *
 * A line is a row of a or a column of b. Each block of a line is rounded to whole multiples of a step of its own.
 * The step leaves the block a norm below the root of 2^31, so by Cauchy-Schwarz no sum of products overflows.
 * Those sums are exact, and the blocks' are added in fp32 in an order that the depth alone sets. So an element of
 * the result depends on nothing but its own two lines.
 */
#pragma once

#include <float.h>

#include "gemm.h"
#include "work.h"

/* The root of 2^31, less the most that rounding a block can add to its norm. */
#define LARGEST_NORM 46320.0f
/* The sum of two still has 16 bits, as Winograd's way needs. */
#define LARGEST_INTEGER 16383.0f
/* Sums of squares start here, above all that underflow can lose of them. So values below 1e-23 count as 0. */
#define LEAST_SQUARES (INT16_BLOCK * FLT_MIN)

enum {
    INT16_PANEL = 16,             /* lines that are stored side by side */
    INT16_BLOCK = 192,            /* the depth that shares a step */
    INT16_SLAB = 4 * INT16_BLOCK, /* the depth that is multiplied in one sweep */
};

/* One value for each line of a panel. A block is its steps, its offsets, and then its integers in pairs. */
typedef struct {
    _Alignas(64) float of[INT16_PANEL];
} Words;

/* Only Winograd's way writes and reads the offsets. */
enum { STEPS, OFFSETS, PAIRS };

static inline ptrdiff_t panel_words(ptrdiff_t depth) {
    return (depth + INT16_BLOCK - 1) / INT16_BLOCK * PAIRS + (depth + 15) / 16 * 8;
}

/* The floats that are rounded next, in runs. A product fetches `each_tile` cache lines of them for every
 * 8 rows and 32 columns of a block, so that memory and arithmetic overlap. */
typedef struct {
    const float *run;
    ptrdiff_t stride, runs, length, done, each_tile;
} Upcoming;

static inline void fetch_some(Upcoming *upcoming) {
    if (!upcoming->runs) return;
    Upcoming u = *upcoming;
    for (ptrdiff_t i = 0; i < u.each_tile && u.runs; i++) {
        __builtin_prefetch(u.run + u.done, 0, 2);
        if ((u.done += INT16_PANEL) >= u.length) u.run += u.stride, u.runs--, u.done = 0;
    }
    *upcoming = u;
}

/* These two run on the calling thread, on at most STRIP lines of m or rows of p, a slab deep. */
enum { INT16_STRIP = 128 };
typedef void RoundStrip(Words *to, Matrix m, ptrdiff_t lines, ptrdiff_t depth);
typedef void MultiplyStrip(Product p, const Words *a, const Words *b, Upcoming *upcoming);
RoundStrip round_strip_avx2, round_strip_avx512, round_strip_winograd;
MultiplyStrip multiply_strip_avx2, multiply_strip_avx512, multiply_strip_winograd;

/* All three give the same bits. */
typedef struct {
    RoundStrip *round;
    MultiplyStrip *multiply;
} Strips;

/* Rounds all of b, slab after slab, into panel_words(depth) for each panel. */
void round_operand(Strips by, Words *to, Matrix b, ptrdiff_t depth, ptrdiff_t columns, int threads);

/* A row that is kept for later is its integers, then its blocks' steps. */
static inline ptrdiff_t row_words(ptrdiff_t size) {
    const ptrdiff_t blocks = (size + INT16_BLOCK - 1) / INT16_BLOCK;
    return (size + 2 * INT16_PANEL - 1) / (2 * INT16_PANEL) + (blocks + INT16_PANEL - 1) / INT16_PANEL;
}

static inline const float *steps_of_row(const Words *row, ptrdiff_t size) {
    return (const float *)(row + (size + 2 * INT16_PANEL - 1) / (2 * INT16_PANEL));
}

/* As copy_rows, with row_words(size) a slot. */
Work copy_rounded_rows;

/* A pass's rows, of which some are kept and the others have just been computed. */
typedef struct {
    ptrdiff_t count, size;
    const Words *kept[2]; /* The second is added to the first, unless it is NULL. */
    const float *fresh;
    const int *slots;  /* in `kept`, or if negative, the complement of one in `fresh` */
    float *rows;       /* [count, size] */
    const float *onto; /* NULL, or as many rows, which are added to those that are kept */
} Recalling;

Work recall_rows;

typedef struct {
    Product product;
    Strips by;
    const Words *rounded; /* NULL, or what round_operand made of b, which gives the same result sooner */
} RoundedProduct;

Work gemm_int16;

/* Products with the same b, which is rounded once for all. Each gives the bits that it would alone. */
enum { MOST_STACKED = 3 };
typedef struct {
    Product products[MOST_STACKED];
    int count;
} Stacked;

void gemm_stacked(Strips by, const Stacked *stacked, int threads);
