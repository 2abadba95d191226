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

enum { QUERIES = 4, MIX_VECTORS = 2, KEYS_AHEAD = 8 };
/* So few values that they are still in cache for their later columns. */
enum { RUN_TOKENS = 32 };

/* Tokens that follow one another in a page. `start` counts floats, in the keys and in the values alike. */
typedef struct {
    ptrdiff_t start, count;
} Run;

/* scores[q][j] = query[q] . keys[j], for up to QUERIES queries that share each load of a key.
 * The values are fetched meanwhile, since memory serves two streams faster than one. */
INLINE void score(float *scores, ptrdiff_t stride, const float *query, int queries, const float *keys,
                  ptrdiff_t count, const float *next_keys, const float *values, ptrdiff_t size) {
    for (ptrdiff_t j = 0; j < count; j++, keys += size, values += size) {
        const ptrdiff_t beyond = j + KEYS_AHEAD - count;
        const float *ahead = beyond < 0 ? keys + KEYS_AHEAD * size : next_keys + beyond * size;
        Vector sums[QUERIES] = {0};
        for (ptrdiff_t k = 0; k < size; k += LANES) {
            prefetch(ahead + k), prefetch(values + k);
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
    ptrdiff_t k = 0;
    for (; k + MIX_VECTORS * LANES <= size; k += MIX_VECTORS * LANES)
        mix_columns(out + k, weights, stride, queries, values + k, count, size, MIX_VECTORS);
    if (k < size) mix_columns(out + k, weights, stride, queries, values + k, count, size, 1);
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

/* The runs end with an empty one. Pages lie anywhere, so each run prefetches the next. */
INLINE void attend(float *out, const float *query, int queries, const Run *runs, const Decoding *d, float *scores,
                   ptrdiff_t stride) {
    const ptrdiff_t size = d->size;
    ptrdiff_t tokens = 0;
    for (const Run *run = runs; run->count; tokens += run++->count) {
        const float *keys = d->keys + run->start, *next = d->keys + run[1].start, *values = d->values + run->start;
        score(scores + tokens, stride, query, queries, keys, run->count, next, values, size);
    }
    for (int q = 0; q < queries; q++) softmax(scores + q * stride, tokens, d->scale);
    memset(out, 0, queries * size * sizeof(float));
    for (const Run *run = runs; run->count; scores += run++->count)
        mix(out, scores, stride, queries, d->values + run->start, run->count, size);
}

/* Where a head's token lies that is number `at` of those in `pages`. */
INLINE ptrdiff_t locate(const Decoding *d, const int *pages, ptrdiff_t head, int at) {
    const int page = d->page;
    return ((pages[at / page] * d->key_heads + head) * page + at % page) * d->size;
}

/* Lists the last `count` of the first `length` tokens in `pages`, and returns the end of the list. */
INLINE Run *list_tail(Run *runs, const Decoding *d, const int *pages, ptrdiff_t head, int length, int count) {
    const int page = d->page;
    for (int at = length - count; at < length; at += runs++->count)
        *runs = (Run){locate(d, pages, head, at), min(min(RUN_TOKENS, page - at % page), length - at)};
    return runs;
}

static TARGET void attend_head(const Decoding *d, ptrdiff_t row, ptrdiff_t head, Run *runs, float *scores,
                               ptrdiff_t stride) {
    const ptrdiff_t row_and_head = row * d->key_heads + head, size = d->size;
    const int prompt_length = d->lengths[row * d->lengths_stride], own_length = d->lengths[row * d->lengths_stride + 1];
    if (!own_length) {
        memset(d->out + row_and_head * d->repeats * size, 0, d->repeats * size * sizeof(float));
        return;
    }
    const int *prompt_pages = d->table + row * d->table_stride;
    const int *own_pages = prompt_pages + ceil_div(prompt_length, d->page);
    const ptrdiff_t newest = locate(d, own_pages, head, own_length - 1);
    memcpy(d->keys + newest, d->key + row_and_head * size, size * sizeof(float));
    memcpy(d->values + newest, d->value + row_and_head * size, size * sizeof(float));

    const ptrdiff_t reach = d->window ? d->window : prompt_length + own_length, own = min(own_length, reach);
    Run *end = list_tail(runs, d, prompt_pages, head, prompt_length, min(prompt_length, reach - own));
    *list_tail(end, d, own_pages, head, own_length, own) = (Run){0};
    for (ptrdiff_t q = 0; q < d->repeats; q += QUERIES) {
        const ptrdiff_t at = (row_and_head * d->repeats + q) * size;
        switch (min(QUERIES, d->repeats - q)) {
        case 1: attend(d->out + at, d->query + at, 1, runs, d, scores, stride); break;
        case 2: attend(d->out + at, d->query + at, 2, runs, d, scores, stride); break;
        case 3: attend(d->out + at, d->query + at, 3, runs, d, scores, stride); break;
        case 4: attend(d->out + at, d->query + at, 4, runs, d, scores, stride); break;
        }
    }
}

int attend_decoding(Decoding d, int threads) {
    const ptrdiff_t stride = d.width * d.page + LANES, most_runs = d.width * ((d.page - 1) / RUN_TOKENS + 1) + 1;
    float *scores = malloc(threads * QUERIES * stride * sizeof(float));
    Run *runs = malloc(threads * most_runs * sizeof(Run));
    const int has_memory = scores && runs;
    if (has_memory) {
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
        for (ptrdiff_t head = 0; head < d.key_heads; head++)
            for (ptrdiff_t row = 0; row < d.rows; row++) {
                const int thread = omp_get_thread_num();
                attend_head(&d, row, head, runs + thread * most_runs, scores + thread * QUERIES * stride, stride);
            }
    }
    free(scores);
    free(runs);
    return has_memory;
}
