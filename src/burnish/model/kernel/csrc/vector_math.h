/* Functions of vectors. What differs between AVX2 and AVX-512 is here. */
#pragma once

#include "vector.h"

typedef int Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Vector everywhere(float x) { return x - (Vector){0}; }

enum { NEAREST = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC };

#if LANES == 8
/* The second, where one is NaN. */
INLINE Vector larger(Vector x, Vector y) { return _mm256_max_ps(x, y); }
INLINE Vector nearest_whole(Vector x) { return _mm256_round_ps(x, NEAREST); }
INLINE Vector widened(const short *from) { return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(*(const __m128i_u *)from)); }
INLINE Vector where_negative(Integers signs, Vector x, Vector y) { return _mm256_blendv_ps(y, x, (Vector)signs); }
INLINE bool is_any_negative(Integers signs) { return _mm256_movemask_ps((Vector)signs); }

/* x * 2^twos, or 0 where `exponent` is below `least`. */
INLINE Vector doubled(Vector x, Vector twos, Vector exponent, float least) {
    const Vector power = (Vector)(((Integers)_mm256_cvtps_epi32(twos) + 127) << 23);
    return _mm256_andnot_ps(_mm256_cmp_ps(exponent, everywhere(least), _CMP_LT_OQ), x * power);
}

/* Lane i is the sum of the lanes of x[i]. */
INLINE Vector sum_each(const Vector x[LANES]) {
    const Vector low = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    const Vector high = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
    return _mm256_permute2f128_ps(low, high, 0x21) + _mm256_blend_ps(low, high, 0xF0);
}
#else
INLINE Vector larger(Vector x, Vector y) { return _mm512_max_ps(x, y); }
INLINE Vector nearest_whole(Vector x) { return _mm512_roundscale_ps(x, NEAREST); }
INLINE Vector widened(const short *from) { return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(*(const __m256i_u *)from)); }
INLINE __mmask16 negatives(Integers signs) { return _mm512_cmplt_epi32_mask((__m512i)signs, (__m512i){0}); }
INLINE Vector where_negative(Integers signs, Vector x, Vector y) { return _mm512_mask_mov_ps(y, negatives(signs), x); }
INLINE bool is_any_negative(Integers signs) { return negatives(signs); }

INLINE Vector doubled(Vector x, Vector twos, Vector exponent, float least) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(exponent, everywhere(least), _CMP_NLT_UQ), x, twos);
}

INLINE Vector sum_each(const Vector x[LANES]) {
    Vector twos[8], fours[4], eights[2];
    UNROLLED for (int i = 0; i < 8; i++)
        twos[i] = _mm512_unpacklo_ps(x[2 * i], x[2 * i + 1]) + _mm512_unpackhi_ps(x[2 * i], x[2 * i + 1]);
    UNROLLED for (int i = 0; i < 4; i++)
        fours[i] = _mm512_shuffle_ps(twos[2 * i], twos[2 * i + 1], 0x44) +
                   _mm512_shuffle_ps(twos[2 * i], twos[2 * i + 1], 0xEE);
    UNROLLED for (int i = 0; i < 2; i++)
        eights[i] = _mm512_shuffle_f32x4(fours[2 * i], fours[2 * i + 1], 0x88) +
                    _mm512_shuffle_f32x4(fours[2 * i], fours[2 * i + 1], 0xDD);
    return _mm512_shuffle_f32x4(eights[0], eights[1], 0x88) + _mm512_shuffle_f32x4(eights[0], eights[1], 0xDD);
}
#endif

/* exp(x) for x <= 0, within 2 units in the last place. It is exactly 0 below -87, and NaN for NaN. */
INLINE Vector exponential(Vector x) {
    const Vector twos = nearest_whole(x * 1.44269504f);
    /* ln 2 in two parts, the first so short that its product with `twos` is exact. */
    const Vector r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    const Vector tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    return doubled(1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail))), twos, x, -87);
}

INLINE void scale_row(float *row, ptrdiff_t size, float factor) {
    for (ptrdiff_t k = 0; k < size; k += LANES) store(row + k, load(row + k) * factor, false);
}

INLINE float largest_lane(Vector x) {
    __m128 top = {x[0], x[1], x[2], x[3]};
    UNROLLED for (int i = 4; i < LANES; i += 4) top = _mm_max_ps(top, (__m128){x[i], x[i + 1], x[i + 2], x[i + 3]});
    top = _mm_max_ps(top, _mm_movehl_ps(top, top));
    return top[0] > top[1] ? top[0] : top[1];
}
