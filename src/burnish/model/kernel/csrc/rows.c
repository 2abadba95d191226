/* A layer's small operations, each in one pass through memory. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include "rows.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vector.h"

INLINE float inverse_rms(const float *x, Norm n) {
    Vector sum = {0};
    for (ptrdiff_t k = 0; k < n.size; k += LANES) sum += load(x + k) * load(x + k);
    return 1 / sqrtf(sum_lanes(sum) / n.size + n.epsilon);
}

TARGET void normalise(const void *arguments) {
    const Norm n = *(const Norm *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < n.rows; i++) {
        const float *x = n.x + i * n.size, scale = inverse_rms(x, n);
        for (ptrdiff_t k = 0; k < n.size; k += LANES)
            store(n.y + i * n.size + k, load(x + k) * scale * (n.offset + load(n.weight + k)), false);
    }
}

TARGET bool normalise_backward(Norm n, float *grad_x, bool is_branch, float *grad_weight, int threads) {
    enum { NORM_BLOCK = 32 }; /* Rows are summed in blocks, so that no sum depends on the thread count. */
    const ptrdiff_t blocks = ceil_div(n.rows, NORM_BLOCK);
    float *sums = malloc(blocks * n.size * sizeof(float));
    if (!sums) return false;
#pragma omp parallel for num_threads(threads) if (n.rows * n.size > WORTH_THREADS)
    for (ptrdiff_t first = 0; first < n.rows; first += NORM_BLOCK)
        for (ptrdiff_t i = first; i < min(first + NORM_BLOCK, n.rows); i++) {
            const float *x = n.x + i * n.size, scale = inverse_rms(x, n);
            float *grad = n.y + i * n.size;
            Vector along = {0};
            for (ptrdiff_t k = 0; k < n.size; k += LANES) {
                const Vector product = load(grad + k) * (load(x + k) * scale);
                store(sums + first / NORM_BLOCK * n.size + k, product, i > first);
                along += product * (n.offset + load(n.weight + k));
            }
            const float shrink = sum_lanes(along) / n.size * scale;
            for (ptrdiff_t k = 0; k < n.size; k += LANES) {
                const Vector weight = n.offset + load(n.weight + k), direct = load(grad + k) * weight;
                store(grad_x + i * n.size + k, (direct - load(x + k) * shrink) * scale, is_branch);
                if (is_branch) store(grad + k, load(x + k) * scale * weight, false);
            }
        }
    for (ptrdiff_t block = 1; block < blocks; block++) copy(sums, 0, sums + block * n.size, 0, 1, n.size, true);
    copy(grad_weight, 0, sums, 0, 1, n.size, true);
    free(sums);
    return true;
}

TARGET void add(const void *arguments) {
    const Sum s = *(const Sum *)arguments;
#pragma omp for nowait
    for (ptrdiff_t k = 0; k < s.size; k += LANES) store(s.out + k, load(s.x + k) + load(s.y + k), false);
}

TARGET void rotate(const void *arguments) {
    const Rotation r = *(const Rotation *)arguments;
    const ptrdiff_t half = r.size / 2;
#pragma omp for nowait
    for (ptrdiff_t t = 0; t < r.tokens; t++)
        for (ptrdiff_t h = 0; h < r.heads; h++) {
            const float *x = r.x + t * r.token_stride + h * r.head_stride;
            const float *cos = r.cos + t * r.size, *sin = r.sin + t * r.size;
            float *out = r.y + (t * r.heads + h) * r.size;
            for (ptrdiff_t k = 0; k < half; k += LANES) {
                const Vector first = load(x + k), second = load(x + half + k);
                const Vector down = -load(sin + k), up = load(sin + half + k);
                store(out + k, first * load(cos + k) + second * (r.transposed ? up : down), false);
                store(out + half + k, second * load(cos + half + k) + first * (r.transposed ? down : up), false);
            }
        }
}

/* What is kept is not read for a long time, so it goes past the caches where its alignment allows. */
TARGET void copy_rows(const void *arguments) {
    const Keeping c = *(const Keeping *)arguments;
    const bool streams = c.scatter && c.size % LINE_FLOATS == 0 && (size_t)c.kept % 64 == 0;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < c.count; i++) {
        if (c.slots[i] < 0) continue;
        float *row = c.rows + i * c.size, *slot = (float *)c.kept + c.slots[i] * c.size;
        if (streams)
            for (ptrdiff_t k = 0; k < c.size; k += LANES) _mm256_stream_ps(slot + k, load(row + k));
        else memcpy(c.scatter ? slot : row, c.scatter ? row : slot, c.size * sizeof(float));
    }
    _mm_sfence();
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
