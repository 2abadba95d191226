/* Rounds an operand to 16-bit integers, in the layout of int16.h, with AVX2. */
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8

#include <string.h>

#include "int16.h"
#include "rows.h"
#include "vector.h"

typedef struct {
    float integer, norm;
} Limits;

static const Limits MULTIPLIED = {LARGEST_INTEGER, LARGEST_NORM};
static const Limits STORED = {32767, 1e6f}; /* No block of integers reaches that norm. */

/* Zeros follow the first `count`. */
INLINE Vector load_some(const float *from, ptrdiff_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
}

INLINE void measure(Vector x, Vector *squares, Vector *largest) {
    *squares += x * x;
    *largest = _mm256_max_ps(*largest, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x));
}

/* A block that is not finite gets such a step, since max gives its second operand for a NaN. */
INLINE Vector step_for(Vector squares, Vector largest, Limits limits) {
    return _mm256_max_ps(largest * (1 / limits.integer), _mm256_sqrt_ps(squares) * (1 / limits.norm));
}

INLINE Vector swap_halves(Vector x) { return _mm256_permute2f128_ps(x, x, 1); }

/* One block of a line, whose values are contiguous. Returns its step. */
INLINE float round_block(float *pairs, const float *from, ptrdiff_t depth, Limits limits) {
    Vector squares[2] = {_mm256_set1_ps(LEAST_SQUARES / LANES), {0}}, largest[2] = {0};
    for (ptrdiff_t k = 0; k < depth; k += 2 * LANES) {
        prefetch(from + k + 3 * INT16_BLOCK);
        UNROLLED for (int v = 0; v < 2; v++)
            measure(load_some(from + k + v * LANES, depth - k - v * LANES), squares + v, largest + v);
    }
    Vector most = _mm256_max_ps(largest[0], largest[1]);
    most = _mm256_max_ps(most, swap_halves(most));
    most = _mm256_max_ps(most, _mm256_permute_ps(most, _MM_SHUFFLE(1, 0, 3, 2)));
    most = _mm256_max_ps(most, _mm256_permute_ps(most, _MM_SHUFFLE(2, 3, 0, 1)));
    const Vector step = step_for(_mm256_set1_ps(sum_lanes(squares[0] + squares[1])), most, limits), scale = 1 / step;
    for (ptrdiff_t k = 0; k < depth; k += 2 * LANES) {
        const __m256i low = _mm256_cvtps_epi32(load_some(from + k, depth - k) * scale);
        const __m256i high = _mm256_cvtps_epi32(load_some(from + k + LANES, depth - k - LANES) * scale);
        const __m256i ordered = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), _MM_SHUFFLE(3, 1, 2, 0));
        store(pairs + k / 2, (Vector)ordered, false);
    }
    return step[0];
}

/* A panel whose lines are contiguous. Each is read from end to end, as memory serves fastest. */
static TARGET void round_along(Words *to, const float *from, ptrdiff_t stride, ptrdiff_t lines, ptrdiff_t depth) {
    enum { WIDTH = INT16_SLAB / 2 + LINE_FLOATS };
    _Alignas(64) float pairs[INT16_PANEL][WIDTH];
    for (ptrdiff_t line = 0; line < INT16_PANEL; line++) {
        if (line >= lines) memset(pairs[line], 0, sizeof pairs[line]);
        for (ptrdiff_t k = 0; k < depth; k += INT16_BLOCK) {
            float *step = to[panel_words(k)].of + line, *block = pairs[line] + k / 2;
            const float *values = from + line * stride + k;
            if (line >= lines) *step = 0;
            else if (k + INT16_BLOCK > depth) *step = round_block(block, values, depth - k, MULTIPLIED);
            else *step = round_block(block, values, INT16_BLOCK, MULTIPLIED);
        }
    }
    for (ptrdiff_t k = 0; k < depth; k += INT16_BLOCK)
        transpose(to[panel_words(k) + PAIRS].of, INT16_PANEL, pairs[0] + k / 2, WIDTH, INT16_PANEL,
                  panel_words(min(INT16_BLOCK, depth - k)) - PAIRS, false);
}

/* One block of a strip whose lines lie side by side. Its panels are `panel` words apart. */
static TARGET void round_across(Words *to, ptrdiff_t panel, const float *from, ptrdiff_t stride, ptrdiff_t lines,
                                ptrdiff_t depth) {
    enum { TOGETHER = 4, AHEAD = 8 };
    const ptrdiff_t width = round_up(lines, INT16_PANEL);
    Vector squares[INT16_STRIP / LANES], largest[INT16_STRIP / LANES] = {0}, scales[INT16_STRIP / LANES];
    for (ptrdiff_t i = 0; i < width; i += LANES) squares[i / LANES] = _mm256_set1_ps(LEAST_SQUARES);
    for (ptrdiff_t start = 0; start < depth; start += TOGETHER)
        for (ptrdiff_t i = 0; i < lines; i += LANES) {
            Vector sum = squares[i / LANES], most = largest[i / LANES];
            UNROLLED for (int k = 0; k < TOGETHER; k++) {
                const float *at = from + (start + k) * stride + i;
                prefetch(at + AHEAD * stride);
                if (start + k < depth) measure(load_some(at, lines - i), &sum, &most);
            }
            squares[i / LANES] = sum, largest[i / LANES] = most;
        }
    for (ptrdiff_t i = 0; i < width; i += LANES) {
        const Vector step = step_for(squares[i / LANES], largest[i / LANES], MULTIPLIED);
        store(to[i / INT16_PANEL * panel].of + i % INT16_PANEL, step, false);
        scales[i / LANES] = 1 / step;
    }
    for (ptrdiff_t k = 0; k < round_up(depth, 16); k += 2)
        for (ptrdiff_t i = 0; i < width; i += INT16_PANEL)
            UNROLLED for (int lane = 0; lane < INT16_PANEL; lane += LANES) {
                const float *at = from + k * stride + i + lane;
                const ptrdiff_t count = lines - i - lane;
                const Vector scale = scales[(i + lane) / LANES];
                const __m256i first = _mm256_cvtps_epi32(load_some(at, k < depth ? count : 0) * scale);
                const __m256i second = _mm256_cvtps_epi32(load_some(at + stride, k + 1 < depth ? count : 0) * scale);
                const __m256i pair = _mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xAA);
                store(to[i / INT16_PANEL * panel + PAIRS + k / 2].of + lane, (Vector)pair, false);
            }
}

TARGET void round_strip_avx2(Words *to, Matrix m, ptrdiff_t lines, ptrdiff_t depth) {
    const ptrdiff_t panel = panel_words(depth);
    if (m.column_stride == 1)
        for (ptrdiff_t i = 0; i < lines; i += INT16_PANEL, to += panel)
            round_along(to, m.data + i * m.row_stride, m.row_stride, min(INT16_PANEL, lines - i), depth);
    else
        for (ptrdiff_t k = 0; k < depth; k += INT16_BLOCK)
            round_across(to + panel_words(k), panel, m.data + k * m.column_stride, m.column_stride, lines,
                         min(INT16_BLOCK, depth - k));
}

/* It is not read for a long time, so it goes past the caches. */
INLINE void keep_row(Words *slot, const float *row, ptrdiff_t size) {
    float *steps = (float *)steps_of_row(slot, size);
    for (ptrdiff_t k = 0; k < size; k += INT16_BLOCK) {
        _Alignas(64) float pairs[INT16_BLOCK / 2];
        const ptrdiff_t count = min(INT16_BLOCK, size - k);
        *steps++ = round_block(pairs, row + k, count, STORED);
        for (ptrdiff_t i = 0; 2 * i < count; i += LANES) _mm256_stream_ps((float *)slot + k / 2 + i, load(pairs + i));
    }
}

/* Slots are scattered, so it fetches the one `ahead`. */
INLINE void recall_row(float *row, const float *onto, const Words *slot, const Words *ahead, ptrdiff_t size) {
    const float *steps = steps_of_row(slot, size);
    prefetch(steps_of_row(ahead, size));
    const short *integers = (const short *)slot;
    for (ptrdiff_t start = 0; start < size; start += INT16_BLOCK) {
        const float step = *steps++;
        UNROLLED for (int line = 0; line < INT16_BLOCK / 32; line++) prefetch(ahead[start / 32 + line].of);
        _Pragma("GCC ivdep") for (ptrdiff_t k = start, end = min(start + INT16_BLOCK, size); k < end; k++)
            row[k] = onto ? onto[k] + integers[k] * step : integers[k] * step;
    }
}

enum { ROWS_AHEAD = 4 };

TARGET void copy_rounded_rows(const void *arguments) {
    const Keeping c = *(const Keeping *)arguments;
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < c.count; i++) {
        if (c.slots[i] < 0) continue;
        Words *slot = (Words *)c.kept + c.slots[i] * row_words(c.size);
        const Words *ahead = (Words *)c.kept + c.slots[min(i + ROWS_AHEAD, c.count - 1)] * row_words(c.size);
        if (c.scatter) keep_row(slot, c.rows + i * c.size, c.size);
        else recall_row(c.rows + i * c.size, NULL, slot, ahead, c.size);
    }
    _mm_sfence();
}

TARGET void recall_rows(const void *arguments) {
    const Recalling r = *(const Recalling *)arguments;
    const ptrdiff_t words = row_words(r.size);
#pragma omp for nowait
    for (ptrdiff_t i = 0; i < r.count; i++) {
        float *row = r.rows + i * r.size;
        const float *onto = r.onto ? r.onto + i * r.size : NULL;
        const ptrdiff_t slot = r.slots[i], ahead = r.slots[min(i + ROWS_AHEAD, r.count - 1)];
        if (slot < 0) copy(row, 0, r.fresh + ~slot * r.size, 0, 1, r.size, false);
        else
            for (int term = 0; term < 2 && r.kept[term]; term++, onto = row)
                recall_row(row, onto, r.kept[term] + slot * words, r.kept[term] + ahead * words, r.size);
    }
}
