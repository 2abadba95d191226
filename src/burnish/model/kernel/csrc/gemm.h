/* Single-precision matrix products. Nothing here knows about Python or torch. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Element (i, j) is data[i * row_stride + j * column_stride]. One of the two strides is 1. */
typedef struct {
    const float *data;
    ptrdiff_t row_stride, column_stride;
} Matrix;

static inline Matrix starting_at(Matrix m, ptrdiff_t row, ptrdiff_t column) {
    return (Matrix){m.data + row * m.row_stride + column * m.column_stride, m.row_stride, m.column_stride};
}

static inline Matrix transposed(Matrix m) { return (Matrix){m.data, m.column_stride, m.row_stride}; }

/* c = a @ b, or c += a @ b. No size is 0, c's rows are contiguous, and c overlaps neither operand. */
typedef struct {
    ptrdiff_t rows, columns, depth;
    Matrix a; /* [rows, depth] */
    Matrix b; /* [depth, columns] */
    float *c; /* [rows, columns] */
    ptrdiff_t c_stride;
    bool accumulate;
} Product;

enum { SCRATCH_FLOATS = 1 << 19 };

/* `scratch` holds SCRATCH_FLOATS and is 64-byte aligned. The result does not depend on `threads`. */
void gemm_avx2(Product product, float *scratch, int threads);
void gemm_avx512(Product product, float *scratch, int threads);

/* On the calling thread, for operands that are in cache. Rows of b are contiguous, and a multiple of 16 long. */
void small_gemm_avx2(Product product);
void small_gemm_avx512(Product product);
