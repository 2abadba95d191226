/* Functions of AVX2 vectors. */
#pragma once

#include "vector.h"

/* exp(x) for x <= 0, within 2 units in the last place. It is exactly 0 below -87, and NaN for NaN. */
INLINE Vector exponential(Vector x) {
    const Vector twos = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    /* ln 2 in two parts, the first so short that its product with `twos` is exact. */
    const Vector r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    const Vector tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    const Vector series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail)));
    const __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(twos), _mm256_set1_epi32(127));
    const Vector power = _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23));
    return _mm256_andnot_ps(_mm256_cmp_ps(x, _mm256_set1_ps(-87), _CMP_LT_OQ), series * power);
}

/* Of `count` floats, which fill whole vectors. */
INLINE float largest(const float *row, ptrdiff_t count) {
    Vector top = load(row);
    for (ptrdiff_t j = LANES; j < count; j += LANES) top = _mm256_max_ps(top, load(row + j));
    float result = top[0];
    UNROLLED for (int i = 1; i < LANES; i++) result = top[i] > result ? top[i] : result;
    return result;
}
