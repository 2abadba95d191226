/* A layer's small operations, each in one pass through memory. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include "rows.h"

#include <math.h>
#include <string.h>

#include "vector.h"
#include "vector_math.h"

INLINE float inverse_rms(const float *x, Norm n) {
    Vector sum = {0};
    for (ptrdiff_t k = 0; k < n.size; k += LANES) sum += load(x + k) * load(x + k);
    return 1 / sqrtf(sum_lanes(sum) / n.size + n.epsilon);
}

TARGET void normalise(Norm n, float *y, int threads) {
#pragma omp parallel for num_threads(threads) if (n.rows * n.size > WORTH_THREADS)
    for (ptrdiff_t i = 0; i < n.rows; i++) {
        const float *x = n.x + i * n.size, scale = inverse_rms(x, n);
        for (ptrdiff_t k = 0; k < n.size; k += LANES)
            store(y + i * n.size + k, load(x + k) * scale * (n.offset + load(n.weight + k)), false);
    }
}

TARGET void normalise_backward(Norm n, const float *grad_y, float *grad_x, float *grad_weights, int threads) {
#pragma omp parallel for num_threads(threads) if (n.rows * n.size > WORTH_THREADS)
    for (ptrdiff_t first = 0; first < n.rows; first += NORM_BLOCK)
        for (ptrdiff_t i = first; i < min(first + NORM_BLOCK, n.rows); i++) {
            const float *x = n.x + i * n.size, *grad = grad_y + i * n.size, scale = inverse_rms(x, n);
            Vector along = {0};
            for (ptrdiff_t k = 0; k < n.size; k += LANES) {
                const Vector product = load(grad + k) * (load(x + k) * scale);
                store(grad_weights + first / NORM_BLOCK * n.size + k, product, i > first);
                along += product * (n.offset + load(n.weight + k));
            }
            const float shrink = sum_lanes(along) / n.size * scale;
            for (ptrdiff_t k = 0; k < n.size; k += LANES) {
                const Vector direct = load(grad + k) * (n.offset + load(n.weight + k));
                store(grad_x + i * n.size + k, (direct - load(x + k) * shrink) * scale, false);
            }
        }
}

INLINE Vector sigmoid(Vector x) {
    const Vector small = exponential(_mm256_or_ps(x, _mm256_set1_ps(-0.f))); /* exp(-|x|) */
    return _mm256_blendv_ps(_mm256_set1_ps(1), small, x) / (1 + small);
}

TARGET void gate(ptrdiff_t size, const float *gate, const float *up, float *y, int threads) {
#pragma omp parallel for num_threads(threads) if (size > WORTH_THREADS)
    for (ptrdiff_t k = 0; k < size; k += LANES)
        store(y + k, load(gate + k) * sigmoid(load(gate + k)) * load(up + k), false);
}

TARGET void gate_backward(ptrdiff_t size, const float *gate, const float *up, const float *grad_y, float *grad_gate,
                          float *grad_up, int threads) {
#pragma omp parallel for num_threads(threads) if (size > WORTH_THREADS)
    for (ptrdiff_t k = 0; k < size; k += LANES) {
        const Vector x = load(gate + k), share = sigmoid(x), grad = load(grad_y + k) * share;
        store(grad_gate + k, grad * load(up + k) * (1 + x * (1 - share)), false);
        store(grad_up + k, grad * x, false);
    }
}

TARGET void rotate(Rotation r, float *y, int threads) {
    const ptrdiff_t half = r.size / 2;
#pragma omp parallel for num_threads(threads) if (r.tokens * r.heads * r.size > WORTH_THREADS)
    for (ptrdiff_t t = 0; t < r.tokens; t++)
        for (ptrdiff_t h = 0; h < r.heads; h++) {
            const float *x = r.x + t * r.token_stride + h * r.head_stride;
            const float *cos = r.cos + t * r.size, *sin = r.sin + t * r.size;
            float *out = y + (t * r.heads + h) * r.size;
            for (ptrdiff_t k = 0; k < half; k += LANES) {
                const Vector first = load(x + k), second = load(x + half + k);
                const Vector down = -load(sin + k), up = load(sin + half + k);
                store(out + k, first * load(cos + k) + second * (r.transposed ? up : down), false);
                store(out + half + k, second * load(cos + half + k) + first * (r.transposed ? down : up), false);
            }
        }
}

/* A row's vector at `k`. Past the row's end it holds -inf, which has no weight. */
INLINE Vector logits_at(const float *row, ptrdiff_t k, ptrdiff_t size) {
    if (k + LANES <= size) return load(row + k);
    Vector last = _mm256_set1_ps(-INFINITY);
    for (int i = 0; i < size - k; i++) last[i] = row[k + i];
    return last;
}

TARGET void summarise_softmax(Softmax s, float *summary, int threads) {
#pragma omp parallel for num_threads(threads) if (s.rows * s.size > WORTH_THREADS)
    for (ptrdiff_t i = 0; i < s.rows; i++) {
        const float *row = s.logits + i * s.size, coolness = 1 / s.temperature;
        Vector tops = _mm256_set1_ps(-INFINITY);
        for (ptrdiff_t k = 0; k < s.size; k += LANES) tops = _mm256_max_ps(tops, logits_at(row, k, s.size));
        const float top = largest((const float *)&tops, LANES);
        /* Short sums go into doubles: a long sum in floats would drop the many unlikely tokens. */
        double total = 0, moment = 0;
        for (ptrdiff_t start = 0; start < s.size; start += 32 * LANES) {
            Vector weights = {0}, moments = {0};
            for (ptrdiff_t k = start; k < min(start + 32 * LANES, s.size); k += LANES) {
                const Vector shifted = (logits_at(row, k, s.size) - top) * coolness, weight = exponential(shifted);
                weights += weight;
                moments += weight * _mm256_max_ps(shifted, _mm256_set1_ps(-100));
            }
            total += sum_lanes(weights), moment += sum_lanes(moments);
        }
        summary[3 * i] = top, summary[3 * i + 1] = log(total), summary[3 * i + 2] = log(total) - moment / total;
    }
}

TARGET void scale_softmax(Softmax s, const float *summary, const float *factors, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (s.rows * s.size > WORTH_THREADS)
    for (ptrdiff_t i = 0; i < s.rows; i++) {
        const float *row = s.logits + i * s.size, coolness = 1 / s.temperature;
        const float top = summary[3 * i], factor = factors[i] * expf(-summary[3 * i + 1]);
        for (ptrdiff_t k = 0; k < s.size; k += LANES) {
            const Vector value = exponential((logits_at(row, k, s.size) - top) * coolness) * factor;
            if (k + LANES <= s.size) store(out + i * s.size + k, value, false);
            else memcpy(out + i * s.size + k, &value, (s.size - k) * sizeof(float));
        }
    }
}

/* What is kept is not read for a long time, so it goes past the caches where its alignment allows. */
TARGET void copy_rows(ptrdiff_t count, ptrdiff_t size, int scatter, float *rows, float *kept, const int *slots,
                      int threads) {
    const bool streams = scatter && size % LINE_FLOATS == 0 && (size_t)kept % 64 == 0;
#pragma omp parallel num_threads(threads) if (count * size > WORTH_THREADS)
    {
#pragma omp for nowait
        for (ptrdiff_t i = 0; i < count; i++) {
            if (slots[i] < 0) continue;
            float *row = rows + i * size, *slot = kept + slots[i] * size;
            if (streams)
                for (ptrdiff_t k = 0; k < size; k += LANES) _mm256_stream_ps(slot + k, load(row + k));
            else memcpy(scatter ? slot : row, scatter ? row : slot, size * sizeof(float));
        }
        _mm_sfence();
    }
}

TARGET void unpack_blocks(ptrdiff_t blocks, const unsigned char *packed, const float *scales, const float *levels,
                          float *out, int threads) {
    const __m256i shifts = _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24);
#pragma omp parallel for num_threads(threads) if (blocks * 64 > WORTH_THREADS)
    for (ptrdiff_t i = 0; i < blocks; i++) {
        const Vector low = load(levels) * scales[i], high = load(levels + LANES) * scales[i];
        UNROLLED for (ptrdiff_t k = 0; k < 64; k += LANES) {
            int word;
            memcpy(&word, packed + (i * 64 + k) / 2, sizeof word);
            /* A permutation reads three bits of each index, and the fourth, as a sign, picks the table. */
            const __m256i index = _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts);
            const __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(index, 28));
            const __m256 lows = _mm256_permutevar8x32_ps(low, index), highs = _mm256_permutevar8x32_ps(high, index);
            store(out + i * 64 + k, _mm256_blendv_ps(lows, highs, is_high), false);
        }
    }
}

INLINE float inverse_length(const float *x, ptrdiff_t size) {
    float sum = 0;
    for (ptrdiff_t k = 0; k < size; k++) sum += x[k] * x[k];
    return 1 / sqrtf(sum + 1e-6f);
}

TARGET void step_delta_rule(DeltaRule d, float *out, int threads) {
#pragma omp parallel for num_threads(threads) if (d.heads * d.key_size * d.value_size > WORTH_THREADS)
    for (ptrdiff_t head = 0; head < d.heads; head++) {
        const float *query = d.query + head / d.repeats * d.key_size, *key = d.key + head / d.repeats * d.key_size;
        const float query_scale = inverse_length(query, d.key_size) / sqrtf(d.key_size);
        const float key_scale = inverse_length(key, d.key_size), decay = expf(d.log_decay[head]);
        float *state = d.state + head * d.key_size * d.value_size, *y = out + head * d.value_size;
        float change[d.value_size];
        memcpy(change, d.value + head * d.value_size, sizeof change);
        memset(y, 0, sizeof change);
        for (ptrdiff_t i = 0; i < d.key_size; i++) {
            const float *row = state + i * d.value_size, recalled = -key[i] * key_scale * decay;
            for (ptrdiff_t k = 0; k < d.value_size; k += LANES) store(change + k, load(row + k) * recalled, true);
        }
        for (ptrdiff_t i = 0; i < d.key_size; i++) {
            float *row = state + i * d.value_size;
            const float written = key[i] * key_scale * d.beta[head], asked = query[i] * query_scale;
            for (ptrdiff_t k = 0; k < d.value_size; k += LANES) {
                const Vector next = load(row + k) * decay + load(change + k) * written;
                store(row + k, next, false);
                store(y + k, next * asked, true);
            }
        }
    }
}
