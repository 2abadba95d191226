/* Attention over a tree of tokens, and its gradient. */
#pragma once

#include <math.h>
#include <omp.h>
#include <stdlib.h>

#include "tree_tile.h"

enum { TILE_COST = 32 }; /* what a query takes beside its keys, in keys */

INLINE Vector score_at(const Tile *w, ptrdiff_t key, ptrdiff_t column) {
    const Integers seen = w->seen[key][column % TILE / LANES];
    return where_negative(seen, load(w->scores + key * w->columns + column), everywhere(-INFINITY));
}

static TARGET void forward_tile(const TreeAttention *t, ptrdiff_t head, ptrdiff_t first, float *scratch) {
    Tile w;
    open_tile(&w, t, head, first, scratch, CHUNK);
    read_tile(&w, w.query, w.query_columns, t->query, t->scale);
    for (ptrdiff_t fetched = 0; next_chunk(&w);) {
        across(&w, w.scores, t->key, w.query_columns);
        for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
            Vector top = load(w.tops + c), total = {0};
            for (ptrdiff_t j = 0; j < w.chunk.count; j++) top = larger(top, score_at(&w, j, c));
            for (ptrdiff_t j = 0; j < w.chunk.count; j++) {
                if (j % 2 && fetched < w.columns)
                    fetch_column(&w, t->out, fetched, 0), fetch_column(&w, t->query, fetched++, 1);
                const Vector weight = exponential(score_at(&w, j, c) - top);
                store(w.scores + j * w.columns + c, weight, false);
                total += weight;
            }
            const Vector shrink = exponential(load(w.tops + c) - top);
            store(w.totals + c, load(w.totals + c) * shrink + total, false);
            store(w.tops + c, top, false);
            for (int lane = 0; lane < LANES; lane++) scale_row(w.mixed + (c + lane) * t->size, t->size, shrink[lane]);
        }
        mix(&w, w.mixed, w.scores, t->value);
    }
    for (ptrdiff_t c = 0; c < w.columns; c++) scale_row(w.mixed + c * t->size, t->size, 1 / w.totals[c]);
    write_tile(&w, t->out, w.mixed, 1);
}

/* Moves the scores and slopes on by so many keys. */
INLINE void pass_keys(Tile *w, ptrdiff_t keys) { w->scores += keys * w->columns, w->slopes += keys * w->columns; }

/* Holds the scores of all chunks, and the slopes of their weights. Returns how many keys that is. */
INLINE ptrdiff_t score_all(Tile *w) {
    ptrdiff_t keys = 0;
    for (Keys *chunk = w->chunks; next_chunk(w); keys += w->chunk.count, pass_keys(w, w->chunk.count)) {
        *chunk++ = w->chunk;
        across(w, w->scores, w->t->key, w->query_columns);
        for (ptrdiff_t c = 0; c < w->columns; c += LANES) {
            Vector top = load(w->tops + c);
            for (ptrdiff_t j = 0; j < w->chunk.count; j++) {
                const Vector score = score_at(w, j, c);
                store(w->scores + j * w->columns + c, score, false);
                top = larger(top, score);
            }
            store(w->tops + c, top, false);
        }
        slope_weights(w);
    }
    pass_keys(w, -keys);
    return keys;
}

/* Turns scores into weights. `totals` gets 1 over their sum, and `along` the mean slope under them. */
INLINE void weigh_all(Tile *w, TreeGradients g, ptrdiff_t keys) {
    for (ptrdiff_t c = 0, fetched = 0; c < w->columns; c += LANES) {
        const Vector top = load(w->tops + c);
        Vector total = {0}, along = {0};
        for (ptrdiff_t j = 0, at = c; j < keys; j++, at += w->columns) {
            if (j % 4 == 0 && fetched < w->columns) {
                if (w->t->out) fetch_column(w, w->t->out, fetched, 0);
                fetch_column(w, g.query, fetched, 0), fetch_column(w, g.out, fetched, 1);
                fetch_column(w, w->t->query, fetched++, 1);
            }
            const Vector weight = exponential(load(w->scores + at) - top);
            store(w->scores + at, weight, false);
            total += weight, along += weight * load(w->slopes + at);
        }
        store(w->totals + c, 1 / total, false), store(w->along + c, along / total, false);
    }
}

/* It needs nothing of the forward pass, which can therefore be left out where its result is known. */
static TARGET void backward_tile(const TreeAttention *t, TreeGradients g, ptrdiff_t head, ptrdiff_t first,
                                 float *scratch, Rounded *keys_rounded) {
    Tile w;
    open_tile(&w, t, head, first, scratch, t->keys);
    read_tile(&w, w.query, w.query_columns, t->query, t->scale);
    read_tile(&w, w.grad, w.grad_columns, g.out, 1);
    if (g.in_int16) round_tile(&w, keys_rounded);
    memset(w.grad_query, 0, w.columns * t->size * sizeof(float));
    ptrdiff_t keys = score_all(&w);
    weigh_all(&w, g, keys);
    for (; keys; keys -= w.chunk.count, pass_keys(&w, w.chunk.count)) {
        w.chunk = *w.chunks++;
        for (ptrdiff_t c = 0; c < w.columns; c += LANES) {
            const Vector share = load(w.totals + c), along = load(w.along + c);
            for (ptrdiff_t j = 0, at = c; j < w.chunk.count; j++, at += w.columns) {
                const Vector weight = load(w.scores + at) * share;
                store(w.scores + at, weight, false);
                store(w.slopes + at, weight * (load(w.slopes + at) - along), false);
            }
        }
        if (t->out) mix(&w, w.mixed, w.scores, t->value);
        hand_back(&w, g.value, w.scores, w.grad, &w.rounded_grad);
        mix(&w, w.grad_query, w.slopes, t->key);
        hand_back(&w, g.key, w.slopes, w.query, &w.rounded_query);
    }
    if (t->out) write_tile(&w, t->out, w.mixed, 1);
    write_tile(&w, g.query, w.grad_query, t->scale);
}

INLINE ptrdiff_t cost_of_tile(const TreeAttention *t, ptrdiff_t first) {
    ptrdiff_t farthest = 0;
    for (ptrdiff_t i = first; i < min(first + TILE, t->queries); i++)
        if (span_of_query(t, i)[2] > farthest) farthest = span_of_query(t, i)[2];
    return TILE_COST + min(farthest, t->window);
}

/* The first query of a share. Shares are even in work, and consecutive, as the threads' rows are in a product. */
static TARGET ptrdiff_t start_of_share(const TreeAttention *t, ptrdiff_t share, ptrdiff_t shares) {
    ptrdiff_t total = 0, first = 0;
    for (ptrdiff_t i = 0; i < t->queries; i += TILE) total += cost_of_tile(t, i);
    ptrdiff_t left = total * share / shares;
    for (; first < t->queries && 2 * left > cost_of_tile(t, first); first += TILE) left -= cost_of_tile(t, first);
    return first;
}

static TARGET int attend_tree(TreeAttention t, int threads) {
    const ptrdiff_t floats = scratch_floats(&t, CHUNK);
    float *scratch = aligned_alloc(64, threads * floats * sizeof(float));
    if (!scratch) return 0;
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (ptrdiff_t share = 0; share < threads; share++)
        for (ptrdiff_t head = 0; head < t.key_heads; head++) {
            const ptrdiff_t end = start_of_share(&t, share + 1, threads);
            for (ptrdiff_t first = start_of_share(&t, share, threads); first < end; first += TILE)
                forward_tile(&t, head, first, scratch + omp_get_thread_num() * floats);
        }
    free(scratch);
    return 1;
}

static TARGET int attend_tree_backward(TreeAttention t, TreeGradients g, int threads) {
    const ptrdiff_t floats = scratch_floats(&t, t.keys), area = t.keys * t.key_heads * t.size;
    float *scratch = aligned_alloc(64, (threads * floats + 2 * (g.shares - 1) * area) * sizeof(float));
    if (!scratch) return 0;
    float *const other_sums = scratch + threads * floats; /* [shares - 1, 2, area]. The last share's are g's own. */
    ptrdiff_t starts[g.shares + 1], reaches[g.shares]; /* A share adds to no key past its queries. */
    for (ptrdiff_t share = 0; share <= g.shares; share++) starts[share] = start_of_share(&t, share, g.shares);
    for (ptrdiff_t share = 0; share < g.shares; share++) {
        const ptrdiff_t end = starts[share + 1];
        reaches[share] = end < t.queries ? t.places[end] * t.key_heads * t.size : area;
    }
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(static)
        for (ptrdiff_t share = 0; share < g.shares; share++)
            for (ptrdiff_t head = 0; head < t.key_heads; head++) {
                TreeGradients own = g;
                if (share + 1 < g.shares) own.key = other_sums + 2 * share * area, own.value = own.key + area;
                for (ptrdiff_t at = head * t.size; at < reaches[share]; at += t.key_heads * t.size)
                    memset(own.key + at, 0, t.size * sizeof(float)), memset(own.value + at, 0, t.size * sizeof(float));
                Rounded rounded[ceil_div(t.keys, CHUNK)];
                memset(rounded, 0, sizeof rounded);
                for (ptrdiff_t first = starts[share]; first < starts[share + 1]; first += TILE)
                    backward_tile(&t, own, head, first, scratch + omp_get_thread_num() * floats, rounded);
            }
        for (ptrdiff_t share = 0; share + 1 < g.shares; share++) {
            const float *sums = other_sums + 2 * share * area;
#pragma omp for schedule(static)
            for (ptrdiff_t at = 0; at < reaches[share]; at += LANES)
                store(g.key + at, load(sums + at), true), store(g.value + at, load(sums + area + at), true);
        }
    }
    free(scratch);
    return 1;
}
