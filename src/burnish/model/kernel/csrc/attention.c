/* Attention while decoding. A group's rows follow one another, so its prompt comes from memory once. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "rows.h"
#include "vector.h"
#include "vector_math.h"

enum { QUERIES = 4, MIX_VECTORS = 2 };

/* scores[q][j] = query[q] . keys[j], for up to QUERIES queries that share each load of a key. */
INLINE void score(float *scores, ptrdiff_t stride, const float *query, int queries, const float *keys,
                  ptrdiff_t count, ptrdiff_t size) {
    for (ptrdiff_t j = 0; j < count; j++, keys += size) {
        Vector sums[QUERIES] = {0};
        for (ptrdiff_t k = 0; k < size; k += LANES) {
            prefetch(keys + 8 * size + k);
            Vector key = load(keys + k);
            UNROLLED for (int q = 0; q < queries; q++) sums[q] += key * load(query + q * size + k);
        }
        __m256 pairs = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
        __m128 totals = _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
        UNROLLED for (int q = 0; q < queries; q++) scores[q * stride + j] = totals[q];
    }
}

/* out[q] += weights[q] @ values, on `vectors` vectors of each. */
INLINE void mix_columns(float *out, const float *weights, ptrdiff_t stride, int queries, const float *values,
                        ptrdiff_t count, ptrdiff_t size, int vectors) {
    Vector sums[QUERIES][MIX_VECTORS] = {0};
    for (ptrdiff_t j = 0; j < count; j++, values += size)
        UNROLLED for (int v = 0; v < vectors; v++)
            UNROLLED for (int q = 0; q < queries; q++)
                sums[q][v] += weights[q * stride + j] * load(values + v * LANES);
    UNROLLED for (int q = 0; q < queries; q++)
        UNROLLED for (int v = 0; v < vectors; v++) store(out + q * size + v * LANES, sums[q][v], true);
}

INLINE void mix(float *out, const float *weights, ptrdiff_t stride, int queries, const float *values,
                ptrdiff_t count, ptrdiff_t size) {
    /* A few values at a time, so that they are still in cache for their later columns. */
    for (ptrdiff_t j = 0; j < count; j += 32, values += 32 * size) {
        ptrdiff_t k = 0, some = min(32, count - j);
        for (ptrdiff_t ahead = 32 * size; ahead < 64 * size; ahead += LINE_FLOATS) prefetch(values + ahead);
        for (; k + MIX_VECTORS * LANES <= size; k += MIX_VECTORS * LANES)
            mix_columns(out + k, weights + j, stride, queries, values + k, some, size, MIX_VECTORS);
        if (k < size) mix_columns(out + k, weights + j, stride, queries, values + k, some, size, 1);
    }
}

/* In place. The row has room to be padded to whole vectors. */
INLINE void softmax(float *row, ptrdiff_t count, float scale) {
    const ptrdiff_t padded = round_up(count, LANES);
    for (ptrdiff_t j = count; j < padded; j++) row[j] = -INFINITY;
    const float top = largest(row, padded);
    Vector sum = {0};
    for (ptrdiff_t j = 0; j < padded; j += LANES) {
        Vector weight = exponential((load(row + j) - top) * scale);
        store(row + j, weight, false);
        sum += weight;
    }
    const float share = 1 / sum_lanes(sum);
    for (ptrdiff_t j = 0; j < padded; j += LANES) store(row + j, load(row + j) * share, false);
}

typedef struct {
    const float *keys, *values;
    ptrdiff_t count;
} Span;

INLINE void attend(float *out, const float *query, int queries, Span first, Span second, const Decoding *d,
                   float *scores, ptrdiff_t stride) {
    score(scores, stride, query, queries, first.keys, first.count, d->size);
    score(scores + first.count, stride, query, queries, second.keys, second.count, d->size);
    for (int q = 0; q < queries; q++) softmax(scores + q * stride, first.count + second.count, d->scale);
    memset(out, 0, queries * d->size * sizeof(float));
    mix(out, scores, stride, queries, first.values, first.count, d->size);
    mix(out, scores + first.count, stride, queries, second.values, second.count, d->size);
}

/* The last `count` of a slot's first `length` places. */
INLINE Span tail(Store store, ptrdiff_t slot_and_head, ptrdiff_t length, ptrdiff_t count, ptrdiff_t size) {
    const ptrdiff_t start = (slot_and_head * store.length + length - count) * size;
    return (Span){store.keys + start, store.values + start, count};
}

static TARGET void attend_head(const Decoding *d, const long long *place, ptrdiff_t head, float *scores,
                               ptrdiff_t stride) {
    const ptrdiff_t row_and_head = place[0] * d->key_heads + head, size = d->size;
    const ptrdiff_t prompt_length = place[2], own_length = place[3] + 1;
    const ptrdiff_t newest = (row_and_head * d->own.length + own_length - 1) * size;
    memcpy(d->own.keys + newest, d->key + row_and_head * size, size * sizeof(float));
    memcpy(d->own.values + newest, d->value + row_and_head * size, size * sizeof(float));

    const ptrdiff_t reach = d->window ? d->window : prompt_length + own_length;
    const Span own = tail(d->own, row_and_head, own_length, min(own_length, reach), size);
    const Span prompt =
        tail(d->prompts, place[1] * d->key_heads + head, prompt_length, min(prompt_length, reach - own.count), size);
    for (ptrdiff_t q = 0; q < d->repeats; q += QUERIES) {
        const ptrdiff_t at = (row_and_head * d->repeats + q) * size;
        switch (min(QUERIES, d->repeats - q)) {
        case 1: attend(d->out + at, d->query + at, 1, prompt, own, d, scores, stride); break;
        case 2: attend(d->out + at, d->query + at, 2, prompt, own, d, scores, stride); break;
        case 3: attend(d->out + at, d->query + at, 3, prompt, own, d, scores, stride); break;
        case 4: attend(d->out + at, d->query + at, 4, prompt, own, d, scores, stride); break;
        }
    }
}

int attend_decoding(Decoding d, int threads) {
    const ptrdiff_t stride = d.prompts.length + d.own.length + LANES;
    float *scores = malloc(threads * QUERIES * stride * sizeof(float));
    if (!scores) return 0;
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (ptrdiff_t head = 0; head < d.key_heads; head++)
        for (ptrdiff_t i = 0; i < d.rows; i++)
            attend_head(&d, d.places + 4 * i, head, scores + omp_get_thread_num() * QUERIES * stride, stride);
    free(scores);
    return 1;
}
