#pragma once

#include <math.h>

#include "vector_math.h"
#include "wide.h"

enum { SHORT_SUM = 32 * LANES }; /* These go into doubles: a long sum in floats would drop the many unlikely tokens. */

/* A row's vector at `k`. Past the row's end it holds `padding`. */
INLINE Vector padded_at(const float *row, ptrdiff_t k, ptrdiff_t size, float padding) {
    if (__builtin_expect(k + LANES <= size, 1)) return load(row + k);
    Vector last = everywhere(padding);
    for (int i = 0; i < size - k; i++) last[i] = row[k + i];
    return last;
}

INLINE Vector logits_at(const float *row, ptrdiff_t k, ptrdiff_t size) { return padded_at(row, k, size, -INFINITY); }

/* Less the row's `top`. The padding has no weight, and is finite so that its gap to another row's is a number. */
INLINE Vector shifted_at(const float *row, ptrdiff_t k, ptrdiff_t size, float top) {
    return padded_at(row, k, size, -1e30f) - top;
}

INLINE void store_at(float *row, ptrdiff_t k, ptrdiff_t size, Vector value) {
    if (__builtin_expect(k + LANES <= size, 1)) store(row + k, value, false);
    else for (int lane = 0; lane < size - k; lane++) row[k + lane] = value[lane];
}

INLINE float top_of(const float *row, ptrdiff_t size) {
    Vector tops = everywhere(-INFINITY);
    for (ptrdiff_t k = 0; k < size; k += LANES) tops = larger(tops, logits_at(row, k, size));
    return largest_lane(tops);
}

static TARGET void summarise_softmax(const void *arguments) {
    const Softmax s = *(const Softmax *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < s.rows; i++) {
        const float *row = s.logits + i * s.size, coolness = 1 / s.temperature, top = top_of(row, s.size);
        double total = 0, moment = 0;
        for (ptrdiff_t start = 0; start < s.size; start += SHORT_SUM) {
            Vector weights = {0}, moments = {0};
            for (ptrdiff_t k = start; k < min(start + SHORT_SUM, s.size); k += LANES) {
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
            store_at(s.out + i * s.size, k, s.size, value);
        }
    }
}

/* A row and its counterpart. The log of their probabilities' ratio is the gap of their shifted logits, but for a
 * constant. Each of the two passes fetches one side's next row. */
INLINE void diverge_row(Divergence d, float *own, const float *other, float *summary, bool is_reverse) {
    const float coolness = 1 / d.temperature, own_top = top_of(own, d.size), other_top = top_of(other, d.size);
    double own_total = 0, other_total = 0, moment = 0;
    for (ptrdiff_t start = 0; start < d.size; start += SHORT_SUM) {
        Vector own_weights = {0}, other_weights = {0}, moments = {0};
        for (ptrdiff_t k = start; k < min(start + SHORT_SUM, d.size); k += LANES) {
            __builtin_prefetch(own + d.size + k, 0, 2);
            const Vector x = shifted_at(own, k, d.size, own_top), y = shifted_at(other, k, d.size, other_top);
            const Vector p = exponential(x * coolness), q = exponential(y * coolness);
            own_weights += p, other_weights += q, moments += (is_reverse ? p : q) * (x - y);
        }
        own_total += sum_lanes(own_weights), other_total += sum_lanes(other_weights), moment += sum_lanes(moments);
    }
    const float mean_gap = moment / (is_reverse ? own_total : other_total), ratio = own_total / other_total;
    const float factor = coolness / own_total * (is_reverse ? coolness : 1);
    for (ptrdiff_t k = 0; k < d.size; k += LANES) {
        __builtin_prefetch(other + d.size + k, 0, 2);
        const Vector x = shifted_at(own, k, d.size, own_top), y = shifted_at(other, k, d.size, other_top);
        const Vector p = exponential(x * coolness);
        const Vector slope = is_reverse ? p * (x - y - mean_gap) : p - ratio * exponential(y * coolness);
        store_at(own, k, d.size, factor * slope);
    }
    summary[0] = ((double)mean_gap * coolness - log(own_total / other_total)) * (is_reverse ? 1 : -1);
    summary[1] = own_top, summary[2] = other_top, summary[3] = log(own_total), summary[4] = log(other_total);
}

static TARGET void diverge(const void *arguments) {
    const Divergence d = *(const Divergence *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < d.rows; i++)
        diverge_row(d, d.logits + i * d.size, d.fixed + i * d.size, d.summary + 5 * i, d.is_reverse);
}
