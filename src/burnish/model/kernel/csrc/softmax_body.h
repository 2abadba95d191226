#pragma once

#include <math.h>

#include "vector_math.h"
#include "wide.h"

/* A row's vector at `k`. Past the row's end it holds -inf, which has no weight. */
INLINE Vector logits_at(const float *row, ptrdiff_t k, ptrdiff_t size) {
    if (__builtin_expect(k + LANES <= size, 1)) return load(row + k);
    Vector last = everywhere(-INFINITY);
    for (int i = 0; i < size - k; i++) last[i] = row[k + i];
    return last;
}

static TARGET void summarise_softmax(const void *arguments) {
    const Softmax s = *(const Softmax *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < s.rows; i++) {
        const float *row = s.logits + i * s.size, coolness = 1 / s.temperature;
        Vector tops = everywhere(-INFINITY);
        for (ptrdiff_t k = 0; k < s.size; k += LANES) tops = larger(tops, logits_at(row, k, s.size));
        const float top = largest_lane(tops);
        /* Short sums go into doubles: a long sum in floats would drop the many unlikely tokens. */
        double total = 0, moment = 0;
        for (ptrdiff_t start = 0; start < s.size; start += 32 * LANES) {
            Vector weights = {0}, moments = {0};
            for (ptrdiff_t k = start; k < min(start + 32 * LANES, s.size); k += LANES) {
                __builtin_prefetch(row + s.size + k, 0, 2);
                const Vector shifted = (logits_at(row, k, s.size) - top) * coolness, weight = exponential(shifted);
                weights += weight;
                moments += weight * larger(shifted, everywhere(-100));
            }
            total += sum_lanes(weights), moment += sum_lanes(moments);
        }
        float *summary = s.summary + 3 * i;
        summary[0] = top, summary[1] = log(total), summary[2] = log(total) - moment / total;
    }
}

static TARGET void scale_softmax(const void *arguments) {
    const Softmax s = *(const Softmax *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < s.rows; i++) {
        const float *row = s.logits + i * s.size, coolness = 1 / s.temperature;
        const float top = s.summary[3 * i], factor = s.factors[i] * expf(-s.summary[3 * i + 1]);
        for (ptrdiff_t k = 0; k < s.size; k += LANES) {
            const Vector value = exponential((logits_at(row, k, s.size) - top) * coolness) * factor;
            if (k + LANES <= s.size) store(s.out + i * s.size + k, value, false);
            else for (int lane = 0; lane < s.size - k; lane++) s.out[i * s.size + k + lane] = value[lane];
        }
    }
}
