/* As int16_rounding_avx2.c, whose order of sums it keeps. A vector is a panel wide. */
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw")))
#define LANES 16

#include "int16.h"
#include "vector.h"

enum { BLOCKS = INT16_SLAB / INT16_BLOCK, PANELS = INT16_STRIP / INT16_PANEL };

INLINE void measure(Vector x, Vector *squares, Vector *largest) {
    enum { LARGER_MAGNITUDE = 0xB };
    *squares += x * x;
    *largest = _mm512_range_ps(*largest, x, LARGER_MAGNITUDE);
}

INLINE Vector step_for(Vector squares, Vector largest) {
    return _mm512_max_ps(largest * (1 / LARGEST_INTEGER), _mm512_sqrt_ps(squares) * (1 / LARGEST_NORM));
}

/* From each line's partial sums and maxima to the lines' steps. */
INLINE Vector steps_of(Vector squares[LANES], Vector largest[LANES]) {
    transpose_square(squares), transpose_square(largest);
    UNROLLED for (int round = 1; round <= 4; round++)
        UNROLLED for (int i = 0; i < LANES >> round; i++) {
            squares[i] += squares[i + (LANES >> round)];
            largest[i] = _mm512_max_ps(largest[i], largest[i + (LANES >> round)]);
        }
    return step_for(squares[0], largest[0]);
}

/* A panel whose lines are contiguous. They are measured from end to end, as memory serves fastest, and the next
 * panel is fetched while they are rounded. With `is_whole`, no vector passes a line's end or the last line. */
INLINE void round_along(Words *to, const float *from, ptrdiff_t stride, ptrdiff_t lines, ptrdiff_t depth,
                        bool is_whole) {
    Vector squares[BLOCKS][LANES], largest[BLOCKS][LANES];
    for (ptrdiff_t line = 0; line < INT16_PANEL; line++)
        for (ptrdiff_t start = 0; start < depth; start += INT16_BLOCK) {
            Vector sum = _mm512_maskz_mov_ps(0xFF, _mm512_set1_ps(LEAST_SQUARES / 8)), most = {0};
            for (ptrdiff_t k = start; k < min(start + INT16_BLOCK, depth) && line < lines; k += LANES)
                measure(_mm512_maskz_loadu_ps(is_whole ? 0xFFFF : first_lanes(depth - k), from + line * stride + k),
                        &sum, &most);
            squares[start / INT16_BLOCK][line] = sum, largest[start / INT16_BLOCK][line] = most;
        }
    const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    for (ptrdiff_t start = 0; start < depth; start += INT16_BLOCK) {
        const Vector step = steps_of(squares[start / INT16_BLOCK], largest[start / INT16_BLOCK]);
        Words scales;
        store(to[STEPS].of, step, false), store(scales.of, 1 / step, false);
        to += PAIRS;
        for (ptrdiff_t k = start; k < min(start + INT16_BLOCK, depth); k += 2 * LANES) {
            Vector pairs[LANES];
            UNROLLED for (int line = 0; line < INT16_PANEL; line++) {
                __m512i halves[2];
                UNROLLED for (int v = 0; v < 2; v++) {
                    const float *at = from + line * stride + k + v * LANES;
                    const __mmask16 some = is_whole ? 0xFFFF : line < lines ? first_lanes(depth - k - v * LANES) : 0;
                    __builtin_prefetch(at + INT16_PANEL * stride, 0, 2);
                    halves[v] = _mm512_cvtps_epi32(_mm512_maskz_loadu_ps(some, at) * scales.of[line]);
                }
                pairs[line] = (Vector)_mm512_permutexvar_epi64(order, _mm512_packs_epi32(halves[0], halves[1]));
            }
            transpose_square(pairs);
            UNROLLED for (int i = 0; i < LANES; i++)
                if (is_whole || i < LANES / 2 || k + LANES < depth) store(to++->of, pairs[i], false);
        }
    }
}

/* One block of a strip whose lines lie side by side. Its panels are `panel` words apart. */
static TARGET void round_across(Words *to, ptrdiff_t panel, const float *from, ptrdiff_t stride, ptrdiff_t lines,
                                ptrdiff_t depth) {
    enum { AHEAD = 8 };
    Vector squares[PANELS], largest[PANELS] = {0}, scales[PANELS];
    __mmask16 some[PANELS];
    UNROLLED for (int v = 0; v < PANELS; v++)
        squares[v] = _mm512_set1_ps(LEAST_SQUARES), some[v] = first_lanes(lines - v * LANES);
    for (ptrdiff_t k = 0; k < depth; k++)
        UNROLLED for (int v = 0; v < PANELS; v++) {
            if (v * LANES >= lines) break;
            prefetch(from + (k + AHEAD) * stride + v * LANES);
            measure(_mm512_maskz_loadu_ps(some[v], from + k * stride + v * LANES), squares + v, largest + v);
        }
    UNROLLED for (int v = 0; v < PANELS; v++) {
        const Vector step = step_for(squares[v], largest[v]);
        if (v * LANES < lines) store(to[v * panel].of, step, false);
        scales[v] = 1 / step;
    }
    for (ptrdiff_t k = 0; k < round_up(depth, 16); k += 2)
        UNROLLED for (int v = 0; v < PANELS; v++) {
            if (v * LANES >= lines) break;
            __m512i halves[2];
            UNROLLED for (int i = 0; i < 2; i++) {
                const float *at = from + (k + i) * stride + v * LANES;
                halves[i] = _mm512_cvtps_epi32(_mm512_maskz_loadu_ps(k + i < depth ? some[v] : 0, at) * scales[v]);
            }
            const __m512i pair = _mm512_mask_blend_epi16(0xAAAAAAAA, halves[0], _mm512_slli_epi32(halves[1], 16));
            store(to[v * panel + PAIRS + k / 2].of, (Vector)pair, false);
        }
}

TARGET void round_strip_avx512(Words *to, Matrix m, ptrdiff_t lines, ptrdiff_t depth) {
    const ptrdiff_t panel = panel_words(depth);
    if (m.column_stride == 1)
        for (ptrdiff_t i = 0; i < lines; i += INT16_PANEL, to += panel) {
            const float *from = m.data + i * m.row_stride;
            if (lines - i >= INT16_PANEL && depth % (2 * LANES) == 0)
                round_along(to, from, m.row_stride, INT16_PANEL, depth, true);
            else round_along(to, from, m.row_stride, lines - i, depth, false);
        }
    else
        for (ptrdiff_t k = 0; k < depth; k += INT16_BLOCK)
            round_across(to + panel_words(k), panel, m.data + k * m.column_stride, m.column_stride, lines,
                         min(INT16_BLOCK, depth - k));
}
