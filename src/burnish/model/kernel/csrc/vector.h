/* Vectors of LANES floats, for the instruction set that the including file names in TARGET. */
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stddef.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
/* An array stays in registers only if every loop over it is unrolled. */
#define UNROLLED _Pragma("GCC unroll 16")

enum { LINE_FLOATS = 16 };

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE ptrdiff_t min(ptrdiff_t x, ptrdiff_t y) { return x < y ? x : y; }
INLINE ptrdiff_t ceil_div(ptrdiff_t x, ptrdiff_t y) { return (x + y - 1) / y; }
INLINE ptrdiff_t round_up(ptrdiff_t x, ptrdiff_t unit) { return ceil_div(x, unit) * unit; }

/* A mask of the first `count` lanes: of none below 0, and of all above LANES. */
INLINE unsigned first_lanes(ptrdiff_t count) { return count > 0 ? (1u << min(count, LANES)) - 1 : 0; }

INLINE Vector load(const float *from) { return *(const UnalignedVector *)from; }

INLINE void store(float *to, Vector value, bool add) {
    if (add) value += load(to);
    *(UnalignedVector *)to = value;
}

/* A prefetch never faults, so it may run past the end of an array. */
INLINE void prefetch(const float *address) { __builtin_prefetch(address); }

INLINE float sum_lanes(Vector vector) {
    __m128 sum = {0};
    UNROLLED for (int i = 0; i < LANES; i += 4)
        sum += (__m128){vector[i], vector[i + 1], vector[i + 2], vector[i + 3]};
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Four columns of eight rows become four rows of eight columns. */
INLINE void transpose_8x4(float *to, ptrdiff_t to_stride, const float *from, ptrdiff_t from_stride, bool add) {
    __m256 in[4];
    UNROLLED for (int i = 0; i < 4; i++)
        in[i] = _mm256_set_m128(_mm_loadu_ps(from + (i + 4) * from_stride), _mm_loadu_ps(from + i * from_stride));
    __m256 low01 = _mm256_unpacklo_ps(in[0], in[1]), high01 = _mm256_unpackhi_ps(in[0], in[1]);
    __m256 low23 = _mm256_unpacklo_ps(in[2], in[3]), high23 = _mm256_unpackhi_ps(in[2], in[3]);
    __m256 out[4] = {_mm256_shuffle_ps(low01, low23, 0x44), _mm256_shuffle_ps(low01, low23, 0xEE),
                     _mm256_shuffle_ps(high01, high23, 0x44), _mm256_shuffle_ps(high01, high23, 0xEE)};
    UNROLLED for (int j = 0; j < 4; j++, to += to_stride) {
        if (add) out[j] += _mm256_loadu_ps(to);
        _mm256_storeu_ps(to, out[j]);
    }
}

#if LANES == 16
/* Each round swaps one bit of the row's number with one of the lane's. */
INLINE void transpose_square(Vector x[LANES]) {
    Vector t[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2)
        t[i] = _mm512_unpacklo_ps(x[i], x[i + 1]), t[i + 1] = _mm512_unpackhi_ps(x[i], x[i + 1]);
    UNROLLED for (int i = 0; i < LANES; i += 4)
        UNROLLED for (int j = 0; j < 2; j++) {
            x[i + 2 * j] = _mm512_shuffle_ps(t[i + j], t[i + j + 2], 0x44);
            x[i + 2 * j + 1] = _mm512_shuffle_ps(t[i + j], t[i + j + 2], 0xEE);
        }
    UNROLLED for (int i = 0; i < LANES; i += 8)
        UNROLLED for (int j = i; j < i + 4; j++)
            t[j] = _mm512_shuffle_f32x4(x[j], x[j + 4], 0x88), t[j + 4] = _mm512_shuffle_f32x4(x[j], x[j + 4], 0xDD);
    UNROLLED for (int j = 0; j < 8; j++)
        x[j] = _mm512_shuffle_f32x4(t[j], t[j + 8], 0x88), x[j + 8] = _mm512_shuffle_f32x4(t[j], t[j + 8], 0xDD);
}
#endif

/* to[j][i] = from[i][j], or +=, where `from` is [rows, columns]. */
INLINE void transpose(float *restrict to, ptrdiff_t to_stride, const float *restrict from, ptrdiff_t from_stride,
                      ptrdiff_t rows, ptrdiff_t columns, bool add) {
    ptrdiff_t whole_rows = rows / 8 * 8, whole_columns = columns / 4 * 4;
    for (ptrdiff_t j = 0; j < whole_columns; j += 4)
        for (ptrdiff_t i = 0; i < whole_rows; i += 8)
            transpose_8x4(to + j * to_stride + i, to_stride, from + i * from_stride + j, from_stride, add);
    for (ptrdiff_t i = whole_columns == columns ? whole_rows : 0; i < rows; i++)
        for (ptrdiff_t j = i < whole_rows ? whole_columns : 0; j < columns; j++) {
            float *cell = to + j * to_stride + i;
            *cell = add ? *cell + from[i * from_stride + j] : from[i * from_stride + j];
        }
}

/* to[i][j] = from[i][j], or +=, where both are [rows, columns]. */
INLINE void copy(float *restrict to, ptrdiff_t to_stride, const float *restrict from, ptrdiff_t from_stride,
                 ptrdiff_t rows, ptrdiff_t columns, bool add) {
    for (ptrdiff_t i = 0; i < rows; i++, to += to_stride, from += from_stride) {
        ptrdiff_t j = 0;
        for (; j + LANES <= columns; j += LANES) store(to + j, load(from + j), add);
        for (; j < columns; j++) to[j] = add ? to[j] + from[j] : from[j];
    }
}
