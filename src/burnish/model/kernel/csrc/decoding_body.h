/* Attention while decoding. A group's rows follow one another, so its prompt comes from memory once. */
#pragma once

#include <math.h>
#include <string.h>

#include "vector_math.h"
#include "wide.h"

enum { QUERIES = 4, KEYS = LANES / QUERIES, MIX_VECTORS = LANES / 4, KEYS_AHEAD = 8 };
enum { SPAN = 128 }; /* tokens that are weighed together */

/* The tokens that a row's head sees: the last of its prompt's, then the last of its own. */
typedef struct {
    const int *pages[2];
    ptrdiff_t first[2], count[2], head;
} Sight;

/* Where a head's token lies that is number `at` of those in `pages`, in the keys and in the values alike. */
INLINE ptrdiff_t locate(const Decoding *d, const int *pages, ptrdiff_t head, unsigned at) {
    const unsigned page = d->page;
    return ((pages[at / page] * d->key_heads + head) * page + at % page) * d->size;
}

/* The places of `wanted` seen tokens from number `start`. Past the last, they repeat it. */
INLINE void list_places(ptrdiff_t *places, const Decoding *d, const Sight *s, ptrdiff_t start, ptrdiff_t wanted) {
    const ptrdiff_t size = d->size, seen = min(wanted, s->count[0] + s->count[1] - start);
    for (ptrdiff_t j = 0; j < seen;) {
        const bool is_own = start + j >= s->count[0];
        const ptrdiff_t passed = start + j - is_own * s->count[0];
        const unsigned at = s->first[is_own] + passed;
        const ptrdiff_t end = min(seen, j + min(d->page - at % (unsigned)d->page, s->count[is_own] - passed));
        for (ptrdiff_t place = locate(d, s->pages[is_own], s->head, at); j < end; place += size) places[j++] = place;
    }
    for (ptrdiff_t j = seen; j < wanted; j++) places[j] = places[seen - 1];
}

/* scores[q][j] = query[q] . keys[j]. The values are fetched meanwhile: memory serves two streams faster than one. */
INLINE void score(float scores[][SPAN], const float *query, int queries, const Decoding *d, const ptrdiff_t *places,
                  ptrdiff_t count, ptrdiff_t size) {
    const float *keys = d->keys, *values = d->values;
    for (ptrdiff_t j = 0; j < count; j += KEYS) {
        Vector sums[LANES] = {0};
        for (ptrdiff_t k = 0; k < size; k += LANES)
            UNROLLED for (int i = 0; i < KEYS; i++) {
                if (k % LINE_FLOATS == 0)
                    prefetch(keys + places[j + i + KEYS_AHEAD] + k), prefetch(values + places[j + i] + k);
                const Vector key = load(keys + places[j + i] + k);
                UNROLLED for (int q = 0; q < queries; q++) sums[q * KEYS + i] += key * load(query + q * size + k);
            }
        const Vector totals = sum_each(sums);
        UNROLLED for (int q = 0; q < queries; q++)
            memcpy(scores[q] + j, (const float *)&totals + q * KEYS, KEYS * sizeof(float));
    }
}

/* Turns scores into weights, against the highest score so far. Returns the factor by which earlier weights shrink. */
INLINE float weigh(float *scores, ptrdiff_t count, float scale, float *top, float *total) {
    for (ptrdiff_t j = count; j % LANES; j++) scores[j] = -INFINITY;
    Vector tops = everywhere(*top), sum = {0};
    for (ptrdiff_t j = 0; j < count; j += LANES) tops = larger(tops, load(scores + j));
    const float highest = largest_lane(tops), shrink = exponential(everywhere((*top - highest) * scale))[0];
    for (ptrdiff_t j = 0; j < count; j += LANES) {
        const Vector weight = exponential((load(scores + j) - highest) * scale);
        store(scores + j, weight, false);
        sum += weight;
    }
    *top = highest, *total = *total * shrink + sum_lanes(sum);
    return shrink;
}

/* out[q] = out[q] * shrinks[q] + weights[q] @ values, on `vectors` vectors of each. */
INLINE void mix_values(float *out, const float *shrinks, float weights[][SPAN], int queries, const float *values,
                       const ptrdiff_t *places, ptrdiff_t count, ptrdiff_t size, int vectors) {
    Vector sums[QUERIES][MIX_VECTORS] = {0};
    for (ptrdiff_t j = 0; j < count; j++)
        UNROLLED for (int v = 0; v < vectors; v++)
            UNROLLED for (int q = 0; q < queries; q++)
                sums[q][v] += weights[q][j] * load(values + places[j] + v * LANES);
    UNROLLED for (int q = 0; q < queries; q++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *to = out + q * size + v * LANES;
            store(to, load(to) * shrinks[q] + sums[q][v], false);
        }
}

/* `out` starts as zeros. */
INLINE void attend(float *out, const float *query, int queries, const Decoding *d, const Sight *sight) {
    const ptrdiff_t size = d->size, tokens = sight->count[0] + sight->count[1];
    float tops[QUERIES], totals[QUERIES] = {0}, shrinks[QUERIES];
    for (int q = 0; q < queries; q++) tops[q] = -INFINITY;
    for (ptrdiff_t start = 0; start < tokens; start += SPAN) {
        const ptrdiff_t count = min(SPAN, tokens - start);
        ptrdiff_t places[SPAN + KEYS_AHEAD], k = 0;
        _Alignas(64) float scores[QUERIES][SPAN];
        list_places(places, d, sight, start, round_up(count, KEYS) + KEYS_AHEAD);
        score(scores, query, queries, d, places, count, size);
        for (int q = 0; q < queries; q++) shrinks[q] = weigh(scores[q], count, d->scale, tops + q, totals + q);
        for (; k + MIX_VECTORS * LANES <= size; k += MIX_VECTORS * LANES)
            mix_values(out + k, shrinks, scores, queries, d->values + k, places, count, size, MIX_VECTORS);
        for (; k < size; k += LANES)
            mix_values(out + k, shrinks, scores, queries, d->values + k, places, count, size, 1);
    }
    for (int q = 0; q < queries; q++) scale_row(out + q * size, size, 1 / totals[q]);
}

static TARGET void attend_head(const Decoding *d, ptrdiff_t row, ptrdiff_t head) {
    const ptrdiff_t row_and_head = row * d->key_heads + head, size = d->size;
    const int prompt_length = d->lengths[row * d->lengths_stride], own_length = d->lengths[row * d->lengths_stride + 1];
    memset(d->out + row_and_head * d->repeats * size, 0, d->repeats * size * sizeof(float));
    if (!own_length) return;
    const int *prompt_pages = d->table + row * d->table_stride;
    const int *own_pages = prompt_pages + ceil_div(prompt_length, d->page);
    const ptrdiff_t newest = locate(d, own_pages, head, own_length - 1);
    copy(d->keys + newest, 0, d->key + row_and_head * size, 0, 1, size, false);
    copy(d->values + newest, 0, d->value + row_and_head * size, 0, 1, size, false);

    const ptrdiff_t reach = d->window ? d->window : prompt_length + own_length, own = min(own_length, reach);
    const ptrdiff_t shared = min(prompt_length, reach - own);
    const Sight sight = {{prompt_pages, own_pages}, {prompt_length - shared, own_length - own}, {shared, own}, head};
    for (ptrdiff_t q = 0; q < d->repeats; q += QUERIES) {
        const ptrdiff_t at = (row_and_head * d->repeats + q) * size;
        switch (min(QUERIES, d->repeats - q)) {
        case 1: attend(d->out + at, d->query + at, 1, d, &sight); break;
        case 2: attend(d->out + at, d->query + at, 2, d, &sight); break;
        case 3: attend(d->out + at, d->query + at, 3, d, &sight); break;
        case 4: attend(d->out + at, d->query + at, 4, d, &sight); break;
        }
    }
}

static TARGET void attend_decoding(const void *arguments) {
    const Decoding d = *(const Decoding *)arguments;
#pragma omp for collapse(2) schedule(guided) nowait
    for (ptrdiff_t head = 0; head < d.key_heads; head++)
        for (ptrdiff_t row = 0; row < d.rows; row++) attend_head(&d, row, head);
}
